/* Attention over a pack: runs of queries, each with its own run of keys.
 *
 * Rows outside every span may hold anything, and are not written. A query that sees no key gets zeros. */
#pragma once

#include "kernels/profile.h"
#include "shared/base/random.h"

/* One sample, picture or window. Spans are in order, and no two share a query or a key. */
typedef struct {
    int32_t first_query, queries, first_key, keys;
} vl_attention_span;

typedef struct {
    vl_tensor queries, out; /* rows x (heads * head_size); any stride, as in a fused QKV matmul */
    vl_tensor keys, values; /* rows x (key_heads * head_size) */
    float *log_sums;        /* heads x query rows, kept for the backward pass; NULL if none follows */
    int heads, key_heads, head_size;
    float scale;
    bool causal; /* a span's last query lines up with its last key */
    int span_count;
    const vl_attention_span *spans;      /* on the device */
    const vl_attention_span *host_spans; /* the same, read only during the call */
    float dropout;                       /* of attention probabilities */
    const uint64_t *dropout_keys;        /* on the device, one for each span */
} vl_attention;

typedef struct {
    vl_tensor out;                   /* given */
    vl_tensor queries, keys, values; /* overwritten */
    void *scratch;                   /* vl_attention_scratch_bytes(), from a multiple of 16 */
    /* Optional, if spans cover every row and have their keys in their queries' rows: the gradients of both
     * are then rotated back, as by rotary(). */
    vl_tensor angles;
    bool partial; /* the output and the log sums also cover keys that the spans do not have */
} vl_attention_gradients;

/* The size that tensor-core kernels pad a head to. */
static inline int vl_attention_width(int head_size)
{
    return head_size <= 64 ? 64 : head_size <= 80 ? 80 : head_size <= 128 ? 128 : 256;
}

/* Hopper's backward pass keeps float32 sums in the scratch, with each span padded to a multiple of these
 * rows. It leaves a pack of many short spans to other kernels, which bounds the padding. */
enum { VL_ATTENTION_SUM_ROWS = 64 };

static inline int64_t vl_attention_most_summed_spans(int64_t query_rows)
{
    return query_rows / 256 + 32;
}

/* Enough for any back end, so that memory can be planned without a device. Each query of each head has two
 * statistics and a sum. Keys and values have sums if heads share them. A count of additions goes with each.
 */
static inline int64_t vl_attention_scratch_bytes(const vl_attention *a)
{
    int64_t padding =
        VL_ATTENTION_SUM_ROWS * VL_MIN(a->span_count, vl_attention_most_summed_spans(a->queries.rows));
    int64_t width = vl_attention_width(a->head_size);
    int64_t floats = a->heads * (a->queries.rows + padding) * (3 + width);
    if (a->heads > a->key_heads)
        floats += a->key_heads * (a->keys.rows + padding) * (1 + 2 * width);
    return vl_round_up(floats * (int64_t)sizeof(float), 256);
}

/* What dropout multiplies a probability by. `query` and `key` count from the start of their span. */
VL_INLINE float vl_attention_dropout_factor(float dropout, uint64_t span_key, int head, int query, int key)
{
    uint64_t row_key = vl_random(vl_random(span_key, (uint64_t)head), (uint64_t)query);
    return vl_random_unit(row_key, (uint64_t)key) < dropout ? 0.0f : 1.0f / (1.0f - dropout);
}

/* A causal mask halves the square on the diagonal, and the backward pass counts as two forward ones: the
 * scores that it makes again are not the model's FLOPs. Only a rehearsal that counts has real spans. */
static inline bool vl_begin_attention(const vl_kernels *k, const vl_attention *a, bool backward)
{
    double pairs = 0, longest = 0;
    for (int i = 0; (k->flops || k->profile) && i < a->span_count; i++) {
        double queries = a->host_spans[i].queries, keys = a->host_spans[i].keys;
        pairs += queries * (a->causal ? keys - queries / 2 : keys);
        longest = VL_MAX(longest, keys);
    }
    return vl_begin(k, (backward ? 8 : 4) * pairs * a->heads * a->head_size, 0, "attention%s %d x %d%s%s",
                    backward ? "_backward" : "", a->heads, a->head_size, a->causal ? " causal" : "",
                    longest <= 64 ? " short" : "");
}

typedef struct vl_attention_kernels {
    void (*forward)(const vl_kernels *k, const vl_attention *attention);
    void (*backward)(const vl_kernels *k, const vl_attention *attention,
                     const vl_attention_gradients *gradients);
} vl_attention_kernels;

static inline void vl_op_attention(const vl_kernels *k, const vl_attention *attention)
{
    if (!vl_begin_attention(k, attention, false))
        return;
    k->attention->forward(k, attention);
    vl_end(k);
}

static inline void vl_op_attention_backward(const vl_kernels *k, const vl_attention *attention,
                                            const vl_attention_gradients *gradients)
{
    if (!vl_begin_attention(k, attention, true))
        return;
    k->attention->backward(k, attention, gradients);
    vl_end(k);
}
