/* Options that belong to one command each. */
#pragma once

#include "shared/options/groups/option.h"

typedef enum { VL_AS_ANSWERS, VL_AS_RECORDS } vl_output_format;

typedef struct {
    char *config, *recipe;
    bool print_config;
    int64_t record;
    char *html;
    double seconds;
    int64_t samples;
    char *preset;
    int64_t decoder_layers, tower_layers;
    int64_t max_new_tokens, top_k, max_num_seqs, kv_cache_tokens;
    bool do_sample;
    double temperature, top_p, repetition_penalty;
    int64_t num_return_sequences;
    bool logprobs;
    char *output_file, *dump_logits;
    vl_output_format output_format;
    vl_strings image, video;
    char *prompt;
} vl_command_options;

extern const vl_option_group vl_command_group;
