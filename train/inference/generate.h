/* Answers the prompts of one pack, all at once and a token at a time, over the model's key-value cache. */
#pragma once

#include "train/inference/sampler.h"
#include "train/model/model.h"

typedef struct {
    vl_model *model;
    const vl_model_config *config;
    vl_sampling sampling;
    int32_t new_tokens; /* at most the plan's */
    uint64_t seed;      /* with the record, it decides every draw */
} vl_generator;

typedef struct {
    vl_tokens tokens; /* the prompt, then the answer without its end token */
    bool ended;       /* by an end token, and not by the limit */
} vl_completion;

bool vl_ends_answer(const vl_model_config *config, int32_t id);

/* Goes on from each sample's `prompt_tokens`. `answers` has one for each entry, zeroed; the caller frees
 * their tokens, after a failure too. */
vl_status vl_generate(const vl_generator *generator, const vl_pack *pack, vl_completion *answers,
                      vl_error *err);
