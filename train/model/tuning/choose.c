#include "train/model/tuning/tuning.h"

#include "shared/base/log.h"
#include "train/model/matrices/embedding.h"
#include "train/model/matrices/linear.h"
#include "train/model/matrices/stack.h"
#include "train/model/tuning/targets.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static void train_bias(const vl_module *module)
{
    if (module->bias)
        module->bias->pieces[module->piece].trained = true;
}

static void train(const vl_module *module)
{
    module->weight->pieces[module->piece].trained = true;
    train_bias(module);
}

static bool layer_trains(const vl_layer *layer, const vl_tuning_options *tuning)
{
    switch (layer->part) {
    case VL_DECODER:
        return !tuning->freeze_llm || (layer->from_top > 0 && layer->from_top <= tuning->unfreeze_topk_llm);
    case VL_TOWER:
        return !tuning->freeze_vision_tower ||
               (layer->from_top > 0 && layer->from_top <= tuning->unfreeze_topk_vision);
    case VL_MERGER:
        return !tuning->freeze_merger;
    default:
        return true;
    }
}

static vl_status check_top(const vl_inventory *inventory, vl_model_part part, const char *flag, int64_t top,
                           vl_error *err)
{
    int blocks = vl_inventory_depth(inventory, part);
    if (top > blocks)
        return vl_fail(err, VL_USAGE, "--%s is %" PRId64 ", but the model has only %d such layers", flag, top,
                       blocks);
    return VL_OK;
}

/* Whether `words` stand whole in `name`, with more after them: "merger" in "visual.merger.mlp.0". */
static bool is_inside(const char *name, const char *words)
{
    for (const char *at = name; *words && (at = strstr(at, words)); at++)
        if ((at == name || at[-1] == '.') && at[strlen(words)] == '.')
            return true;
    return false;
}

static vl_status train_named(const vl_inventory *inventory, const char *pattern, vl_error *err)
{
    bool *matches = vl_allocate(inventory->modules.count, sizeof *matches);
    bool any = false;
    vl_status status = vl_match_modules(inventory, "modules_to_save", pattern, matches, err);
    for (size_t i = 0; i < inventory->modules.count; i++) {
        if (matches[i] || is_inside(inventory->modules.items[i].name, pattern)) {
            train(&inventory->modules.items[i]);
            any = true;
        }
    }
    free(matches);
    if (status == VL_OK && !any)
        return vl_fail(err, VL_USAGE, "--modules_to_save: '%s' matches no module of this model", pattern);
    return status;
}

/* New tokens mean nothing until their rows in the embedding and the output layer have been trained. */
static vl_status train_token_rows(const vl_inventory *inventory, const vl_tuning_options *tuning,
                                  vl_error *err)
{
    for (size_t i = 0; i < inventory->modules.count; i++) {
        const vl_module *module = &inventory->modules.items[i];
        bool has_token_rows = module->layer->part == VL_DECODER && !module->layer->from_top &&
                              (module->embedding || module->linear);
        if (!has_token_rows || vl_parameter_trained(module->weight))
            continue;
        if (!tuning->lora_enable)
            return vl_fail(err, VL_USAGE,
                           "the data adds tokens, but --freeze_llm leaves their rows in %s untrained; "
                           "add --modules_to_save embed_tokens,lm_head",
                           module->name);
        vl_log("the data adds tokens, so %s is trained in full beside the adapters", module->name);
        train(module);
    }
    return VL_OK;
}

/* `next_too` says that the following module gets an adapter as well. */
static void adapt(const vl_module *module, bool next_too, const vl_tuning_options *tuning, uint64_t key)
{
    vl_adapter_design design = {tuning->lora_rank, vl_lora_scale(tuning), (float)tuning->lora_dropout};
    if (module->embedding)
        vl_embedding_adapt(module->embedding, module, design);
    else if (module->stack)
        vl_stack_adapt(module->stack, module, design, next_too && module[1].stack);
    else
        vl_adapter_add(&module->linear->adapter, module, design, key);
    module->layer->trained = true;
}

/* The groups of peft's create_loraplus_optimizer(). */
static void group_for_lora_plus(const vl_parameters *parameters)
{
    for (int64_t p = 0; p < vl_parameters_count(parameters); p++) {
        vl_parameter *parameter = vl_parameters_at(parameters, p);
        for (vl_piece *piece = parameter->pieces; piece < parameter->pieces + parameter->piece_count; piece++)
            if (piece->role == VL_LORA_EMBEDDING_A || piece->role == VL_LORA_EMBEDDING_B)
                piece->rate = VL_EMBEDDING_RATE;
            else if (piece->role == VL_LORA_B || piece->axes == 1)
                piece->rate = VL_RAISED_RATE;
    }
}

