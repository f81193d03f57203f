#include "train/weights/adapter.h"

#include "shared/model/documents.h"
#include "shared/model/fields.h"
#include "shared/model/folder.h"
#include "shared/model/presets/presets.h"
#include "train/weights/files.h"
#include "train/weights/names.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Variants that change what the adapter computes. */
static void refuse_variants(vl_fields file)
{
    static const char *const keys[] = {"use_dora",
                                       "use_qalora",
                                       "use_bdlora",
                                       "lora_bias",
                                       "fan_in_fan_out",
                                       "rank_pattern",
                                       "alpha_pattern",
                                       "layer_replication",
                                       "trainable_token_indices",
                                       "arrow_config",
                                       "alora_invocation_tokens"};
    const char *type = vl_field_text(file, "peft_type", "missing");
    if (strcmp(type, "LORA") != 0)
        vl_field_fault(file, "peft_type", "is %s; only LORA is supported", type);
    for (size_t i = 0; i < VL_COUNT(keys); i++) {
        const json_t *value = vl_field(file, keys[i]);
        if (json_is_true(value) || json_object_size(value) || json_array_size(value))
            vl_field_fault(file, keys[i], "is set, which is not supported");
    }
    const json_t *tensors = vl_field(file, "target_parameters");
    for (size_t i = 0; i < json_array_size(tensors); i++) {
        const char *name = json_string_value(json_array_get(tensors, i));
        if (!name || !vl_ends_with(name, "_proj"))
            vl_field_fault(file, "target_parameters",
                           "may name only the experts' gate_up_proj and down_proj");
    }
    static const char *const rebasing[] = {"pissa", "olora", "corda", "loftq", "lora_ga"};
    const char *start = json_string_value(vl_field(file, "init_lora_weights"));
    for (size_t i = 0; start && i < VL_COUNT(rebasing); i++)
        if (vl_starts_with(start, rebasing[i]))
            vl_field_fault(file, "init_lora_weights",
                           "is %s, which changes the base weights; have peft convert it to plain LoRA",
                           start);
}

static vl_status check_agrees(const vl_settings *settings, vl_option_id option, double given, double value,
                              vl_error *err)
{
    if (vl_settings_origin(settings, option) == VL_BY_USER && given != value)
        return vl_fail(err, VL_USAGE, "--%s is %g, but the adapter %s has %g", vl_option_name(option), given,
                       settings->model.adapter, value);
    return VL_OK;
}

static vl_status adopt_numbers(vl_settings *settings, const json_t *config, vl_error *err)
{
    vl_fields file = {config, "", err};
    err->status = VL_OK;
    refuse_variants(file);
    double rank = vl_field_size(file, "r", 8, 4096), alpha = vl_field_number(file, "lora_alpha", 8);
    double dropout = vl_field_number(file, "lora_dropout", 0);
    const char *bias = vl_field_text(file, "bias", "none");
    bool stabilised = vl_field_flag(file, "use_rslora", false);
    if (vl_settings_origin(settings, VL_OPTION(tuning.use_rslora)) == VL_BY_USER &&
        settings->tuning.use_rslora != stabilised)
        return vl_fail(err, VL_USAGE, "--use_rslora is %s, but the adapter %s was trained %s it",
                       stabilised ? "false" : "true", settings->model.adapter,
                       stabilised ? "with" : "without");
    settings->tuning.use_rslora &= stabilised;
    if (stabilised && !settings->tuning.use_rslora) /* plain LoRA of the same scale */
        alpha *= sqrt(rank);
    if (alpha <= 0)
        vl_field_fault(file, "lora_alpha", "must be above 0");
    if (dropout >= 1)
        vl_field_fault(file, "lora_dropout", "must be from 0 to below 1");
    if (err->status != VL_OK || (!VL_CHOSEN(settings, tuning.lora_bias) &&
                                 vl_settings_fill(settings, VL_OPTION(tuning.lora_bias), bias, err) != VL_OK))
        return vl_error_locate(err, "%s/" VL_ADAPTER_CONFIG, settings->model.adapter);
    vl_tuning_options *tuning = &settings->tuning;
    VL_TRY(check_agrees(settings, VL_OPTION(tuning.lora_rank), (double)tuning->lora_rank, rank, err));
    VL_TRY(check_agrees(settings, VL_OPTION(tuning.lora_alpha), tuning->lora_alpha, alpha, err));
    tuning->lora_enable = true;
    tuning->lora_rank = (int64_t)rank;
    tuning->lora_alpha = alpha;
    if (!VL_CHOSEN(settings, tuning.lora_dropout))
        tuning->lora_dropout = dropout;
    return VL_OK;
}

