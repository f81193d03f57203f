#include "train/model/decoding.h"

#include "train/model/queue.h"

#include <stdlib.h>
#include <string.h>

/* A step of a given size always uses the same addresses. So it runs once directly, and from then on as a
 * graph. */
typedef struct {
    bool has_run;
    vl_graph *graph;
} step_size;

struct vl_decoding {
    vl_model *model;
    const vl_cache_plan *plan;
    vl_sampling sampling;
    int32_t *page_table;
    uint8_t *seen, *host_seen; /* for each slot; the second only with a penalty */
    int64_t cache_bytes;
    step_size *sizes; /* by rows */
    /* The step that is being staged. */
    vl_staged drawn, sequences, keys, slots;
    int64_t drawn_bytes, tokens;
};

static int64_t seen_bytes(const vl_network *network)
{
    return vl_seen_bytes(network->head->classes);
}

static void take_cache(vl_decoding *self, vl_network *network, vl_runner *run)
{
    const vl_cache_plan *plan = self->plan;
    self->page_table =
        vl_take_bytes(run, (int64_t)sizeof(int32_t) * plan->slots * vl_slot_pages(plan), VL_KEPT);
    self->seen = vl_take_bytes(run, plan->slots * seen_bytes(network), VL_KEPT);
    vl_decoder_take_cache(run, &network->decoder, plan);
    self->cache_bytes = run->kept;
}

static void prefill(vl_network *network, vl_runner *run)
{
    vl_network_remember(network, run, &(vl_cache_access){network->batch.cache_rows.device});
}

static void reserve_step(vl_decoding *self, vl_network *network, vl_staging *stage, int32_t rows)
{
    stage->used = 0;
    self->drawn = vl_stage_take(stage, rows, sizeof(vl_drawn_token));
    self->drawn_bytes = stage->used;
    self->sequences = vl_stage_take(stage, rows, sizeof(vl_cached_sequence));
    self->keys = vl_stage_take(stage, rows, sizeof(uint64_t));
    self->slots = vl_stage_take(stage, rows, sizeof(int32_t));
    vl_batch_reserve(&network->batch, stage, (vl_batch_size){.samples = rows, .tokens = rows});
    vl_decoder_reserve(&network->decoder, stage);
}

/* First in the step, so that it is found without running one. */
static vl_tensor take_logits(vl_runner *run, const vl_network *network)
{
    return vl_take(run, network->batch.size.tokens, network->head->score.outputs, VL_KEPT);
}

static void compute_step(const vl_decoding *self, vl_network *network, vl_runner *run, vl_tensor logits)
{
    vl_cache_access cache = {network->batch.cache_rows.device, self->sequences.device, self->page_table,
                             vl_slot_pages(self->plan), self->tokens};
    vl_tensor x = vl_decoder_forward(run, &network->decoder, &network->batch, &(vl_features){0}, &cache);
    vl_language_head_logits(run, network->head, logits, x);
    vl_op_sample(run->k, &(vl_token_choice){self->sampling, vl_columns(logits, 0, network->head->classes),
                                            self->keys.device, self->drawn.device,
                                            self->host_seen ? self->seen : NULL, self->slots.device});
}

vl_footprint vl_decoding_footprint(vl_network *network, const vl_model_plan *plan, vl_dtype dtype)
{
    vl_decoding self = {.plan = &plan->cache};
    vl_rehearsal rehearsal = {.run = vl_runner_for(plan, false)};
    vl_runner *run = &rehearsal.run;
    vl_rehearsal_start(&rehearsal, dtype);
    take_cache(&self, network, run);
    vl_staging prompts = {run->arena, run->arena}, step = prompts;
    vl_network_reserve(network, &prompts, vl_batch_largest(&network->config, plan->limits, VL_NO_ROWS));
    prefill(network, run);

    run->fp8 = false;
    run->kept = self.cache_bytes;
    run->scratch = 0;
    reserve_step(&self, network, &step, plan->cache.slots);
    compute_step(&self, network, run, take_logits(run, network));
    return (vl_footprint){VL_MAX(prompts.used, step.used), run->peak};
}

