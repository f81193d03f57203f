/* Options that belong to one command each. */
#pragma once

#include "shared/options/groups/option.h"

typedef struct {
    char *config, *recipe;
    bool print_config;
    int64_t record;
    char *html;
    double seconds;
    char *preset;
    int64_t decoder_layers, tower_layers;
    int64_t max_new_tokens, top_k, max_num_seqs, kv_cache_tokens;
    bool do_sample;
    double temperature, top_p, repetition_penalty;
} vl_command_options;

extern const vl_option_group vl_command_group;
