#include "train/session/passes.h"

#include "shared/base/log.h"
#include "shared/base/random.h"

#include <stdlib.h>
#include <string.h>

void vl_step_results_clear(vl_step_results *results)
{
    while (results->samples.count)
        vl_sample_free(&results->samples.items[--results->samples.count].entry.sample);
    while (results->outcomes.count)
        free(results->outcomes.items[--results->outcomes.count]);
    results->tokens = results->media = results->flops = results->waited_seconds = 0;
    results->status = VL_OK;
}

void vl_step_results_free(vl_step_results *results)
{
    vl_step_results_clear(results);
    free(results->samples.items);
    free(results->outcomes.items);
    *results = (vl_step_results){0};
}

static void keep_result(vl_step_results *results, const vl_pack_entry *entry, vl_outcome *outcome)
{
    const vl_sample *sample = &entry->sample;
    vl_sample_result result = {*entry, outcome};
    result.entry.sample = (vl_sample){.record = sample->record,
                                      .place = vl_copy_text(sample->place ? sample->place : "a record"),
                                      .fault = sample->fault ? vl_copy_text(sample->fault) : NULL,
                                      .target = sample->target};
    VL_PUSH(&results->samples, result);
}

/* Leaves in the pack only what the model is to see. */
static void sort_out(vl_pack *pack, int64_t end, vl_step_results *results)
{
    int32_t kept = 0;
    for (int32_t i = 0; i < pack->count; i++) {
        vl_pack_entry *entry = &pack->entries[i];
        if (entry->ordinal < end && entry->sample.fault)
            keep_result(results, entry, NULL);
        if (entry->ordinal < end && !entry->sample.fault)
            pack->entries[kept++] = *entry;
        else
            vl_sample_free(&entry->sample);
    }
    pack->count = kept;
}

typedef struct {
    const vl_pass_setup *how;
    const vl_pack *pack;
    vl_sample_result *results; /* of its entries */
} weighing;

static void weigh_entry(void *context, const vl_labels *labels)
{
    const weighing *self = context;
    vl_weighed weighed = self->how->weigh(self->how->context, &self->pack->entries[labels->entry], labels);
    vl_sample_result *result = &self->results[labels->entry];
    result->entry.loss_weight = 0;
    result->entry.loss_share = weighed.share;
    result->weighed_loss = weighed.loss;
}

static vl_status run_pack(vl_session *session, const vl_pack *pack, const vl_pass_setup *how, vl_pass pass,
                          vl_step_results *results, vl_error *err)
{
    vl_outcome *outcomes = vl_allocate((size_t)pack->count + 1, sizeof *outcomes);
    VL_PUSH(&results->outcomes, outcomes);
    size_t first = results->samples.count;
    for (int32_t i = 0; i < pack->count; i++) {
        keep_result(results, &pack->entries[i], &outcomes[i]);
        results->tokens += pack->entries[i].sample.tokens;
        results->media += pack->entries[i].sample.media_count;
    }
    weighing context = {how, pack, pack->count ? &results->samples.items[first] : NULL};
    pass.weigh = how->weigh ? weigh_entry : NULL;
    pass.context = &context;
    if (results->status == VL_OK)
        results->status = vl_model_run(session->model, pack, pass, outcomes, &results->err);
    /* Counted while the device works. */
    results->flops += vl_model_flops(session->model, pack, pass.with_reference);
    if (results->status == VL_OK)
        return VL_OK;
    return vl_model_run(session->model, &(vl_pack){.passes = 1}, pass, outcomes, err);
}

static vl_status run_pass(vl_session *session, const vl_pack *pack, const vl_pass_setup *how, int32_t number,
                          int32_t passes, vl_step_results *results, vl_error *err)
{
    vl_pass pass = how->pass;
    vl_store_pass place = {pass.training, .first = number == 0, .last = number == passes - 1,
                           .key = vl_random(~pass.key, (uint64_t)number)};
    pass.continues = number > 0;
    vl_store_begin_pass(session->store, place);
    vl_status status = run_pack(session, pack, how, pass, results, err);
    vl_store_end_pass(session->store);
    return status;
}