vl_decoding *vl_decoding_start(vl_model *model, const vl_sampling *sampling)
{
    const vl_cache_plan *plan = &model->plan.cache;
    VL_ASSERT(plan->slots > 0 && model->network->head_kind == &vl_language_head);
    vl_decoding *self = vl_allocate(1, sizeof *self);
    *self = (vl_decoding){model, plan, *sampling,
                          .sizes = vl_allocate((size_t)plan->slots + 1, sizeof(step_size))};
    if (sampling->repetition_penalty != 1)
        self->host_seen = vl_allocate((size_t)plan->slots, (size_t)seen_bytes(model->network));
    vl_runner run = vl_model_runner(model, false);
    take_cache(self, model->network, &run);
    return self;
}

void vl_decoding_end(vl_decoding *self)
{
    const vl_kernels *k = self->model->k;
    vl_error ignored;
    vl_model_collect(self->model, &ignored);
    for (int32_t rows = 0; rows <= self->plan->slots; rows++)
        if (self->sizes[rows].graph)
            k->graphs->destroy(k, self->sizes[rows].graph);
    self->model->network->weights_version++; /* what FP8 had measured is overwritten */
    free(self->sizes);
    free(self->host_seen);
    free(self);
}

static vl_runner runner(const vl_decoding *self)
{
    vl_runner run = vl_model_runner(self->model, false);
    run.kept = self->cache_bytes;
    return run;
}

vl_status vl_decoding_prefill(vl_decoding *self, const vl_pack *pack, const vl_cache_place *places,
                              vl_error *err)
{
    vl_model *model = self->model;
    vl_queued_pass *pass;
    vl_batch_source source = {&model->network->config, pack, VL_NO_ROWS, .cache = places};
    VL_TRY(vl_model_stage(model, &source, false, &pass, err));
    model->network->weights_version++;
    vl_runner run = runner(self);
    prefill(model->network, &run);
    model->k->event_record(model->k, pass->done, VL_COMPUTE_STREAM);
    return VL_OK;
}

void vl_decoding_seat(vl_decoding *self, vl_cache_place place, int32_t source, const int32_t *ids,
                      int32_t count)
{
    const vl_kernels *k = self->model->k;
    const vl_network *network = self->model->network;
    int64_t pages = vl_slot_pages(self->plan), bytes = seen_bytes(network);
    k->copy(k, VL_COMPUTE_STREAM, self->page_table + place.slot * pages, place.pages,
            pages * (int64_t)sizeof(int32_t));
    if (count > 1)
        vl_decoder_copy_state(k, &network->decoder, place.slot, source);
    else /* no pass has written to `source` */
        vl_decoder_clear_state(k, &network->decoder, place.slot);
    if (!self->host_seen)
        return;
    uint8_t *seen = memset(self->host_seen + place.slot * bytes, 0, (size_t)bytes);
    for (int32_t i = 0; i < count; i++)
        if (ids[i] >= 0 && ids[i] < network->head->classes)
            seen[ids[i] / 8] |= (uint8_t)(1 << ids[i] % 8);
    k->copy(k, VL_COMPUTE_STREAM, self->seen + place.slot * bytes, seen, bytes);
}

/* Where there are graphs, steps come in few sizes. The rows that fill one up have no slot. */
static int32_t padded_rows(const vl_decoding *self, int32_t count)
{
    int32_t grain = !self->model->k->graphs || count == 1 ? 1 : count <= 16 ? 8 : count <= 64 ? 16 : 32;
    return (int32_t)VL_MIN(vl_round_up(count, grain), self->plan->slots);
}

