/* The model's passes for generation, over a KV cache that borrows the activations' memory. Which slots and
 * pages a sequence gets is the caller's business. */
#pragma once

#include "kernels/operations/sample.h"
#include "train/model/model.h"

typedef struct vl_decoding vl_decoding;

/* No other pass may run until it ends. */
vl_decoding *vl_decoding_start(vl_model *model, const vl_sampling *sampling);
void vl_decoding_end(vl_decoding *self);

/* Queues a pass that puts each entry's tokens into the first pages of its place, and is done with the pack.
 */
vl_status vl_decoding_prefill(vl_decoding *self, const vl_pack *pack, const vl_cache_place *places,
                              vl_error *err);

/* Readies a place to go on from the prompt that was put into slot `source`, which may be its own. `ids` are
 * the prompt's, for the repetition penalty. The place's pages must stay until the next step has returned. */
void vl_decoding_seat(vl_decoding *self, vl_cache_place place, int32_t source, const int32_t *ids,
                      int32_t count);

/* A sequence's newest token, which is not in the cache yet. */
typedef struct {
    vl_cache_place place;
    int32_t prompt, answer; /* its tokens in the cache so far */
    int32_t id;
    float position;
    uint64_t key;  /* decides the draw */
    float *logits; /* optional: gets those that the draw was from */
} vl_decoding_row;

/* Adds the rows' tokens to the cache, and waits for the next token of each. These last until the next call.
 */
vl_status vl_decoding_step(vl_decoding *self, const vl_decoding_row *rows, int32_t count,
                           const vl_drawn_token **next, vl_error *err);
