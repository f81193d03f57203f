/* Self-attention: mixed = attention(rotary(qkv(norm(x)))). */
#pragma once

#include "train/model/layers/block.h"
#include "train/model/layers/norm.h"

typedef struct {
    const char *norm_name, *out_name;
    const char *qkv_names[3];       /* or one, if the file has them fused */
    const char *head_norm_names[2]; /* of the queries and the keys, if each head is normalised */
    int64_t width;
    int heads, key_heads, head_size;
    vl_norm_design norm;
    bool bias, out_bias;
    bool interleaved; /* the fused outputs go head by head: its query, its key, its value */
    bool gated;       /* each head's query is followed by a gate, whose sigmoid multiplies its result */
} vl_attention_design;

/* The inventory owns the result. Head norms need rotary positions, and interleaved heads take none. A gate
 * needs head norms, and so do angles that are narrower than a head, which rotate only its start. */
vl_mixer *vl_attention_declare(vl_inventory *inventory, const vl_attention_design *design);

/* What cross-attention shares with it. */
typedef struct {
    vl_tensor queries, keys, values;
} vl_heads;

/* Leaves `log_sums` and dropout to the caller. */
vl_attention vl_describe_attention(vl_heads heads, vl_tensor out, int head_size, vl_spans spans);
/* Heeds the context's prefixes, and rotates the gradients back by its angles. */
void vl_attention_backward(vl_runner *run, const vl_attention *attention, const vl_block_context *context,
                           vl_heads gradients, vl_tensor d_out);
