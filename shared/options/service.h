/* Options for serving packs, and for reaching the hosts that serve them. */
#pragma once

#include "shared/options/option.h"

typedef struct {
    vl_strings prep;
} vl_service_options;

extern const vl_option_group vl_service_group;
