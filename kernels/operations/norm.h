/* RMS norm and layer norm. */
#pragma once

#include "kernels/profile.h"

typedef enum { VL_RMS_NORM, VL_LAYER_NORM } vl_norm_kind;

/* A row that is n times as wide as `weight` is n groups, each normalised alone: a norm for each head. */
typedef struct {
    vl_norm_kind kind;
    float epsilon;
    vl_tensor weight, bias; /* one row each; `bias` is optional */
    float *statistics;      /* 2 for each group of each row, kept for the backward pass; or NULL */
    float weight_offset;    /* added to the weight in float32: 1 for a zero-centred norm */
} vl_norm;

typedef struct {
    vl_tensor out;               /* given */
    vl_tensor skip;              /* optional: the gradient that went round the branch; may be `x` itself */
    vl_tensor x;                 /* becomes the norm's gradient plus `skip`; may be `out` itself */
    vl_accumulator weight, bias; /* optional; float32 */
} vl_norm_gradients;

typedef struct vl_norm_kernels {
    void (*forward)(const vl_kernels *k, const vl_norm *norm, vl_tensor out, vl_tensor x);
    void (*backward)(const vl_kernels *k, const vl_norm *norm, vl_tensor x,
                     const vl_norm_gradients *gradients);
} vl_norm_kernels;

static inline void vl_op_norm(const vl_kernels *k, const vl_norm *norm, vl_tensor out, vl_tensor x)
{
    if (!vl_begin_pass(k, "norm", x, vl_bytes_of(out) + vl_bytes_of(x)))
        return;
    k->norm->forward(k, norm, out, x);
    vl_end(k);
}

static inline void vl_op_norm_backward(const vl_kernels *k, const vl_norm *norm, vl_tensor x,
                                       const vl_norm_gradients *gradients)
{
    double bytes = 2 * vl_bytes_of(x) + vl_bytes_of(gradients->skip) + vl_bytes_of(gradients->x);
    if (!vl_begin_pass(k, "norm_backward", x, bytes))
        return;
    k->norm->backward(k, norm, x, gradients);
    vl_end(k);
}
