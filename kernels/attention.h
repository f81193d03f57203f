/* The arguments of attention over a pack: runs of queries, each with its own run of keys.
 *
 * Rows outside every span may hold anything, and are not written. A query that sees no key gets zeros. */
#pragma once

#include "kernels/tensor.h"
#include "shared/base/random.h"

/* One sample, picture or window. Spans are in order, and no two share a query or a key. */
typedef struct {
    int32_t first_query, queries, first_key, keys;
} vl_span;

typedef struct {
    vl_tensor queries, out; /* rows x (heads * head_size); any stride, as in a fused QKV product */
    vl_tensor keys, values; /* rows x (key_heads * head_size) */
    float *log_sums;        /* heads x query rows, kept for the backward pass; NULL if none follows */
    int heads, key_heads, head_size;
    float scale;
    bool causal; /* a span's last query lines up with its last key, which also serves a key-value cache */
    int span_count;
    const vl_span *spans;         /* on the device */
    const vl_span *host_spans;    /* the same, read only during the call */
    float dropout;                /* of attention probabilities */
    const uint64_t *dropout_keys; /* on the device, one for each span */
} vl_attention;

typedef struct {
    vl_tensor out;                   /* given */
    vl_tensor queries, keys, values; /* overwritten */
    void *scratch;                   /* vl_attention_scratch_bytes(), from a multiple of 16 */
    /* Optional, if spans cover every row and have their keys in their queries' rows: the gradients of both
     * are then turned back, as by rotary(). */
    vl_tensor angles;
} vl_attention_gradients;

/* Enough for any back end, so that memory can be planned without a device. */
int64_t vl_attention_scratch_bytes(int64_t query_rows, int64_t key_rows, int64_t spans, int heads,
                                   int key_heads, int head_size);

/* The size that tensor-core kernels pad a head to. */
static inline int vl_attention_width(int head_size)
{
    return head_size <= 64 ? 64 : head_size <= 80 ? 80 : 128;
}

/* Hopper's backward pass keeps float32 sums in the scratch, with each span padded to a multiple of these
 * rows. It leaves a pack of many short spans to other kernels, which bounds the padding. */
enum { VL_ATTENTION_SUM_ROWS = 64 };

static inline int64_t vl_attention_most_summed_spans(int64_t query_rows)
{
    return query_rows / 256 + 32;
}

/* What dropout multiplies a probability by. `query` and `key` count from the start of their span. */
VL_INLINE float vl_attention_dropout_factor(float dropout, uint64_t span_key, int head, int query, int key)
{
    uint64_t row_key = vl_random(vl_random(span_key, (uint64_t)head), (uint64_t)query);
    return vl_random_unit(row_key, (uint64_t)key) < dropout ? 0.0f : 1.0f / (1.0f - dropout);
}
