#include "train/model/model.h"

#include "train/model/network.h"

#include <stdlib.h>

enum { SLOTS = 2 };

typedef struct {
    int64_t outputs;
    double target;
} queued_sample;

/* The stage of one queued pass. The host fills one while the device works from the other. Results come first
 * in it, and what follows them is uploaded. */
typedef struct {
    vl_staging stage;
    vl_event *uploaded, *done;
    vl_staged losses, scores;
    int64_t result_bytes;
    /* What to make of the results. */
    vl_outcome *outcomes;
    queued_sample *samples;
    int32_t count;
} slot;

struct vl_model {
    vl_network *network;
    const vl_kernels *k;
    vl_model_plan plan;
    char *device, *pinned; /* the arena comes after the stages */
    int64_t stage_bytes, arena_bytes;
    slot slots[SLOTS];
    int next_slot;
    vl_tensor cache;
    int64_t cache_bytes;
};

vl_status vl_model_create(const vl_model_design *design, vl_parameters *parameters, vl_model **out,
                          vl_error *err)
{
    vl_model *model = vl_allocate(1, sizeof *model);
    model->network = vl_allocate(1, sizeof *model->network);
    vl_status status = vl_network_declare(model->network, design, parameters, err);
    if (status == VL_OK)
        *out = model;
    else
        vl_model_destroy(model);
    return status;
}

static void release_memory(vl_model *model)
{
    const vl_kernels *k = model->k;
    if (!k)
        return;
    vl_error ignored;
    for (int i = 0; i < SLOTS; i++) {
        k->host_wait(k, model->slots[i].done, &ignored);
        k->event_destroy(k, model->slots[i].uploaded);
        k->event_destroy(k, model->slots[i].done);
        free(model->slots[i].samples);
    }
    if (model->device)
        k->release(k, VL_DEVICE_MEMORY, model->device);
    if (model->pinned)
        k->release(k, VL_PINNED_MEMORY, model->pinned);
    *model = (vl_model){.network = model->network};
}

void vl_model_destroy(vl_model *model)
{
    if (!model)
        return;
    release_memory(model);
    vl_network_free(model->network);
    free(model->network);
    free(model);
}

int vl_model_most_recomputation(const vl_model *model)
{
    (void)model;
    return VL_KEEP_INPUT;
}

typedef enum { EVALUATING, TRAINING, GENERATING } purpose;

static vl_outputs outputs_for(const vl_network *network, purpose aim)
{
    return aim == GENERATING ? VL_LAST_ROWS : network->head_kind->outputs;
}

static void reserve(vl_network *network, slot *into, vl_batch_size size, purpose aim)
{
    bool scored = outputs_for(network, aim) == VL_LAST_ROWS;
    into->stage.used = 0;
    into->losses = vl_stage_take(&into->stage, size.outputs, sizeof(float));
    into->scores =
        vl_stage_take(&into->stage, scored ? size.outputs * network->head->classes : 0, sizeof(float));
    into->result_bytes = into->stage.used;
    vl_network_reserve(network, &into->stage, size);
}

static vl_runner run_for(const vl_model_plan *plan, purpose aim)
{
    return (vl_runner){
        .training = aim == TRAINING, .fp8 = plan->fp8, .recomputation = (vl_keeping)plan->recomputation};
}

static void compute(vl_network *network, vl_runner *run, const slot *from, purpose aim, vl_tensor cache)
{
    /* First in the pass, so that they are where the last pass of the same kind left them. */
    if (run->fp8)
        run->largest_weights =
            vl_take_as(run, VL_F32, 1, vl_parameters_count(network->inventory.parameters), VL_KEPT).data;
    if (aim == GENERATING)
        vl_network_logits(
            network, run,
            vl_matrix(from->scores.device, VL_F32, network->batch.size.outputs, network->head->classes),
            cache);
    else
        vl_network_loss(network, run, (vl_head_results){from->losses.device, from->scores.device});
}

/* The cache is the first thing in the arena, and so outlasts the passes. */
static vl_tensor take_cache(vl_runner *run, const vl_network *network, const vl_model_plan *plan)
{
    return vl_decoder_take_cache(run, &network->decoder,
                                 plan->limits.tokens + (int64_t)plan->limits.samples * plan->new_tokens);
}

typedef struct {
    int64_t stage, arena;
} footprint;