vl_status vl_passes_run(vl_session *session, vl_packs *packs, vl_pass_setup how, int64_t end,
                        vl_step_results *results, vl_error *err)
{
    vl_step_results_clear(results);
    vl_ranks_be_patient(session->ranks, false);
    double waited_before = vl_feed_waited_seconds(session->feed);
    vl_pack pack = {0};
    vl_status status = vl_session_agree(session, vl_packs_next(packs, &pack, NULL, err), err);
    for (int32_t number = 0, passes = pack.passes; status == VL_OK && number < passes; number++) {
        if (number > 0 && results->status == VL_OK)
            results->status = vl_packs_next(packs, &pack, NULL, &results->err);
        sort_out(&pack, end, results);
        status = run_pass(session, &pack, &how, number, passes, results, err);
        vl_pack_free(&pack);
    }
    vl_pack_free(&pack);
    results->waited_seconds = vl_feed_waited_seconds(session->feed) - waited_before;
    return status;
}

vl_status vl_passes_take(vl_session *session, vl_packs *packs, int64_t end, vl_step_results *results,
                         vl_pack_list *taken, vl_error *err)
{
    vl_step_results_clear(results);
    double waited_before = vl_feed_waited_seconds(session->feed);
    vl_status status;
    do {
        vl_pack pack = {0};
        status = vl_packs_next(packs, &pack, NULL, err);
        sort_out(&pack, end, results);
        VL_PUSH(taken, pack);
    } while (status == VL_OK && taken->count < (size_t)taken->items[0].passes);
    results->waited_seconds = vl_feed_waited_seconds(session->feed) - waited_before;
    return vl_session_agree(session, status, err);
}

vl_status vl_passes_run_list(vl_session *session, const vl_pack_list *packs, vl_pass_setup how,
                             vl_step_results *results, vl_error *err)
{
    double passes = (double)VL_MAX(packs->count, 1);
    vl_ranks_reduce(session->ranks, VL_LARGEST, &passes, 1);
    vl_ranks_be_patient(session->ranks, false);
    for (int32_t number = 0; number < passes; number++) {
        const vl_pack *pack = (size_t)number < packs->count ? &packs->items[number] : &(vl_pack){0};
        VL_TRY(run_pass(session, pack, &how, number, (int32_t)passes, results, err));
    }
    return VL_OK;
}

static json_t *gather_faults(vl_session *session, const vl_step_results *results)
{
    vl_buffer mine = {0}, all = {0};
    for (size_t i = 0; i < results->samples.count; i++) {
        const vl_sample *sample = &results->samples.items[i].entry.sample;
        if (sample->fault)
            vl_skipped_append_line(&(vl_skipped){sample->record, sample->place, sample->fault}, &mine);
    }
    vl_ranks_concatenate(session->ranks, &all, mine.data, mine.size);
    json_t *faults = json_array();
    for (size_t start = 0; start < all.size;) {
        size_t size = strcspn(all.data + start, "\n");
        json_array_append_new(faults, json_loadb(all.data + start, size, 0, NULL));
        start += size + 1;
    }
    vl_buffer_free(&mine);
    vl_buffer_free(&all);
    return faults;
}

static bool is_listed(json_t *skipped, json_t *fault)
{
    for (size_t i = 0; i < json_array_size(skipped); i++)
        if (json_equal(json_object_get(json_array_get(skipped, i), "record"),
                       json_object_get(fault, "record")))
            return true;
    return false;
}

static vl_status admit(const vl_session *session, json_t *fault, json_t *skipped, vl_error *err)
{
    const char *place = json_string_value(json_object_get(fault, "place"));
    const char *cause = json_string_value(json_object_get(fault, "cause"));
    if (session->summary->skip_bad_records && is_listed(skipped, fault))
        return VL_OK;
    VL_TRY(vl_summary_admit_fault(session->summary, place, cause, (int64_t)json_array_size(skipped), err));
    if (session->rank == 0)
        vl_warn("skipping %s: %s", place, cause);
    json_array_append(skipped, fault);
    return VL_OK;
}

vl_status vl_passes_admit_faults(vl_session *session, const vl_step_results *results, json_t *skipped,
                                 vl_error *err)
{
    json_t *faults = gather_faults(session, results);
    vl_status status = VL_OK;
    for (size_t i = 0; status == VL_OK && i < json_array_size(faults); i++)
        status = admit(session, json_array_get(faults, i), skipped, err);
    json_decref(faults);
    return vl_session_agree(session, status, err);
}
