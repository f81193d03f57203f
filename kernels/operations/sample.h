/* Picks the next token from each row of logits, from the distribution that transformers' generate() gives the
 * same settings. Tokens that tie with the last one that top-k or top-p keeps are kept too. */
#pragma once

#include "kernels/profile.h"
#include "shared/base/random.h"

#include <math.h>

typedef struct {
    bool random; /* otherwise the likeliest token, the first among equals */
    float temperature, top_p, repetition_penalty;
    int32_t top_k; /* 0 keeps all */
} vl_sampling;

typedef struct {
    int32_t id;     /* -1 if the logits are not finite */
    float log_prob; /* under the logits as they are */
} vl_drawn_token;

typedef struct {
    vl_sampling sampling;
    vl_tensor logits;
    const uint64_t *keys;  /* for each row */
    vl_drawn_token *draws; /* for each row */
    /* Only with a penalty: for each slot, a bit for each token that it has seen, which the drawn one joins.
     */
    uint8_t *seen;
    const int32_t *slots; /* for each row; a row with a negative one is passed over */
} vl_token_choice;

VL_INLINE int64_t vl_seen_bytes(int64_t vocabulary)
{
    return (vocabulary + 7) / 8;
}

VL_INLINE float vl_penalised(float logit, bool seen, float penalty)
{
    return !seen ? logit : logit < 0 ? logit * penalty : logit / penalty;
}

/* The token with the largest sum of this and its score is a draw from the scores' softmax. That needs no
 * sorting, and a rounding error changes only a draw that was close. Winners have a small `unit`, where a
 * float is fine. */
VL_INLINE float vl_gumbel_noise(uint64_t key, int32_t id)
{
    float unit = (float)(vl_random(key, (uint64_t)id) | 1) * 0x1p-64f;
    return -logf(-log1pf(-fminf(unit, 1 - 0x1p-24f)));
}

typedef struct vl_sample_kernels {
    void (*draw)(const vl_kernels *k, const vl_token_choice *choice);
} vl_sample_kernels;

static inline void vl_op_sample(const vl_kernels *k, const vl_token_choice *choice)
{
    if (!vl_begin_pass(k, "sample", choice->logits, vl_bytes_of(choice->logits)))
        return;
    k->sample->draw(k, choice);
    vl_end(k);
}