/* Rehearses the largest pack, for each purpose that the plan allows. */
static footprint measure(vl_network *network, const vl_model_plan *plan, vl_dtype dtype)
{
    footprint most = {0};
    for (purpose aim = EVALUATING; aim <= GENERATING; aim++) {
        if ((aim == TRAINING && !plan->training) || (aim == GENERATING && !plan->new_tokens))
            continue;
        vl_rehearsal rehearsal = {.run = run_for(plan, aim)};
        vl_rehearsal_start(&rehearsal, dtype);
        slot nowhere = {.stage = {rehearsal.run.arena, rehearsal.run.arena}};
        reserve(network, &nowhere,
                vl_batch_largest(&network->config, plan->limits, outputs_for(network, aim)), aim);
        compute(network, &rehearsal.run, &nowhere, aim,
                aim == GENERATING ? take_cache(&rehearsal.run, network, plan) : VL_NONE);
        most = (footprint){VL_MAX(most.stage, nowhere.stage.used), VL_MAX(most.arena, rehearsal.run.peak)};
    }
    return most;
}

int64_t vl_model_bytes(const vl_model *model, const vl_model_plan *plan, vl_dtype dtype)
{
    footprint bytes = measure(model->network, plan, dtype);
    return SLOTS * bytes.stage + bytes.arena;
}

vl_status vl_model_prepare(vl_model *model, const vl_kernels *k, const vl_model_plan *plan, vl_error *err)
{
    if (plan->fp8 && !k->has_fp8)
        return vl_fail(err, VL_USAGE, "--fp8 needs a GPU with FP8 matmuls, and %s has none", k->name);
    footprint bytes = measure(model->network, plan, k->dtype);
    release_memory(model);
    *model = (vl_model){model->network, k, *plan, .stage_bytes = bytes.stage, .arena_bytes = bytes.arena};
    for (int i = 0; i < SLOTS; i++) {
        model->slots[i].uploaded = k->event_create(k);
        model->slots[i].done = k->event_create(k);
        model->slots[i].samples = vl_allocate((size_t)plan->limits.samples, sizeof(queued_sample));
    }
    VL_TRY(k->allocate(k, VL_DEVICE_MEMORY, SLOTS * bytes.stage + bytes.arena, (void **)&model->device, err));
    VL_TRY(k->allocate(k, VL_PINNED_MEMORY, SLOTS * bytes.stage, (void **)&model->pinned, err));
    for (int i = 0; i < SLOTS; i++)
        model->slots[i].stage =
            (vl_staging){model->pinned + i * bytes.stage, model->device + i * bytes.stage};
    return VL_OK;
}

const vl_model_plan *vl_model_planned(const vl_model *model)
{
    return &model->plan;
}

static void fill_outcomes(const vl_network *network, const slot *from)
{
    vl_head_results results = {from->losses.host, from->scores.host};
    for (int32_t i = 0; i < from->count; i++) {
        queued_sample sample = from->samples[i];
        if (sample.outputs)
            from->outcomes[i] =
                network->head_kind->outcome(network->head, results, sample.outputs, sample.target);
        results.losses += sample.outputs;
        results.scores +=
            network->head_kind->outputs == VL_LAST_ROWS ? sample.outputs * network->head->classes : 0;
    }
}

static vl_status finish(const vl_model *model, slot *queued, vl_error *err)
{
    vl_status status = model->k->host_wait(model->k, queued->done, err);
    if (status == VL_OK)
        fill_outcomes(model->network, queued);
    queued->count = 0;
    return status;
}

static vl_runner start_run(const vl_model *model, purpose aim)
{
    vl_runner run = run_for(&model->plan, aim);
    run.k = model->k;
    run.arena = model->device + SLOTS * model->stage_bytes;
    run.size = model->arena_bytes;
    run.weights_version = model->network->weights_version;
    return run;
}

