/* From --model_name_or_path to a folder on this host. */
#pragma once

#include "shared/options/groups/model.h"

typedef enum {
    VL_WITHOUT_WEIGHTS, /* configuration, tokenizer, template and processor files */
    VL_WITH_WEIGHTS,
} vl_model_files;

/* A folder stands for itself. A hub name is looked up in the usual cache, and the `files` that it lacks are
 * downloaded; processes may do so at the same time. The path is the caller's. */
vl_status vl_model_folder(const vl_model_options *options, vl_model_files files, char **folder,
                          vl_error *err);

/* The tokenizer's and the template's files, up to a NULL. */
extern const char *const vl_text_files[];
