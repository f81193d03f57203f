/* The JSON files that describe a model, from a folder or from a preset. */
#pragma once

#include "shared/files/json.h"
#include "shared/model/config.h"

typedef enum {
    VL_CONFIG_FILE,
    VL_GENERATION_FILE,
    VL_PROCESSOR_FILE, /* newer folders nest the next two in this one */
    VL_IMAGE_PROCESSOR_FILE,
    VL_VIDEO_PROCESSOR_FILE,
    VL_DOCUMENTS,
} vl_document;

/* Owns its files; an absent one is NULL. Start from {0}. */
typedef struct {
    json_t *files[VL_DOCUMENTS];
} vl_model_documents;

const char *vl_document_name(vl_document document); /* "config.json" */

#define VL_ADAPTER_CONFIG "adapter_config.json"
/* In the config.json of a model with random weights. */
#define VL_PRESET_KEY "vltune_preset"

/* What an adapter has takes the place of the model's; `adapter` may be NULL. */
vl_status vl_documents_read(const char *folder, const char *adapter, vl_model_documents *documents,
                            vl_error *err);
void vl_documents_free(vl_model_documents *documents);

/* The settings for images or video, wherever transformers would find them, or NULL. `holder` may be NULL. */
json_t *vl_documents_processor(const vl_model_documents *documents, bool video, vl_document *holder);

/* An error names the file, but not its folder. */
vl_status vl_model_config_parse(const vl_model_documents *documents, vl_model_config *config, vl_error *err);
vl_status vl_documents_write(const vl_model_documents *documents, const char *folder, vl_error *err);
