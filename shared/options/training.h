/* Options of the training run. Names and meanings follow transformers' TrainingArguments. */
#pragma once

#include "shared/options/option.h"

typedef struct {
    char *output_dir;
} vl_training_options;

extern const vl_option_group vl_training_group;
