/* Options that decide which tensors train, and on what loss. */
#pragma once

#include "shared/options/option.h"

typedef struct {
    bool freeze_llm;
} vl_tuning_options;

extern const vl_option_group vl_tuning_group;
