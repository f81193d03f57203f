#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/presets/presets.h"
#include "train/objectives/objective.h"
#include "train/weights/commands.h"
#include "train/weights/export.h"
#include "train/weights/files.h"

typedef struct {
    vl_model_documents documents;
    vl_model_config config;
    vl_export export;
} random_model;

static vl_status fill(const void *context, const char *folder, vl_error *err)
{
    const random_model *model = context;
    int64_t room, needed = vl_export_bytes(&model->export);
    VL_TRY(vl_free_bytes(folder, &room, err));
    if (room < needed)
        return vl_fail(err, VL_IO, "the checkpoint needs %s, but its disk has %s free",
                       vl_size((double)needed).text, vl_size((double)room).text);
    VL_TRY(vl_documents_write(&model->documents, folder, err));
    VL_TRY(model->config.family->write_preset_tokenizer(&model->config, folder, err));
    return vl_export_tensors(&model->export, folder, err);
}

/* Random weights may replace random weights, but never a model that someone trained. */
static vl_status check_replaceable(const char *folder, vl_error *err)
{
    json_t *config, *adapter = NULL;
    vl_status status = vl_json_read_in(folder, vl_document_name(VL_CONFIG_FILE), &config, err);
    if (status == VL_OK)
        status = vl_json_read_in(folder, VL_ADAPTER_CONFIG, &adapter, err);
    if (status == VL_OK && (adapter || (config && !json_object_get(config, VL_PRESET_KEY))))
        status =
            vl_fail(err, VL_FAILED, "%s: there is a model here already; choose another --output_dir", folder);
    json_decref(config);
    json_decref(adapter);
    return status;
}

static vl_status write_model(const vl_settings *settings, random_model *random, vl_error *err)
{
    vl_settings defaults;
    vl_settings_init(&defaults);
    vl_parameters *parameters = vl_parameters_create();
    vl_model *model = NULL;
    vl_loader *loader = NULL;
    vl_load_request request = {.config = &random->config, .seed = (uint64_t)settings->training.seed};
    vl_model_design design = {&random->config, vl_objective_of_model(&random->config)->head,
                              &defaults.tuning};
    vl_status status = vl_model_create(&design, parameters, &model, err);
    if (status == VL_OK)
        status = vl_loader_open(&request, parameters, &loader, err);
    random->export.loader = loader;
    if (status == VL_OK)
        status = vl_model_files_publish(settings->training.output_dir, fill, random, err);
    vl_loader_close(loader);
    vl_model_destroy(model);
    vl_parameters_destroy(parameters);
    vl_settings_free(&defaults);
    return status;
}

vl_status vl_init_command(vl_settings *settings, vl_error *err)
{
    const vl_command_options *options = &settings->command;
    const char *folder = settings->training.output_dir;
    random_model random = {0};
    vl_status status =
        vl_preset_documents(options->preset, (int32_t)options->decoder_layers, (int32_t)options->tower_layers,
                            &random.documents, &random.config, err);
    if (status == VL_OK)
        status = check_replaceable(folder, err);
    if (status == VL_OK)
        status = write_model(settings, &random, err);
    if (status == VL_OK)
        vl_log("Wrote %s with random weights to %s", options->preset, folder);
    vl_documents_free(&random.documents);
    return status;
}
