/* Options that belong to one command each. */
#pragma once

#include "shared/options/option.h"

typedef struct {
    char *config;
    int64_t record;
    char *html;
    double seconds;
    char *preset;
    int64_t decoder_layers, tower_layers;
} vl_command_options;

extern const vl_option_group vl_command_group;
