#include "train/report/messages.h"

#include "shared/base/log.h"
#include "shared/model/family.h"

#include <stdio.h>
#include <stdlib.h>

static vl_phrase amount(int64_t count)
{
    vl_phrase phrase;
    if (count >= 1000000000)
        snprintf(phrase.text, sizeof phrase.text, "%.2f billion", (double)count / 1e9);
    else if (count >= 1000000)
        snprintf(phrase.text, sizeof phrase.text, "%.1f million", (double)count / 1e6);
    else
        snprintf(phrase.text, sizeof phrase.text, "%lld", (long long)count);
    return phrase;
}

void vl_report_model(const char *name, const vl_model_config *config, const vl_parameters *parameters)
{
    int64_t all = 0, trained[VL_PARTS] = {0};
    for (size_t p = 0; p < parameters->all.count; p++) {
        const vl_parameter *parameter = parameters->all.items[p];
        for (const vl_piece *piece = parameter->pieces; piece < parameter->pieces + parameter->piece_count;
             piece++) {
            all += piece->rows * piece->columns;
            trained[parameter->part] += piece->trained ? piece->rows * piece->columns : 0;
        }
    }
    vl_buffer parts = {0};
    for (vl_model_part part = 0; part < VL_PARTS; part++)
        if (trained[part])
            vl_buffer_printf(&parts, "%s%s in the %s", parts.size ? ", " : "", amount(trained[part]).text,
                             vl_part_name(part));
    vl_log("Model: %s (%s), %s parameters%s%s", name, config->family->name, amount(all).text,
           parts.size ? "; training " : "", parts.size ? parts.data : "");
    vl_buffer_free(&parts);
}

void vl_report_batch(const vl_training_options *options, int ranks)
{
    long long micro_batch = options->per_device_train_batch_size,
              accumulation = options->gradient_accumulation_steps;
    vl_log("Global batch: %lld samples (%lld per device x %lld accumulated x %d rank%s)",
           micro_batch * accumulation * ranks, micro_batch, accumulation, ranks, vl_plural(ranks));
}

static void add_row(vl_buffer *out, const char *what, int64_t bytes, const char *remark)
{
    if (bytes)
        vl_buffer_printf(out, "\n  %-16s %10s%s%s", what, vl_size((double)bytes).text, *remark ? "  " : "",
                         remark);
}

static const char *type_name(vl_dtype dtype)
{
    return dtype == VL_BF16 ? "bf16" : "float32";
}

static char *describe_packs(const vl_memory_plan *plan)
{
    const vl_model_plan *model = &plan->model;
    vl_buffer text = {0};
    vl_buffer_printf(&text, "packs of up to %d tokens and %d patches", model->limits.tokens,
                     model->limits.patches);
    if (model->recomputation)
        vl_buffer_printf(&text, ", recomputation %d of %d", model->recomputation, VL_MOST_RECOMPUTATION);
    else if (model->training)
        vl_buffer_append_text(&text, ", no recomputation");
    return text.data;
}

void vl_report_plan(const vl_memory_plan *plan, const char *device)
{
    const vl_state_plan *state = &plan->state;
    const vl_store_bytes *bytes = &plan->store_bytes;
    const vl_cache_plan *cache = &plan->model.cache;
    char *packs = describe_packs(plan);
    char *room = vl_format("of %s", vl_size((double)plan->budget).text);
    vl_buffer text = {0};
    vl_buffer_printf(&text, "Memory plan (%s", device);
    if (state->ranks > 1)
        vl_buffer_printf(&text, "; each of %d ranks, ZeRO stage %d", state->ranks, state->stage);
    vl_buffer_append_text(&text, "):");
    add_row(&text, "weights", bytes->weights, type_name(state->weights_dtype));
    add_row(&text, "gradients", bytes->gradients, type_name(state->state_dtype));
    bool coded = state->optimizer && state->optimizer->coded[0].name;
    char *moments = vl_format("%s%s", type_name(state->state_dtype), coded ? ", with 8-bit moments" : "");
    add_row(&text, "optimizer", bytes->optimizer, moments);
    free(moments);
    add_row(&text, "activations", plan->activation_bytes, packs);
    if (cache->slots)
        vl_buffer_printf(&text, "\n  %-27s with a KV cache of %lld tokens for %d answer%s at once", "",
                         (long long)cache->pages * VL_PAGE_TOKENS, cache->slots, vl_plural(cache->slots));
    add_row(&text, "buffers", bytes->buffers + plan->workspace_bytes, "");
    add_row(&text, "total", plan->total_bytes, room);
    add_row(&text, "in host memory", bytes->host - bytes->host_weights, "the optimizer's state");
    add_row(&text, "in host memory", bytes->host_weights, "the frozen embedding");
    vl_log("%s", text.data);
    vl_buffer_free(&text);
    free(room);
    free(packs);
}

void vl_report_traffic(const vl_memory_plan *plan, const vl_parameters *parameters, int64_t passes)
{
    double weights = 0, trained_weights = 0, gradients = 0;
    for (size_t u = 0; u < parameters->units.count; u++) {
        for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++) {
            const vl_flat *flat = &parameters->units.items[u]->flats[kind];
            weights += (double)vl_flat_whole_bytes(flat, VL_WEIGHTS);
            trained_weights += !vl_flat_trained(flat) ? 0 : (double)vl_flat_whole_bytes(flat, VL_WEIGHTS);
            gradients += (double)vl_flat_whole_bytes(flat, VL_GRADIENT);
        }
    }
    int stage = plan->state.stage;
    double others = 1 - 1.0 / plan->state.ranks;
    double reduced = others * gradients * (stage == 0 ? 2 : stage == 1 ? 1 : (double)passes);
    double gathered = others * (stage == 0 ? 0 : stage < 3 ? trained_weights : 2 * weights * (double)passes);
    vl_log("Traffic: in a step of %lld pass%s, each rank sends about %s of gradients and %s of weights",
           (long long)passes, passes == 1 ? "" : "es", vl_size(reduced).text, vl_size(gathered).text);
}
