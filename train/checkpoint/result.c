#include "train/checkpoint/result.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/adapted.h"
#include "shared/model/documents.h"
#include "shared/options/catalog.h"
#include "train/checkpoint/folder.h"
#include "train/checkpoint/record.h"

#include <stdlib.h>
#include <string.h>

static bool is_adapter(const char *folder)
{
    return vl_folder_has(folder, VL_ADAPTER_CONFIG);
}

static bool holds_model(const char *folder)
{
    return is_adapter(folder) || vl_folder_has(folder, vl_document_name(VL_CONFIG_FILE));
}

/* The final model, or else the newest checkpoint that has one. NULL if there is neither. */
static char *find_result(const vl_training_options *options, bool *is_final)
{
    const char *run = options->output_dir;
    char *found =
        options->final_model_folder ? vl_path_join(run, options->final_model_folder) : vl_copy_text(run);
    *is_final = holds_model(found);
    vl_step_list steps = {0};
    vl_checkpoint_list(run, &steps, &(vl_error){0});
    for (size_t i = 0; found && !holds_model(found); i++) {
        free(found);
        found = i < steps.count ? vl_checkpoint_path(run, steps.items[i]) : NULL;
    }
    free(steps.items);
    return found;
}

static bool lies_in(const char *path, const char *folder)
{
    char *inner = path ? realpath(path, NULL) : NULL, *outer = realpath(folder, NULL);
    bool inside = inner && outer && vl_starts_with(inner, outer) && strchr("/", inner[strlen(outer)]);
    free(inner);
    free(outer);
    return inside;
}

/* A record of version 1 does not say, and is taken to be this model's. */
static bool began_from(const char *folder, const char *model)
{
    json_t *record = NULL;
    vl_json_read_in(folder, VL_RECORD_FILE, &record, &(vl_error){0});
    const char *name = json_string_value(json_object_get(record, "model_name_or_path"));
    bool same = !name || strcmp(name, model) == 0 || vl_is_same_path(name, model);
    json_decref(record);
    return same;
}

/* Whether the user has chosen a model, and not merely repeated the one that the run began from. */
static bool names_another(const vl_settings *settings, const char *result)
{
    const vl_model_options *model = &settings->model;
    const char *run = settings->training.output_dir;
    if (vl_settings_typed(settings, VL_OPTION(model.adapter)) || lies_in(model->adapter, run) ||
        lies_in(model->model_name_or_path, run))
        return true;
    if (!vl_settings_typed(settings, VL_OPTION(model.model_name_or_path)))
        return false;
    return !vl_settings_typed(settings, VL_OPTION(training.output_dir)) ||
           !began_from(vl_record_exists(run) || !result ? run : result, model->model_name_or_path);
}

static vl_status set(vl_settings *settings, vl_option_id option, const char *value, vl_error *err)
{
    return vl_settings_set(settings, vl_option_name(option), value, err);
}

static vl_status take_result(vl_settings *settings, vl_error *err)
{
    const char *run = settings->training.output_dir;
    bool is_final;
    char *result = find_result(&settings->training, &is_final);
    vl_status status = VL_OK;
    if (names_another(settings, result)) {
        if (result)
            vl_log("note: the model that is named is used, and not the result in %s", run);
    } else if (!result) {
        vl_warn("%s holds no result yet, so this is the model before training", run);
    } else {
        vl_log(is_final ? "Using the run's result, %s" : "Using %s, since the run has no final model yet",
               result);
        status =
            set(settings, is_adapter(result) ? VL_OPTION(model.adapter) : VL_OPTION(model.model_name_or_path),
                result, err);
    }
    free(result);
    return status;
}

vl_status vl_find_tuned_model(vl_settings *settings, vl_error *err)
{
    vl_model_options *model = &settings->model;
    if (settings->training.output_dir)
        VL_TRY(take_result(settings, err));
    if (model->model_name_or_path && is_adapter(model->model_name_or_path) &&
        !vl_folder_has(model->model_name_or_path, "model.safetensors") &&
        !vl_folder_has(model->model_name_or_path, "model.safetensors.index.json") &&
        !vl_settings_typed(settings, VL_OPTION(model.adapter))) {
        VL_TRY(set(settings, VL_OPTION(model.adapter), model->model_name_or_path, err));
        free(model->model_name_or_path);
        model->model_name_or_path = NULL;
    }
    return vl_adapter_find_base(settings, err);
}
