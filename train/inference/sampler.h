/* Picks the next token from a row of logits, as transformers' generate() does with the same settings. */
#pragma once

#include "shared/text/tokenizer.h"

typedef struct {
    bool random; /* otherwise the likeliest token, the first among equals */
    double temperature, top_p, repetition_penalty;
    int64_t top_k; /* 0 keeps all */
} vl_sampling;

/* `history` holds the prompt and the answer so far. `draw` is in [0, 1). Gives -1 if the logits are not
 * finite. */
int32_t vl_sample_token(const vl_sampling *sampling, const float *logits, int32_t vocabulary,
                        const vl_tokens *history, double draw);
