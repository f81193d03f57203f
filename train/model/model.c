#include "train/model/model.h"

#include "kernels/profile.h"
#include "train/model/queue.h"

#include <stdlib.h>

enum { MOST_COPIERS = 8 };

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
    for (int i = 0; i < VL_QUEUED_PASSES; i++) {
        k->host_wait(k, model->passes[i].done, &ignored);
        k->event_destroy(k, model->passes[i].uploaded);
        k->event_destroy(k, model->passes[i].done);
        free(model->passes[i].samples);
    }
    vl_pool_destroy(model->copiers);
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

bool vl_model_holds_reference(const vl_model *model)
{
    const vl_parameters *parameters = model->network->inventory.parameters;
    bool adapted = false;
    for (int64_t i = 0; i < vl_parameters_count(parameters); i++) {
        const vl_parameter *parameter = vl_parameters_at(parameters, i);
        if (parameter->kind != VL_ADAPTER && vl_parameter_trained(parameter))
            return false;
        adapted |= parameter->kind == VL_ADAPTER;
    }
    return adapted;
}

vl_feature_cache *vl_model_feature_cache(const vl_model *model)
{
    return model->network->feature_cache;
}

int64_t vl_model_frozen_feature_width(const vl_model *model)
{
    const vl_network *network = model->network;
    int64_t width = (int64_t)network->tower->feature_sets * network->config.decoder.width;
    return network->decoder.embedding->trained_below ? 0 : width;
}

static void reserve(vl_network *network, vl_queued_pass *into, vl_batch_size size)
{
    bool scored = network->head_kind->outputs == VL_LAST_ROWS;
    into->stage.used = 0;
    into->losses = vl_stage_take(&into->stage, size.outputs, sizeof(float));
    into->reference = vl_stage_take(&into->stage, size.outputs, sizeof(float));
    into->scores =
        vl_stage_take(&into->stage, scored ? size.outputs * network->head->classes : 0, sizeof(float));
    into->balance_losses =
        vl_stage_take(&into->stage, network->balance_factor > 0 ? size.samples : 0, sizeof(float));
    into->result_bytes = into->stage.used;
    vl_network_reserve(network, &into->stage, size);
}

vl_runner vl_runner_for(const vl_model_plan *plan, bool training)
{
    return (vl_runner){
        .training = training, .fp8 = plan->fp8, .recomputation = (vl_keeping)plan->recomputation};
}

/* Waits for the labels' losses, lets the pass weigh them, and queues the weights' upload. A failure of the
 * device stays for the next wait; the pass goes on, so that the ranks' collectives match. */
static void weigh_labels(const vl_kernels *k, const vl_batch *batch, const vl_queued_pass *queued,
                         const vl_pack *pack, const vl_pass *pass)
{
    vl_error ignored;
    k->copy(k, VL_COMPUTE_STREAM, queued->stage.host, queued->stage.device, queued->result_bytes);
    k->event_record(k, queued->done, VL_COMPUTE_STREAM);
    if (k->host_wait(k, queued->done, &ignored) != VL_OK)
        return;
    float *log_probs = queued->losses.host, *reference = pass->with_reference ? queued->reference.host : NULL;
    for (int64_t i = 0; i < batch->size.outputs; i++) {
        log_probs[i] = -log_probs[i];
        if (reference)
            reference[i] = -reference[i];
    }
    for (int32_t entry = 0, first = 0; entry < pack->count; entry++) {
        int32_t count = vl_sample_count_role(&pack->entries[entry].sample, VL_TOKEN_LABEL);
        pass->weigh(pass->context,
                    &(vl_labels){entry, count, log_probs + first, reference ? reference + first : NULL,
                                 (float *)batch->weights.host + first});
        first += count;
    }
    k->copy(k, VL_COMPUTE_STREAM, batch->weights.device, batch->weights.host,
            batch->size.outputs * (int64_t)sizeof(float));
}

/* To weigh labels, the head runs twice and the rest once. The first run takes less memory than the second,
 * so a rehearsal, which has no pack, leaves it out. */
static void compute(vl_network *network, vl_runner *run, const vl_queued_pass *from, const vl_pack *pack,
                    const vl_pass *pass)
{
    vl_network_state state = vl_network_forward(network, run, pass->temperature,
                                                pass->with_reference ? from->reference.device : NULL);
    if (pass->weigh) {
        vl_language_head_losses(run, network->head, &network->batch, from->losses.device, state.outputs);
        weigh_labels(run->k, &network->batch, from, pack, pass);
    }
    if (run->training || !pass->weigh)
        vl_network_loss(
            network, run, &state,
            (vl_head_results){from->losses.device, from->scores.device, from->balance_losses.device});
}

