#include "train/model/network.h"

#include "shared/model/family.h"
#include "train/model/tuning/tuning.h"

#include <math.h>
#include <stdlib.h>

vl_status vl_network_declare(vl_network *network, const vl_model_design *design, vl_parameters *parameters,
                             vl_error *err)
{
    *network = (vl_network){*design->config, .inventory.parameters = parameters, .head_kind = design->head};
    const vl_model_config *config = &network->config;
    vl_inventory *inventory = &network->inventory;
    network->tower = vl_tower_declare(inventory, config);
    vl_decoder_declare(&network->decoder, inventory, &config->decoder, config->family->decoder_prefix,
                       &network->batch);
    network->head = design->head->declare(inventory, config, &network->decoder, design->tuning);
    network->balance_factor = design->tuning->router_aux_loss_coef;
    if (network->balance_factor > 0 && !network->decoder.balance.layers)
        return vl_fail(err, VL_USAGE, "--router_aux_loss_coef: this %s model has no experts",
                       config->family->name);
    VL_TRY(design->frozen ? vl_choose_frozen(inventory, design->tuning, err)
                          : vl_choose_trained(inventory, design->tuning, config->added_tokens > 0, err));
    for (int64_t i = 0; i < vl_parameters_count(parameters); i++) {
        const vl_parameter *parameter = vl_parameters_at(parameters, i);
        network->adapts_tower |=
            parameter->kind == VL_ADAPTER && (parameter->part == VL_TOWER || parameter->part == VL_MERGER);
    }
    if (!design->caches_features)
        return VL_OK;
    if (network->decoder.embedding->trained_below)
        return vl_fail(err, VL_USAGE,
                       "--feature_cache keeps the output of a tower and a merger that do not train; pass "
                       "--freeze_vision_tower --freeze_merger, and adapt or unfreeze nothing in them");
    network->feature_cache = vl_feature_cache_create(&network->tower, config);
    return VL_OK;
}

void vl_network_free(vl_network *network)
{
    vl_feature_cache_destroy(network->feature_cache);
    vl_batch_free(&network->batch);
    vl_inventory_free(&network->inventory);
}

vl_status vl_network_check(const vl_network *network, const vl_batch_source *source, bool training,
                           vl_pack_limits limits, vl_batch_size *size, vl_error *err)
{
    for (int32_t i = 0; network->head_kind->check_target && i < source->pack->count; i++) {
        const vl_sample *sample = &source->pack->entries[i].sample;
        if (sample->tokens && (training || !isnan(sample->target)) &&
            network->head_kind->check_target(network->head, sample->target, err) != VL_OK)
            return vl_error_locate(err, "%s", sample->place ? sample->place : "a sample");
    }
    return vl_batch_check(source, limits, size, err);
}

void vl_network_reserve(vl_network *network, vl_staging *stage, vl_batch_size size)
{
    vl_batch_reserve(&network->batch, stage, size);
    network->tower->reserve(network->tower, stage, size);
    vl_decoder_reserve(&network->decoder, stage);
}

void vl_network_arrange(vl_network *network, const vl_batch_source *source)
{
    vl_batch *batch = &network->batch;
    int32_t *feature_rows = vl_allocate_raw((size_t)batch->size.features, sizeof *feature_rows);
    network->tower->arrange(network->tower, batch, feature_rows);
    vl_batch_fill(batch, source, feature_rows);
    for (int32_t i = 0, output = 0; network->head_kind->stage_target && i < source->pack->count; i++)
        if (source->pack->entries[i].sample.tokens)
            network->head_kind->stage_target(network->head, source->pack->entries[i].sample.target, batch,
                                             output++);
    for (int i = 0; i < batch->spans.count; i++)
        ((float *)batch->span_weights.host)[i] *= (float)network->balance_factor;
    vl_decoder_arrange(&network->decoder);
    free(feature_rows);
}

/* First in the pass, so that FP8's scales are where the last pass of the same kind left them. */
static void start_pass(const vl_network *network, vl_runner *run)
{
    if (run->fp8)
        run->largest_weights =
            vl_take_as(run, VL_F32, 1, vl_parameters_count(network->inventory.parameters), VL_KEPT).data;
}

/* The features are in scratch that lasts the pass. The backward pass does not read them, so their gradients
 * take their place. */
static vl_features see(vl_network *network, vl_runner *run)
{
    vl_features features = {.count = network->tower->feature_sets};
    for (int set = 0; set < features.count; set++)
        features.sets[set] =
            vl_take(run, network->batch.size.features, network->config.decoder.width, VL_SCRATCH);
    vl_mark mark = vl_mark_arena(run);
    network->tower->forward(network->tower, run, &network->batch, &features);
    if (!run->training || !network->decoder.embedding->trained_below)
        run->kept = mark.kept;
    return features;
}

/* The head is linear, so this divides its logits, and going backward completes their gradient. */
static vl_tensor temper(const vl_runner *run, vl_tensor x, float temperature)
{
    if (x.data && temperature != 0 && temperature != 1)
        vl_op_add(run->k, vl_into(x), x, 1 / temperature);
    return x;
}

/* Leaves the arena as it found it. Without `seen`, it runs the tower too. */
static void run_reference(vl_network *network, vl_runner *run, const vl_features *seen, float temperature,
                          float *losses)
{
    vl_runner base = *run;
    base.training = false;
    base.without_adapters = true;
    vl_features features = seen ? *seen : see(network, &base);
    vl_tensor x = vl_decoder_forward(&base, &network->decoder, &network->batch, &features, NULL);
    vl_language_head_losses(&base, network->head, &network->batch, losses, temper(&base, x, temperature));
    run->peak = base.peak;
}

vl_network_state vl_network_forward(vl_network *network, vl_runner *run, float temperature, float *reference)
{
    vl_network_state state = {.temperature = temperature};
    start_pass(network, run);
    if (reference && network->adapts_tower)
        run_reference(network, run, NULL, temperature, reference);
    state.features = see(network, run);
    state.after_tower = vl_mark_arena(run);
    if (reference && !network->adapts_tower)
        run_reference(network, run, &state.features, temperature, reference);
    if (run->training && network->balance_factor > 0)
        vl_decoder_start_balance(run, &network->decoder, &network->batch);
    vl_tensor x = vl_decoder_forward(run, &network->decoder, &network->batch, &state.features, NULL);
    state.outputs = temper(run, x, temperature);
    return state;
}

void vl_network_loss(vl_network *network, vl_runner *run, const vl_network_state *state,
                     vl_head_results results)
{
    vl_tensor x = state->outputs;
    vl_decoder_balance_losses(run, &network->decoder, results.balance_losses);
    vl_tensor dx = vl_has_backward(run, network->decoder.end.layer)
                       ? vl_take(run, x.rows, x.columns, VL_SCRATCH)
                       : VL_NONE;
    network->head_kind->loss(run, network->head, &network->batch, results, dx, x);
    if (!run->training)
        return;
    vl_decoder_backward(run, &network->decoder, &network->batch, &state->features,
                        temper(run, dx, state->temperature));
    run->kept = state->after_tower.kept;
    network->tower->backward(network->tower, run, &state->features);
}

void vl_network_remember(vl_network *network, vl_runner *run, const vl_cache_access *cache)
{
    start_pass(network, run);
    vl_features features = network->batch.size.patches > 0 ? see(network, run) : (vl_features){0};
    vl_decoder_forward(run, &network->decoder, &network->batch, &features, cache);
}
