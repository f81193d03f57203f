/* attended = attention(rotary(qkv(norm(x)))): the first half of a block, up to its output projection. */
#pragma once

#include "train/model/layers/norm.h"
#include "train/model/matrices/linear.h"
#include "train/model/run/stage.h"

typedef struct {
    const char *norm_name, *out_name;
    const char *qkv_names[3];       /* or one, if the file has them fused */
    const char *head_norm_names[2]; /* of the queries and the keys, if each head is normalised */
    int64_t width;
    int heads, key_heads, head_size;
    vl_norm_design norm;
    bool bias, out_bias;
    bool interleaved; /* the fused outputs go head by head: its query, its key, its value */
} vl_attention_design;

/* How the rows of one pass see each other. */
typedef struct {
    vl_spans spans;
    bool causal;
    vl_tensor angles;          /* for the rotary: none with interleaved heads, needed with head norms */
    vl_tensor cache;           /* optional: keys beside values, zero where there are none yet */
    const int32_t *cache_rows; /* where the rows' own go */
} vl_attention_context;

typedef struct {
    vl_tensor queries, keys, values;
} vl_heads;

typedef struct {
    vl_attention_design design;
    vl_norm_layer norm, query_norm, key_norm;
    vl_linear qkv, out; /* the block applies `out`, to the rows that it wants */
    struct {
        vl_tensor normed, attended; /* each is none unless it was kept */
        vl_heads heads;
        float *log_sums;
    } saved;
} vl_self_attention;

void vl_self_attention_declare(vl_self_attention *self, vl_inventory *inventory,
                               const vl_attention_design *design);

/* The result lasts until the caller drops its scratch. */
vl_tensor vl_self_attention_forward(vl_runner *run, vl_self_attention *self,
                                    const vl_attention_context *context, vl_tensor x);

/* Starts the backward pass: makes again what was not kept, and returns the forward pass's result. */
vl_tensor vl_self_attention_restore(vl_runner *run, vl_self_attention *self,
                                    const vl_attention_context *context, vl_tensor x);

/* Adds the gradient to dx, which is optional. */
void vl_self_attention_backward(vl_runner *run, vl_self_attention *self, const vl_attention_context *context,
                                vl_tensor dx, vl_tensor d_attended);

/* What cross-attention shares with it. The first leaves `log_sums` and dropout to the caller. With `angles`,
 * the second turns the gradients back. */
vl_attention vl_describe_attention(vl_heads heads, vl_tensor out, int head_size, vl_spans spans);
void vl_attention_backward(vl_runner *run, const vl_attention *attention, vl_heads gradients, vl_tensor d_out,
                           vl_tensor angles);
