/* Options that name the model, for both programs. */
#pragma once

#include "shared/options/groups/option.h"

typedef struct {
    char *model_name_or_path, *model_revision, *cache_dir;
    char *adapter;
} vl_model_options;

extern const vl_option_group vl_model_group;
