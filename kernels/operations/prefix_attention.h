/* Self-attention in which several spans share a prefix, as a prompt's answers do: each of their queries sees
 * its own span, and all of the prefix.
 *
 * It is attention twice, over the spans and then without a mask over the prefixes, merged by the two log
 * sums. Given the merged result, each backward pass yields its share of the gradients, and those add up. So
 * it runs on attention's kernels, and repeats bit for bit where they do. */
#pragma once

#include "kernels/operations/attention.h"

#include <math.h>

/* Each prefix is a span whose keys are the shared rows, and whose queries are all the rows that share them.
 */
typedef struct {
    int count;
    const vl_attention_span *spans;      /* on the device */
    const vl_attention_span *host_spans; /* the same, read only during the call */
    void *scratch;                       /* vl_prefix_attention_scratch_bytes(), from a multiple of 16 */
} vl_prefixes;

int64_t vl_prefix_attention_scratch_bytes(const vl_attention *attention, bool backward);

/* The attention's spans must cover every row, and have their keys in their queries' rows. It takes no
 * dropout, and no tensor may have a `largest`. */
void vl_op_prefix_attention(const vl_kernels *k, const vl_attention *attention, const vl_prefixes *prefixes);
void vl_op_prefix_attention_backward(const vl_kernels *k, const vl_attention *attention,
                                     const vl_prefixes *prefixes, const vl_attention_gradients *gradients);

/* In both, `shared` is the attention over the prefixes, whose results exist only in its spans' rows. */
typedef struct vl_prefix_attention_kernels {
    /* Merges shared's output into own's, and writes the log sums of both together, if they are wanted. */
    void (*merge)(const vl_kernels *k, const vl_attention *own, const vl_attention *shared, float *log_sums);
    /* Adds shared's three gradients to `sums`. */
    void (*add)(const vl_kernels *k, const vl_attention *shared, const vl_attention_gradients *sums,
                const vl_attention_gradients *shares);
} vl_prefix_attention_kernels;

/* The log sum of two sets of keys together. A set is empty if its own is minus infinity; `own` is not. */
VL_INLINE float vl_merged_log_sum(float own, float shared)
{
    return fmaxf(own, shared) + log1pf(expf(-fabsf(own - shared)));
}
