/* Learning from preference pairs. */
#include "shared/base/log.h"
#include "train/methods/reference.h"
#include "train/page/example.h"
#include "train/session/texts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    vl_method method;
    vl_pair_loss loss;
    enum { NO_REFERENCE, ADAPTERS_OFF, STORED } reference;
    double *stored;
    /* Of the step under way. */
    double mean_labels[VL_PAIR_PARTS];
    vl_pair_sums sums;
    json_t *examples;
} pairs;

/* `eval` knows no starting model, and takes the one under the adapter. */
static void choose_frozen_reference(pairs *self)
{
    const vl_session *session = self->method.session;
    if (vl_model_holds_reference(session->model) && !session->settings->tuning.modules_to_save.count)
        self->reference = ADAPTERS_OFF;
    else if (session->rank == 0)
        vl_log("note: the loss and the rewards are null, since only an adapter's base can serve as the "
               "reference here");
}

bool vl_pairs_rerun_for_reference(const vl_session *session)
{
    const vl_settings *settings = session->settings;
    vl_pair_loss loss;
    return vl_pair_loss_read(&settings->tuning, &loss, &(vl_error){0}) == VL_OK && loss.needs_reference &&
           vl_model_holds_reference(session->model) && !settings->model.adapter &&
           !settings->tuning.preferences.precompute_ref_log_probs;
}

static vl_status open_pairs(vl_method *method, vl_error *err)
{
    pairs *self = (pairs *)method;
    const vl_session *session = method->session;
    const vl_settings *settings = session->settings;
    VL_TRY(vl_pair_loss_read(&settings->tuning, &self->loss, err));
    if (self->loss.needs_reference && session->frozen)
        choose_frozen_reference(self);
    if (!self->loss.needs_reference || session->frozen)
        return VL_OK;
    self->reference = vl_pairs_rerun_for_reference(session) ? ADAPTERS_OFF : STORED;
    if (self->reference == STORED && session->summary->varies_by_epoch)
        return vl_fail(
            err, VL_USAGE,
            "this run stores its reference's log-probabilities, which random augmentation would outdate; "
            "leave that out, train only a new adapter, or take --loss_type simpo or orpo");
    return VL_OK;
}

static vl_status start_pairs(vl_method *method, const vl_method_start *start, vl_error *err)
{
    pairs *self = (pairs *)method;
    return self->reference == STORED ? vl_reference_obtain(method->session, start, &self->stored, err)
                                     : VL_OK;
}

static void add_example(const pairs *self, const vl_sample *pair, const vl_pair_scores *scores)
{
    const vl_session *session = self->method.session;
    json_t *annotation = vl_sample_annotation(pair),
           *example = vl_example_of(session->config.family, pair, annotation);
    const int32_t *ids = pair->ids + pair->prompt_tokens;
    for (int answer = 0; answer < 2; ids += pair->answer_tokens[answer++])
        vl_example_add_answer(example, answer ? "Rejected" : "Chosen",
                              vl_decode_text(session, ids, (size_t)pair->answer_tokens[answer]),
                              vl_pair_reward(&self->loss, scores, answer));
    json_array_append_new(self->examples, example);
    json_decref(annotation);
}

/* A host with --answers_optional may serve a record that is no pair, and one may be repaired in mid-run. */
static const char *find_lack(const pairs *self, const vl_sample *sample)
{
    if (sample->answer_count != 2)
        return "it has no rejected answer";
    return self->stored && isnan(self->stored[2 * sample->record])
               ? "the reference has no log-probabilities of it"
               : NULL;
}