static bool is_listed(const json_t *modules, const char *module)
{
    bool listed = false;
    for (size_t i = 0; i < json_array_size(modules) && !listed; i++) {
        const char *entry = json_string_value(json_array_get(modules, i));
        listed = entry && strstr(module, entry);
    }
    return listed;
}

static vl_status read_model(const vl_settings *settings, vl_model_config *model, vl_error *err)
{
    if (settings->command.preset)
        return vl_preset_config(settings->command.preset, model, err);
    char *folder;
    VL_TRY(vl_model_folder(&settings->model, VL_WITHOUT_WEIGHTS, &folder, err));
    vl_status status = vl_model_config_read(folder, model, err);
    free(folder);
    return status;
}

/* Where peft adapts bare tensors, as it does experts, its names end at their module, and only
 * target_parameters says which they are. Returns whether it has any of that module. */
static bool adopt_tensors(const json_t *config, const char *adapted, vl_strings *targets)
{
    size_t length = strlen(adapted) - (vl_ends_with(adapted, ".base_layer") ? strlen(".base_layer") : 0);
    const json_t *entries = json_object_get(config, "target_parameters");
    bool any = false;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const char *entry = json_string_value(json_array_get(entries, i)),
                   *dot = entry ? strrchr(entry, '.') : NULL;
        char *name = entry ? vl_format("%.*s.%s", (int)length, adapted, dot ? dot + 1 : entry) : NULL;
        bool fits = name && strstr(name, ".experts.") && vl_ends_with(name, entry);
        if (fits && vl_strings_find(targets, name) < 0)
            vl_strings_add(targets, name);
        any |= fits;
        free(name);
    }
    return any;
}

/* The tensors say which modules are meant, whatever patterns chose them and whatever they were called then.
 */
static vl_status adopt_modules(vl_settings *settings, const json_t *config, const vl_safetensors *file,
                               bool frozen, vl_error *err)
{
    vl_model_config model;
    VL_TRY(read_model(settings, &model, err));
    vl_tuning_options *tuning = &settings->tuning;
    bool saved_are_given = VL_GIVEN(settings, tuning.modules_to_save);
    vl_strings_free(&tuning->lora_target_modules);
    vl_strings_free(&tuning->lora_exclude_modules);
    tuning->num_lora_modules = -1;
    for (size_t i = 0; i < vl_safetensors_count(file); i++) {
        char *name = vl_memory_name(model.family, vl_safetensors_at(file, i)->name);
        char *adapted = vl_adapted_module(name), *module = vl_module_of(name);
        if (adapted && !adopt_tensors(config, adapted, &tuning->lora_target_modules) &&
            vl_strings_find(&tuning->lora_target_modules, adapted) < 0)
            vl_strings_add(&tuning->lora_target_modules, adapted);
        bool saved = (frozen && (vl_ends_with(name, ".weight") || vl_ends_with(module, ".experts"))) ||
                     is_listed(json_object_get(config, "modules_to_save"), module);
        if (!adapted && !saved_are_given && saved && vl_strings_find(&tuning->modules_to_save, module) < 0)
            vl_strings_add(&tuning->modules_to_save, module);
        free(name);
        free(adapted);
        free(module);
    }
    if (tuning->lora_target_modules.count == 0)
        return vl_fail(err, VL_BAD_DATA, "%s: there are no LoRA tensors in it", settings->model.adapter);
    return VL_OK;
}

vl_status vl_adapter_settle(vl_settings *settings, bool frozen, vl_error *err)
{
    const char *folder = settings->model.adapter;
    if (!folder)
        return VL_OK;
    json_t *config;
    VL_TRY(vl_json_read_in(folder, VL_ADAPTER_CONFIG, &config, err));
    if (!config)
        return vl_fail(err, VL_BAD_DATA, "%s: not an adapter's folder: there is no " VL_ADAPTER_CONFIG,
                       folder);
    vl_safetensors *file = NULL;
    vl_status status = adopt_numbers(settings, config, err);
    if (status == VL_OK)
        status = vl_weight_files_open(folder, "adapter_model", true, &file, err);
    if (status == VL_OK)
        status = adopt_modules(settings, config, file, frozen, err);
    vl_safetensors_close(file);
    json_decref(config);
    return status;
}