/* Stages the pack in the older slot, and queues its upload, its pass and the download of its results. */
static vl_status queue(vl_model *model, const vl_batch_source *source, purpose aim, slot **out, vl_error *err)
{
    const vl_kernels *k = model->k;
    slot *into = *out = &model->slots[model->next_slot];
    const vl_staging *stage = &into->stage;
    vl_batch_size size;
    VL_TRY(vl_network_check(model->network, source, aim == TRAINING, model->plan.limits, &size, err));
    VL_TRY(finish(model, into, err));
    model->next_slot = (model->next_slot + 1) % SLOTS;

    reserve(model->network, into, size, aim);
    VL_ASSERT(stage->used <= model->stage_bytes);
    vl_network_arrange(model->network, source);
    vl_batch_copy_pixels(&model->network->batch);
    k->copy(k, VL_UPLOAD_STREAM, stage->device + into->result_bytes, stage->host + into->result_bytes,
            stage->used - into->result_bytes);
    k->event_record(k, into->uploaded, VL_UPLOAD_STREAM);
    k->stream_wait(k, VL_COMPUTE_STREAM, into->uploaded);

    vl_runner run = start_run(model, aim);
    if (aim == GENERATING)
        run.kept = model->cache_bytes;
    compute(model->network, &run, into, aim, model->cache);
    k->copy(k, VL_COMPUTE_STREAM, stage->host, stage->device, into->result_bytes);
    k->event_record(k, into->done, VL_COMPUTE_STREAM);
    return VL_OK;
}

vl_status vl_model_run(vl_model *model, const vl_pack *pack, vl_pass pass, vl_outcome *outcomes,
                       vl_error *err)
{
    VL_ASSERT(model->plan.training || !pass.training);
    purpose aim = pass.training ? TRAINING : EVALUATING;
    vl_batch_source source = {&model->network->config, pack, outputs_for(model->network, aim), pass.key};
    model->network->weights_version += !pass.continues;
    slot *queued;
    VL_TRY(queue(model, &source, aim, &queued, err));
    queued->outcomes = outcomes;
    queued->count = pack->count;
    for (int32_t i = 0; i < pack->count; i++) {
        const vl_sample *sample = &pack->entries[i].sample;
        queued->samples[i] = (queued_sample){vl_sample_outputs(sample, source.outputs), sample->target};
        outcomes[i] = (vl_outcome){0};
    }
    return VL_OK;
}

vl_status vl_model_collect(vl_model *model, vl_error *err)
{
    vl_status status = VL_OK;
    for (int i = 0; i < SLOTS; i++)
        if (finish(model, &model->slots[(model->next_slot + i) % SLOTS], err) != VL_OK)
            status = err->status;
    return status;
}

void vl_model_clear_cache(vl_model *model)
{
    VL_ASSERT(model->plan.new_tokens > 0 && model->network->head_kind == &vl_language_head);
    vl_runner run = start_run(model, GENERATING);
    model->cache = take_cache(&run, model->network, &model->plan);
    model->cache_bytes = run.kept;
}

vl_status vl_model_extend(vl_model *model, const vl_pack *pack, const vl_cache_place *places,
                          const float **logits, vl_error *err)
{
    vl_batch_source source = {&model->network->config, pack, VL_LAST_ROWS, .cache = places};
    for (int32_t i = 0; i < pack->count; i++)
        if ((int64_t)places[i].first + places[i].filled + pack->entries[i].sample.tokens >
            model->cache.rows / source.config->decoder.layers)
            return vl_fail(err, VL_FAILED, "a pack does not fit in the key-value cache that was planned");
    model->network->weights_version++;
    slot *queued;
    VL_TRY(queue(model, &source, GENERATING, &queued, err));
    *logits = queued->scores.host;
    return finish(model, queued, err);
}

double vl_model_flops(const vl_model *model, const vl_pack *pack)
{
    vl_network *network = model->network;
    vl_batch_source source = {&network->config, pack, outputs_for(network, TRAINING)};
    vl_batch_size size;
    vl_error ignored;
    if (vl_network_check(network, &source, false,
                         (vl_pack_limits){INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX}, &size,
                         &ignored) != VL_OK)
        return 0;
    size.pixel_bytes = 0;

    vl_rehearsal rehearsal = {.run.training = true, .has_spans = true};
    vl_rehearsal_start(&rehearsal, VL_BF16);
    slot staged = {.stage = {rehearsal.run.arena, rehearsal.run.arena}};
    reserve(network, &staged, size, TRAINING);
    staged.stage.host = vl_allocate_raw((size_t)staged.stage.used, 1);
    reserve(network, &staged, size, TRAINING);
    vl_network_arrange(network, &source);
    compute(network, &rehearsal.run, &staged, TRAINING, VL_NONE);
    free(staged.stage.host);
    return rehearsal.flops;
}
