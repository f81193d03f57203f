/* Generates answers with the model's live weights. Prompts join the running batch whenever the KV cache has
 * room, and so end in any order. An answer depends on its prompt and key alone, to rounding. */
#pragma once

#include "kernels/operations/sample.h"
#include "shared/text/tokenizer.h"
#include "train/model/model.h"

typedef struct {
    const vl_sample
        *sample;        /* not a faulty one; answered from its `prompt_tokens` on; must stay until finish() */
    int32_t copies;     /* how many answers; they share the prompt's pass and its pages */
    int32_t new_tokens; /* the most for each, up to the plan's; 0 means the plan's */
    uint64_t key;       /* with the copy's number and the token's, it decides every draw */
    void *tag;          /* the caller's */
} vl_prompt;

typedef struct {
    int32_t count; /* of tokens, the end token included */
    bool ended;    /* by an end token, and not by the limit */
    int32_t *tokens;
    float *log_probs; /* of each token under the model, before any sampling setting */
    float *logits;    /* a row of the vocabulary for each token, if the generator keeps them */
} vl_answer;

typedef struct {
    vl_model *model;
    const vl_model_config *config;
    vl_sampling sampling;
    bool keeps_logits;
    double *prompt_seconds; /* optional: the time of the passes over prompts is added to it */
    void *context;
    /* Fills `prompt`, or leaves it zeroed if there are no more. It must not run the model. */
    vl_status (*next)(void *context, vl_prompt *prompt, vl_error *err);
    /* Once for each prompt, with all its copies' answers, which last only for the call. */
    vl_status (*finish)(void *context, const vl_prompt *prompt, const vl_answer *answers, vl_error *err);
    /* Optional: whenever an answer has grown by a token. */
    void (*grow)(void *context, const vl_answer *answer);
} vl_generator;

/* Runs until next() has no more, or anything fails; unfinished prompts then get no call. It takes the
 * activations' memory, so no pass may be under way. Every rank works alone, which rules out ZeRO stage 3. */
vl_status vl_generate(const vl_generator *generator, vl_error *err);

bool vl_ends_answer(const vl_model_config *config, int32_t id);