static vl_status add_adapters(const vl_inventory *inventory, const vl_tuning_options *tuning, vl_error *err)
{
    bool *targets = vl_allocate(inventory->modules.count, sizeof *targets);
    vl_status status = vl_find_targets(inventory, tuning, targets, err);
    uint64_t count = 0;
    for (size_t i = 0; status == VL_OK && i < inventory->modules.count; i++) {
        const vl_module *module = &inventory->modules.items[i];
        if (targets[i] && module->stack && tuning->lora_dropout > 0)
            status = vl_fail(
                err, VL_USAGE,
                "adapters on experts take no dropout, as in peft; pass --lora_dropout 0, or leave the "
                "experts out with --lora_exclude_modules experts");
        else if (targets[i])
            adapt(module, i + 1 < inventory->modules.count && targets[i + 1], tuning, vl_random(0, count++));
        if (tuning->lora_bias == VL_ALL_BIASES || (tuning->lora_bias == VL_ADAPTED_BIASES && targets[i]))
            train_bias(module);
    }
    free(targets);
    if (tuning->loraplus_lr_ratio > 0)
        group_for_lora_plus(inventory->parameters);
    return status;
}

static vl_status quantise(const vl_inventory *inventory, const vl_tuning_options *tuning, vl_error *err)
{
    bool any = false, any_in_tower = false;
    for (size_t i = 0; i < inventory->modules.count; i++) {
        const vl_module *module = &inventory->modules.items[i];
        vl_parameter *weight = module->weight;
        bool in_tower = tuning->quantize_vision_tower && module->linear && module->layer->part == VL_TOWER;
        if (!(vl_is_projection(module) || in_tower) || (module->linear && !module->linear->in_block) ||
            vl_parameter_trained(weight))
            continue;
        any = weight->quantised = true;
        any_in_tower |= in_tower;
        weight->quantisation = tuning->bits == 8                    ? VL_INT8
                               : tuning->quant_type == VL_QUANT_FP4 ? VL_FP4
                                                                    : VL_NF4;
        weight->nested = tuning->bits == 4 && tuning->double_quant;
    }
    if (tuning->quantize_vision_tower && !any_in_tower)
        return vl_fail(
            err, VL_USAGE,
            "--quantize_vision_tower quantises the tower's frozen blocks, but all of them are trained; "
            "add --freeze_vision_tower");
    if (!any)
        return vl_fail(err, VL_USAGE,
                       "--bits %" PRId64
                       " quantises the decoder's frozen layers, but all of them are trained; "
                       "add --lora_enable or --freeze_llm",
                       tuning->bits);
    return VL_OK;
}

static void trace_gradients(const vl_inventory *inventory)
{
    for (size_t i = 0; i < inventory->modules.count; i++) {
        const vl_module *module = &inventory->modules.items[i];
        module->layer->trained |= vl_is_trained(module->weight) || vl_is_trained(module->bias);
    }
    bool any_before = false;
    for (size_t i = 0; i < inventory->layers.count; i++) {
        vl_layer *layer = inventory->layers.items[i];
        layer->trained_below =
            layer->source ? layer->source->trained || layer->source->trained_below : any_before;
        any_before |= layer->trained;
    }
}

vl_status vl_choose_trained(vl_inventory *inventory, const vl_tuning_options *tuning, bool has_added_tokens,
                            vl_error *err)
{
    VL_TRY(check_top(inventory, VL_DECODER, "unfreeze_topk_llm", tuning->unfreeze_topk_llm, err));
    VL_TRY(check_top(inventory, VL_TOWER, "unfreeze_topk_vision", tuning->unfreeze_topk_vision, err));
    for (size_t i = 0; i < inventory->modules.count; i++)
        if (layer_trains(inventory->modules.items[i].layer, tuning))
            train(&inventory->modules.items[i]);
    for (size_t i = 0; i < tuning->modules_to_save.count; i++)
        VL_TRY(train_named(inventory, tuning->modules_to_save.items[i], err));
    if (has_added_tokens)
        VL_TRY(train_token_rows(inventory, tuning, err));
    if (tuning->lora_enable)
        VL_TRY(add_adapters(inventory, tuning, err));
    if (tuning->bits == 4 || tuning->bits == 8)
        VL_TRY(quantise(inventory, tuning, err));
    for (size_t i = 0; i < inventory->modules.count; i++)
        if (inventory->modules.items[i].linear && inventory->modules.items[i].piece == 0)
            vl_linear_settle(inventory->modules.items[i].linear, inventory->modules.items[i].layer);
    trace_gradients(inventory);
    return VL_OK;
}

vl_status vl_choose_frozen(vl_inventory *inventory, const vl_tuning_options *tuning, vl_error *err)
{
    vl_tuning_options frozen = *tuning;
    frozen.freeze_llm = true;
    frozen.freeze_vision_tower |= tuning->quantize_vision_tower;
    VL_TRY(vl_choose_trained(inventory, &frozen, false, err));
    for (int64_t p = 0; p < vl_parameters_count(inventory->parameters); p++) {
        vl_parameter *parameter = vl_parameters_at(inventory->parameters, p);
        for (int i = 0; i < parameter->piece_count; i++)
            parameter->pieces[i].trained = false;
    }
    for (size_t i = 0; i < inventory->layers.count; i++)
        inventory->layers.items[i]->trained = inventory->layers.items[i]->trained_below = false;
    return VL_OK;
}