/* Rehearses the largest pack, for each purpose that the plan allows. */
static vl_footprint measure(vl_network *network, const vl_model_plan *plan, vl_dtype dtype)
{
    if (network->feature_cache)
        vl_feature_cache_plan_for(network->feature_cache, dtype);
    vl_footprint most = plan->cache.slots ? vl_decoding_footprint(network, plan, dtype) : (vl_footprint){0};
    vl_batch_size size = vl_batch_largest(&network->config, plan->limits, network->head_kind->outputs);
    size.answers = VL_MIN(size.samples * plan->answers, size.tokens);
    vl_pass pass = {.with_reference = plan->answers > 0};
    for (int training = 0; training <= plan->training; training++) {
        vl_rehearsal rehearsal = {.run = vl_runner_for(plan, training)};
        vl_rehearsal_start(&rehearsal, dtype);
        vl_queued_pass nowhere = {.stage = {rehearsal.run.arena, rehearsal.run.arena}};
        reserve(network, &nowhere, size);
        compute(network, &rehearsal.run, &nowhere, NULL, &pass);
        most = (vl_footprint){VL_MAX(most.stage, nowhere.stage.used), VL_MAX(most.arena, rehearsal.run.peak)};
    }
    return most;
}

int64_t vl_model_bytes(const vl_model *model, const vl_model_plan *plan, vl_dtype dtype)
{
    vl_footprint bytes = measure(model->network, plan, dtype);
    return VL_QUEUED_PASSES * bytes.stage + bytes.arena;
}

vl_status vl_model_prepare(vl_model *model, const vl_kernels *k, const vl_model_plan *plan, vl_error *err)
{
    if (plan->fp8 && !k->has_fp8)
        return vl_fail(err, VL_USAGE, "--fp8 needs a GPU with FP8 matmuls, and %s has none", k->name);
    if (plan->answers && model->network->head->label_smoothing > 0)
        return vl_fail(err, VL_USAGE,
                       "--label_smoothing_factor cannot be used to learn from several answers to a prompt");
    if (plan->answers > 0 && model->network->balance_factor > 0)
        return vl_fail(err, VL_USAGE, "--router_aux_loss_coef is not supported where answers share a prompt");
    vl_footprint bytes = measure(model->network, plan, k->dtype);
    release_memory(model);
    *model = (vl_model){model->network, k, *plan, .stage_bytes = bytes.stage, .arena_bytes = bytes.arena};
    model->copiers = vl_pool_create(k->is_gpu ? VL_MIN(vl_cpu_count(), MOST_COPIERS) : 1);
    for (int i = 0; i < VL_QUEUED_PASSES; i++) {
        model->passes[i].uploaded = k->event_create(k);
        model->passes[i].done = k->event_create(k);
        model->passes[i].samples = vl_allocate((size_t)plan->limits.samples, sizeof(vl_queued_sample));
    }
    VL_TRY(k->allocate(k, VL_DEVICE_MEMORY, VL_QUEUED_PASSES * bytes.stage + bytes.arena,
                       (void **)&model->device, err));
    VL_TRY(k->allocate(k, VL_PINNED_MEMORY, VL_QUEUED_PASSES * bytes.stage, (void **)&model->pinned, err));
    for (int i = 0; i < VL_QUEUED_PASSES; i++)
        model->passes[i].stage =
            (vl_staging){model->pinned + i * bytes.stage, model->device + i * bytes.stage};
    return VL_OK;
}

const vl_model_plan *vl_model_planned(const vl_model *model)
{
    return &model->plan;
}

static void fill_outcomes(const vl_network *network, const vl_queued_pass *from)
{
    vl_head_results results = {from->losses.host, from->scores.host, from->balance_losses.host};
    for (int32_t i = 0; i < from->count; i++) {
        vl_queued_sample sample = from->samples[i];
        if (sample.outputs)
            from->outcomes[i] =
                network->head_kind->outcome(network->head, results, sample.outputs, sample.target);
        if (sample.balanced_spans)
            from->outcomes[i].loss +=
                network->balance_factor * (double)sample.outputs * *results.balance_losses;
        results.balance_losses += sample.balanced_spans;
        results.losses += sample.outputs;
        results.scores +=
            network->head_kind->outputs == VL_LAST_ROWS ? sample.outputs * network->head->classes : 0;
    }
}

static vl_status finish(const vl_model *model, vl_queued_pass *queued, vl_error *err)
{
    vl_status status = model->k->host_wait(model->k, queued->done, err);
    if (status == VL_OK)
        fill_outcomes(model->network, queued);
    queued->count = 0;
    return status;
}

