/* The transformer block of every decoder and tower:
 *
 *     middle = x + out(mixer(x))
 *     y = middle + feed_forward(middle)
 *
 * The block keeps the residual stream, selects rows and starts recomputation. Each half has its own norm, and
 * is a struct that begins with one of the two below; see mixers/ and feed_forward/. */
#pragma once

#include "train/model/matrices/linear.h"
#include "train/model/run/kv_cache.h"

/* The rows whose results are wanted. All arrays are on the device. */
typedef struct {
    int64_t count;
    const int32_t *rows;   /* for each of them */
    const int32_t *places; /* for each of all rows: which of them it is, or -1 */
    const uint64_t *row_keys;
    bool repeats; /* a row may be wanted several times, so `places` is of no use */
} vl_row_selection;

/* How the rows of one pass see each other. */
typedef struct {
    vl_spans spans;
    vl_spans
        prefixes; /* the spans in a prefix's queries each go on from its keys, as answers from a prompt */
    vl_sequences sequences; /* only in the decoder */
    bool causal;
    vl_tensor angles;                  /* optional: for rotary positions */
    const vl_cache_access *cache;      /* only in generation */
    const vl_row_selection *selection; /* NULL for all rows */
} vl_block_context;

/* The half in which rows see each other. */
typedef struct vl_mixer vl_mixer;
struct vl_mixer {
    vl_linear out; /* the block applies it, to the rows that it wants */
    /* The elements that generation keeps for each token, and in float32 for each sequence; and where. */
    int64_t token_state, sequence_state;
    vl_tensor pages, states;
    /* The result lasts until the caller drops its scratch. */
    vl_tensor (*forward)(vl_runner *run, vl_mixer *mixer, const vl_block_context *context, vl_tensor x);
    /* Starts the backward pass: makes again what was not kept, and returns the forward pass's result. */
    vl_tensor (*restore)(vl_runner *run, vl_mixer *mixer, const vl_block_context *context, vl_tensor x);
    /* Adds x's gradient to dx, which is optional. A norm must be the last to write it. */
    void (*backward)(vl_runner *run, vl_mixer *mixer, const vl_block_context *context, vl_tensor dx,
                     vl_tensor d_mixed);
};

/* The half that takes each row alone. */
typedef struct vl_feed_forward vl_feed_forward;
struct vl_feed_forward {
    const vl_linear *last; /* optional: the layer that reads y's gradient */
    /* y = x + feed_forward(x). y may be x. */
    void (*forward)(vl_runner *run, vl_feed_forward *half, vl_tensor y, vl_tensor x);
    /* Changes `gradient` from y's into x's. A norm must be the last to write it. */
    void (*backward)(vl_runner *run, vl_feed_forward *half, vl_tensor gradient, vl_tensor x);
};

typedef struct {
    vl_layer *layer;
    vl_mixer *mixer;
    vl_feed_forward *feed_forward;
    struct {
        vl_block_context context;
        vl_tensor x, middle;
    } saved;
} vl_block;

/* Starts block `index` of `count`, as the layer PREFIX.INDEX. The caller then declares its two halves. */
void vl_block_declare(vl_block *block, vl_inventory *inventory, vl_model_part part, const char *prefix,
                      int index, int count, const vl_staged *row_keys);

/* x must be kept, and so is the result. A block without a backward pass works in place. */
vl_tensor vl_block_forward(vl_runner *run, vl_block *block, const vl_block_context *context, vl_tensor x);

/* As vl_linear_take_gradient(), for the gradient that passes down a stack whose top is `block`. */
vl_tensor vl_block_take_gradient(vl_runner *run, const vl_block *block, int64_t rows);

/* Overwrites dy. Without a selection, dx is dy. Does nothing if the block has no backward pass. */
void vl_block_backward(vl_runner *run, vl_block *block, vl_tensor dx, vl_tensor dy);
