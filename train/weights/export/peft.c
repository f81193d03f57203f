#include "shared/model/documents.h"
#include "train/weights/export/parts.h"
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
    const vl_origin *weight = vl_loader_find_in(loader, module, "weight");
    return weight && weight->lora_a;
}

/* peft puts a base layer around a module for its adapter, and around experts for each of theirs. */
static int count_wrappers(const vl_loader *loader, const char *module)
{
    if (vl_loader_find_in(loader, module, "weight"))
        return is_adapted(loader, module);
    return (vl_loader_find_in(loader, module, "lora_A.weight") != NULL) +
           (vl_loader_find_in(loader, module, "base_layer.lora_A.weight") != NULL);
}

char *vl_adapter_key(const vl_loader *loader, const vl_origin *origin)
{
    static const char *const wrappers[] = {"", ".base_layer", ".base_layer.base_layer"};
    char *module = vl_module_of(origin->name);
    int depth = origin->piece->role == VL_BASE_TENSOR ? count_wrappers(loader, module) : 0;
    char *key = vl_format(VL_PEFT_PREFIX "%s%s%s", module, wrappers[depth], origin->name + strlen(module));
    free(module);
    return key;
}

/* peft swaps a copy in for each of its modules_to_save. That needs all of the module's tensors, and would
 * untie a tied table. Any other tensor in the file it loads into the base model's own. */
static bool is_saved_whole(const vl_loader *loader, const vl_origin *weight, const char *module)
{
    const vl_origin *bias = vl_loader_find_in(loader, module, "bias");
    bool tied = vl_loader_request(loader)->config->decoder.tied_head && vl_is_embedding_name(weight->name);
    return weight == vl_loader_find_in(loader, module, "weight") && vl_adapter_holds(weight) &&
           (!bias || vl_adapter_holds(bias)) && !tied && !weight->lora_a;
}

/* Returns the rank. */
static int64_t list_modules(const vl_loader *loader, json_t *targets, json_t *tensors, json_t *saved)
{
    int64_t rank = 0;
    size_t count;
    const vl_origin *origins = vl_loader_origins(loader, &count);
    for (const vl_origin *origin = origins; origin < origins + count; origin++) {
        vl_piece_role role = origin->piece->role;
        bool is_adapter = role != VL_BASE_TENSOR;
        char *module = is_adapter ? vl_adapted_module(origin->name) : vl_module_of(origin->name);
        const vl_piece *base = origin->piece->adapts;
        if (role == VL_LORA_A && base->expert_parts) {
            json_array_append_new(tensors, json_string(base->name));
            rank = origin->piece->shape[0] / base->shape[0];
        } else if (role == VL_LORA_A || role == VL_LORA_EMBEDDING_A) {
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
    json_t *targets = json_array(), *tensors = json_array(), *saved = json_array();
    json_int_t rank = list_modules(export->loader, targets, tensors, saved);
    json_int_t whole_alpha = (json_int_t)settings->alpha;
    json_t *file = json_pack(
        "{s:s, s:s?, s:o?, s:I, s:o, s:f, s:s, s:o, s:O?, s:b}", "peft_type", "LORA", "task_type",
        config->score_head.outputs ? NULL : "CAUSAL_LM", "base_model_name_or_path",
        json_string(settings->base_model), "r", rank, "lora_alpha",
        (double)whole_alpha == settings->alpha ? json_integer(whole_alpha) : json_real(settings->alpha),
        "lora_dropout", settings->dropout, "bias", settings->bias ? settings->bias : "none", "target_modules",
        targets, "modules_to_save", json_array_size(saved) ? saved : NULL, "inference_mode", true);
    if (settings->rank_stabilised)
        json_object_set_new(file, "use_rslora", json_true());
    if (json_array_size(tensors))
        json_object_set(file, "target_parameters", tensors);
    json_decref(tensors);
    if (settings->base_revision)
        json_object_set_new(file, "revision", json_string(settings->base_revision));
    vl_status status = vl_json_write_in(folder, VL_ADAPTER_CONFIG, file, err);
    json_decref(file);
    json_decref(saved);
    return status;
}

vl_adapter_reach vl_export_reach(const vl_export *export)
{
    vl_adapter_reach reach = {0};
    size_t count;
    const vl_origin *origins = vl_loader_origins(export->loader, &count);
    for (const vl_origin *origin = origins; origin < origins + count; origin++) {
        const vl_piece *base = origin->piece->adapts;
        vl_model_part part = origin->parameter->part;
        reach.whole_tensors |= !base && vl_adapter_holds(origin);
        reach.vision |= base && (part == VL_TOWER || part == VL_MERGER);
        reach.tables |= base && (vl_is_embedding_name(base->name) || vl_is_head_name(base->name));
    }
    return reach;
}
