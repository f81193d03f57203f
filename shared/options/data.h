/* Options that decide what the samples are. The trainer hands them to its prep child. */
#pragma once

#include "shared/options/option.h"

typedef struct {
    vl_strings data_path;
} vl_data_options;

extern const vl_option_group vl_data_group;
