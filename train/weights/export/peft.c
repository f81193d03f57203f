#include "shared/model/documents.h"
#include "train/weights/export/parts.h"
#include "train/weights/files.h"
#include "train/weights/names.h"

#include <stdlib.h>
#include <string.h>

bool vl_export_is_adapter(const vl_export *export)
{
    size_t count;
    const vl_origin *origins = vl_loader_origins(export->loader, &count);
    for (size_t i = 0; i < count; i++)
        if (origins[i].parameter->kind == VL_ADAPTER)
            return !export->merged;
    return false;
}

bool vl_adapter_holds(const vl_origin *origin)
{
    return origin->piece->trained || !origin->in_model || origin->stored != origin->in_model ||
           origin->mean_row;
}

static bool is_adapted(const vl_loader *loader, const char *module)
{
    return vl_loader_find_in(loader, module, "lora_A.weight") ||
           vl_loader_find_in(loader, module, "lora_embedding_A");
}

char *vl_adapter_key(const vl_loader *loader, const vl_origin *origin)
{
    char *module = vl_module_of(origin->name);
    bool wrapped = origin->parameter->kind != VL_ADAPTER && is_adapted(loader, module);
    char *key = vl_format(VL_PEFT_PREFIX "%s%s%s", module, wrapped ? ".base_layer" : "",
                          origin->name + strlen(module));
    free(module);
    return key;
}

/* peft swaps a copy in for each of its modules_to_save. That needs all of the module's tensors, and would
 * untie a tied table. Any other tensor in the file it loads into the base model's own. */
static bool is_saved_whole(const vl_loader *loader, const vl_origin *weight, const char *module)
{
    const vl_origin *bias = vl_loader_find_in(loader, module, "bias");
    bool tied = vl_loader_request(loader)->config->decoder.tied_head && vl_is_embedding_name(weight->name);
    return vl_ends_with(weight->name, ".weight") && vl_adapter_holds(weight) &&
           (!bias || vl_adapter_holds(bias)) && !tied && !is_adapted(loader, module);
}

/* Returns the rank. */
static int64_t list_modules(const vl_loader *loader, json_t *targets, json_t *saved)
{
    int64_t rank = 0;
    size_t count;
    const vl_origin *origins = vl_loader_origins(loader, &count);
    for (const vl_origin *origin = origins; origin < origins + count; origin++) {
        bool is_adapter = origin->parameter->kind == VL_ADAPTER;
        char *module = is_adapter ? vl_adapted_module(origin->name) : vl_module_of(origin->name);
        if (vl_ends_with(origin->name, "_A.weight") || vl_ends_with(origin->name, "embedding_A")) {
            json_array_append_new(targets, json_string(module));
            rank = origin->piece->shape[0];
        } else if (!is_adapter && is_saved_whole(loader, origin, module)) {
            json_array_append_new(saved, json_string(module));
        }
        free(module);
    }
    return rank;
}

vl_status vl_export_adapter_config(const vl_export *export, const char *folder, vl_error *err)
{
    const vl_adapter_settings *settings = &export->adapter;
    const vl_model_config *config = vl_loader_request(export->loader)->config;
    json_t *targets = json_array(), *saved = json_array();
    json_int_t rank = list_modules(export->loader, targets, saved);
    json_int_t whole_alpha = (json_int_t)settings->alpha;
    json_t *file = json_pack(
        "{s:s, s:s?, s:o?, s:I, s:o, s:f, s:s, s:o, s:O?, s:b}", "peft_type", "LORA", "task_type",
        config->score_head.outputs ? NULL : "CAUSAL_LM", "base_model_name_or_path",
        json_string(settings->base_model), "r", rank, "lora_alpha",
        (double)whole_alpha == settings->alpha ? json_integer(whole_alpha) : json_real(settings->alpha),
        "lora_dropout", settings->dropout, "bias", settings->bias ? settings->bias : "none", "target_modules",
        targets, "modules_to_save", json_array_size(saved) ? saved : NULL, "inference_mode", true);
    vl_status status = vl_json_write_in(folder, VL_ADAPTER_CONFIG, file, err);
    json_decref(file);
    json_decref(saved);
    return status;
}

const char *vl_export_obstacle(const vl_export *export)
{
    if (!vl_export_is_adapter(export))
        return NULL;
    size_t count;
    const vl_origin *origins = vl_loader_origins(export->loader, &count);
    for (const vl_origin *origin = origins; origin < origins + count; origin++) {
        if (!vl_adapter_holds(origin))
            continue;
        if (origin->parameter->kind != VL_ADAPTER)
            return "it holds fully trained tensors";
        if (origin->parameter->part == VL_TOWER || origin->parameter->part == VL_MERGER)
            return "it adapts the vision tower";
        if (!strstr(origin->name, ".layers."))
            return "it adapts the embedding or the head";
    }
    return NULL;
}