static vl_weighed weigh(void *context, const vl_pack_entry *entry, const vl_labels *labels)
{
    pairs *self = context;
    const vl_sample *pair = &entry->sample;
    const char *lack = find_lack(self, pair);
    if (lack) {
        vl_warn("%s is left out, since %s", pair->place, lack);
        memset(labels->weights, 0, (size_t)labels->count * sizeof *labels->weights);
        return (vl_weighed){0};
    }
    vl_pair_scores scores = vl_pair_scores_of(pair, labels);
    if (self->stored)
        memcpy(scores.reference, &self->stored[2 * pair->record], 2 * sizeof *self->stored);
    double weights[VL_PAIR_PARTS], loss = vl_pair_weigh(&self->loss, &scores, self->mean_labels, weights);
    vl_pair_cursor at = {pair};
    for (int64_t i = 0; i < labels->count; i++)
        labels->weights[i] = (float)weights[vl_pair_next_part(&at)];
    vl_pair_tally(&self->loss, &scores, &self->sums);
    if (self->examples && json_array_size(self->examples) < VL_STEP_EXAMPLES)
        add_example(self, pair, &scores);
    return (vl_weighed){loss, 1};
}

/* Nothing predicts the first token, and a medium's tokens stand for no text. */
static void label_prompt(vl_sample *pair)
{
    for (int32_t i = 1; i < pair->prompt_tokens; i++)
        if (pair->roles[i] == VL_TOKEN_TEXT)
            pair->roles[i] = VL_TOKEN_LABEL;
}

/* Gives the prompts their labels, if the loss has any there, and counts those of each part on all ranks. */
static void settle_labels(pairs *self, vl_pack_list *packs)
{
    struct {
        double pairs, labels[VL_PAIR_PARTS];
    } counts = {0};
    for (vl_pack *pack = packs->items; pack < packs->items + packs->count; pack++)
        for (int32_t i = 0; i < pack->count; i++) {
            vl_sample *pair = &pack->entries[i].sample;
            if (find_lack(self, pair))
                continue;
            if (self->loss.whole_cross_entropy != 0)
                label_prompt(pair);
            counts.pairs++;
            vl_pair_cursor at = {pair};
            for (int32_t left = vl_sample_count_role(pair, VL_TOKEN_LABEL); left > 0; left--)
                counts.labels[vl_pair_next_part(&at)]++;
        }
    vl_ranks_reduce(self->method.session->ranks, VL_SUM, (double *)&counts, sizeof counts / sizeof(double));
    for (int part = 0; part < VL_PAIR_PARTS; part++)
        self->mean_labels[part] = counts.labels[part] / counts.pairs;
}

/* The cross-entropy's weight depends on the labels of the whole step, so no pass can start before all are
 * here. */
static vl_status run_counted(pairs *self, const vl_method_step *step, vl_pass_setup how, vl_error *err)
{
    vl_session *session = self->method.session;
    vl_pack_list packs = {0};
    vl_status status = vl_passes_take(session, step->packs, step->end, step->results, &packs, err);
    if (status == VL_OK) {
        settle_labels(self, &packs);
        status = vl_passes_run_list(session, &packs, how, step->results, err);
    }
    vl_pack_list_free(&packs);
    return status;
}

static vl_status run_pairs(vl_method *method, const vl_method_step *step, vl_error *err)
{
    pairs *self = (pairs *)method;
    self->sums = (vl_pair_sums){0};
    self->examples = step->examples;
    vl_pass_setup how = {
        {step->training, step->key, .with_reference = self->reference == ADAPTERS_OFF}, weigh, self};
    VL_TRY(self->loss.cross_entropy != 0 || self->loss.whole_cross_entropy != 0
               ? run_counted(self, step, how, err)
               : vl_passes_run(method->session, step->packs, how, step->end, step->results, err));
    vl_ranks_reduce(method->session->ranks, VL_SUM, (double *)&self->sums,
                    sizeof self->sums / sizeof(double));
    vl_pair_add_values(&self->loss, &self->sums, step->values);
    return VL_OK;
}

static void name_values(const vl_method *method, json_t *values)
{
    vl_pair_add_values(&((const pairs *)method)->loss, &(vl_pair_sums){0}, values);
}

static void close_pairs(vl_method *method)
{
    free(((pairs *)method)->stored);
}

const vl_method_kind vl_pair_method = {sizeof(pairs), open_pairs,  start_pairs,
                                       run_pairs,     name_values, .close = close_pairs};