vl_runner vl_model_runner(const vl_model *model, bool training)
{
    vl_runner run = vl_runner_for(&model->plan, training);
    run.k = model->k;
    run.arena = model->device + VL_QUEUED_PASSES * model->stage_bytes;
    run.size = model->arena_bytes;
    run.weights_version = model->network->weights_version;
    return run;
}

vl_status vl_model_stage(vl_model *model, const vl_batch_source *source, bool training, vl_queued_pass **out,
                         vl_error *err)
{
    vl_queued_pass *into = *out = &model->passes[model->next_pass];
    vl_batch_size size;
    VL_TRY(vl_network_check(model->network, source, training, model->plan.limits, &size, err));
    VL_TRY(finish(model, into, err));
    model->next_pass = (model->next_pass + 1) % VL_QUEUED_PASSES;

    reserve(model->network, into, size);
    VL_ASSERT(into->stage.used <= model->stage_bytes);
    vl_model_upload(model, source, into);
    return VL_OK;
}

vl_status vl_model_run(vl_model *model, const vl_pack *pack, vl_pass pass, vl_outcome *outcomes,
                       vl_error *err)
{
    VL_ASSERT(model->plan.training || !pass.training);
    VL_ASSERT(model->plan.answers > 0 || !(pass.weigh || pass.with_reference));
    const vl_kernels *k = model->k;
    vl_batch_source source = {&model->network->config, pack, model->network->head_kind->outputs, pass.key,
                              .most_answers = model->plan.answers};
    model->network->weights_version += !pass.continues;
    vl_queued_pass *queued;
    VL_TRY(vl_model_stage(model, &source, pass.training, &queued, err));
    vl_runner run = vl_model_runner(model, pass.training);
    compute(model->network, &run, queued, pack, &pass);
    k->copy(k, VL_COMPUTE_STREAM, queued->stage.host, queued->stage.device, queued->result_bytes);
    k->event_record(k, queued->done, VL_COMPUTE_STREAM);
    queued->outcomes = outcomes;
    queued->count = pack->count;
    for (int32_t i = 0; i < pack->count; i++) {
        const vl_sample *sample = &pack->entries[i].sample;
        queued->samples[i] =
            (vl_queued_sample){vl_sample_outputs(sample, source.outputs), sample->target,
                               pass.training && model->network->balance_factor > 0 && sample->tokens > 0};
        outcomes[i] = (vl_outcome){0};
    }
    return VL_OK;
}

vl_status vl_model_collect(vl_model *model, vl_error *err)
{
    vl_status status = VL_OK;
    for (int i = 0; i < VL_QUEUED_PASSES; i++)
        if (finish(model, &model->passes[(model->next_pass + i) % VL_QUEUED_PASSES], err) != VL_OK)
            status = err->status;
    return status;
}

/* Does nothing for a pack that the model cannot take. */
static void rehearse_pack(const vl_model *model, const vl_pack *pack, bool with_reference,
                          vl_rehearsal *rehearsal)
{
    vl_network *network = model->network;
    vl_batch_source source = {&network->config, pack, network->head_kind->outputs, .most_answers = INT32_MAX};
    vl_batch_size size;
    vl_error ignored;
    if (vl_network_check(network, &source, false,
                         (vl_pack_limits){INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX}, &size,
                         &ignored) != VL_OK)
        return;
    size.pixel_bytes = 0;

    vl_queued_pass staged = {.stage = {rehearsal->run.arena, rehearsal->run.arena}};
    reserve(network, &staged, size);
    staged.stage.host = vl_allocate_raw((size_t)staged.stage.used, 1);
    reserve(network, &staged, size);
    vl_batch_list_media(&network->batch, &source);
    vl_network_arrange(network, &source);
    compute(network, &rehearsal->run, &staged, NULL, &(vl_pass){.with_reference = with_reference});
    free(staged.stage.host);
}

double vl_model_flops(const vl_model *model, const vl_pack *pack, bool with_reference)
{
    vl_rehearsal rehearsal = {.run.training = true, .has_spans = true};
    vl_rehearsal_start(&rehearsal, VL_BF16);
    rehearse_pack(model, pack, with_reference, &rehearsal);
    return rehearsal.flops;
}

void vl_model_add_work(const vl_model *model, const vl_pack *pack, const vl_model_plan *plan,
                       bool with_reference, vl_work *work)
{
    vl_rehearsal rehearsal = {.run = vl_runner_for(plan, true), .has_spans = true};
    vl_rehearsal_start(&rehearsal, VL_BF16);
    vl_profile_start(&rehearsal.k);
    rehearse_pack(model, pack, with_reference, &rehearsal);
    vl_profile_add_work(&rehearsal.k, work);
    vl_profile_stop(&rehearsal.k);
}
