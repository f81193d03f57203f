/* The published models' sizes, and a tiny model of each family, without their files. */
#pragma once

#include "shared/model/json/documents.h"

/* Qwen's added tokens, in the order of their ids. */
enum { VL_QWEN_ADDED_TOKENS = 14 };
extern const char *const vl_qwen_added_tokens[VL_QWEN_ADDED_TOKENS];

/* `name` is such as "qwen2-vl-2b" or "qwen3-vl-tiny"; the error for any other lists them all. */
vl_status vl_preset_config(const char *name, vl_model_config *config, vl_error *err);

/* The preset's files in the published layout, and what they say. A layer count of 0 keeps the preset's. */
vl_status vl_preset_documents(const char *name, int32_t decoder_layers, int32_t tower_layers,
                              vl_model_documents *documents, vl_model_config *config, vl_error *err);
