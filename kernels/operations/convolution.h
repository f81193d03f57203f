/* Gated DeltaNet's causal depthwise convolution along the tokens, with what follows it:
 *
 *     y[t][c] = silu(sum over i of weight[c][i] * x[t - (taps - 1) + i][c])
 *     out = y, but y / sqrt(sum of y^2 + 1e-6) for each head among the first `unit_columns`
 *
 * A state is the last taps - 1 rows of x, the oldest first. */
#pragma once

#include "kernels/operations/recurrence.h"

enum { VL_MAX_TAPS = 8 };
#define VL_UNIT_EPSILON 1e-6f

typedef struct {
    vl_tensor out, x;     /* rows x channels; they do not overlap */
    vl_tensor weight;     /* channels x taps */
    int64_t unit_columns; /* the queries and the keys */
    int head_size;
    vl_recurrence recurrence;
} vl_convolution;

typedef struct {
    vl_tensor out;         /* given */
    vl_tensor x;           /* overwritten; overlaps nothing else */
    vl_accumulator weight; /* optional; float32 */
    vl_state_gradients states;
} vl_convolution_gradients;

static inline int64_t vl_convolution_state_elements(int64_t channels, int64_t taps)
{
    return (taps - 1) * channels;
}

typedef struct vl_convolution_kernels {
    void (*forward)(const vl_kernels *k, const vl_convolution *convolution);
    void (*backward)(const vl_kernels *k, const vl_convolution *convolution,
                     const vl_convolution_gradients *gradients);
} vl_convolution_kernels;

static inline void vl_op_convolution(const vl_kernels *k, const vl_convolution *convolution)
{
    if (!vl_begin_pass(k, "convolution", convolution->x, 2 * vl_bytes_of(convolution->x)))
        return;
    k->convolution->forward(k, convolution);
    vl_end(k);
}

/* It works from x, and does not read `convolution->out`. */
static inline void vl_op_convolution_backward(const vl_kernels *k, const vl_convolution *convolution,
                                              const vl_convolution_gradients *gradients)
{
    if (!vl_begin_pass(k, "convolution_backward", convolution->x, 3 * vl_bytes_of(convolution->x)))
        return;
    k->convolution->backward(k, convolution, gradients);
    vl_end(k);
}