static void fill_step(vl_decoding *self, vl_batch *batch, const vl_decoding_row *rows, int32_t count)
{
    self->tokens = 0;
    for (int64_t i = 0, all = batch->size.tokens; i < all; i++) {
        vl_decoding_row row = i < count ? rows[i] : (vl_decoding_row){.place.slot = -1, .answer = -1};
        int32_t index = vl_pages_for(row.prompt) * VL_PAGE_TOKENS + row.answer;
        ((int32_t *)batch->ids.host)[i] = row.id;
        ((int32_t *)batch->cache_rows.host)[i] = i < count ? vl_cache_row(row.place, index) : -1;
        for (int axis = 0; axis < 3; axis++)
            ((float *)batch->positions.host)[axis * all + i] = row.position;
        ((vl_cached_sequence *)self->sequences.host)[i] =
            (vl_cached_sequence){row.place.slot, row.prompt, row.answer + 1};
        ((vl_recurrent_span *)batch->sequences.waves[VL_FIRST_WAVE].items.host)[i] =
            (vl_recurrent_span){(int32_t)i, 1, row.place.slot, row.place.slot};
        ((uint64_t *)self->keys.host)[i] = row.key;
        ((int32_t *)self->slots.host)[i] = row.place.slot;
        self->tokens += row.prompt + row.answer + 1;
    }
}

/* Decoding reads each weight once, so rounding it to FP8 first could only lose time. */
static void queue_step(vl_decoding *self, const vl_staging *stage, vl_runner *run, vl_tensor logits)
{
    const vl_kernels *k = run->k;
    step_size *size = &self->sizes[logits.rows];
    bool records = !size->graph && size->has_run && k->graphs && !k->profile;
    if (records)
        k->graphs->begin(k);
    if (!size->graph) {
        run->fp8 = false;
        run->repeats = size->has_run;
        k->copy(k, VL_COMPUTE_STREAM, stage->device, stage->host, stage->used);
        compute_step(self, self->model->network, run, logits);
        k->copy(k, VL_COMPUTE_STREAM, stage->host, stage->device, self->drawn_bytes);
    }
    if (records)
        size->graph = k->graphs->end(k);
    if (size->graph)
        k->graphs->replay(k, size->graph);
    size->has_run = true;
}

static vl_status download_logits(const vl_kernels *k, vl_tensor row, float *to, vl_event *event,
                                 vl_error *err)
{
    void *raw = vl_allocate_raw((size_t)vl_bytes_of(row), 1);
    k->copy(k, VL_COMPUTE_STREAM, raw, row.data, (int64_t)vl_bytes_of(row));
    k->event_record(k, event, VL_COMPUTE_STREAM);
    vl_status status = k->host_wait(k, event, err);
    vl_convert(to, VL_F32, raw, row.dtype, (size_t)row.columns);
    free(raw);
    return status;
}

vl_status vl_decoding_step(vl_decoding *self, const vl_decoding_row *rows, int32_t count,
                           const vl_drawn_token **next, vl_error *err)
{
    vl_model *model = self->model;
    vl_network *network = model->network;
    vl_queued_pass *pass = &model->passes[0];
    VL_TRY(vl_model_collect(model, err));
    reserve_step(self, network, &pass->stage, padded_rows(self, count));
    fill_step(self, &network->batch, rows, count);
    vl_decoder_arrange(&network->decoder);

    vl_runner run = runner(self);
    vl_tensor logits = take_logits(&run, network);
    queue_step(self, &pass->stage, &run, logits);
    model->k->event_record(model->k, pass->done, VL_COMPUTE_STREAM);
    *next = self->drawn.host;
    for (int32_t i = 0; i < count; i++)
        if (rows[i].logits)
            VL_TRY(download_logits(model->k, vl_columns(vl_rows(logits, i, 1), 0, network->head->classes),
                                   rows[i].logits, pass->done, err));
    return model->k->host_wait(model->k, pass->done, err);
}
