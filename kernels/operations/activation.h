/* Activation functions. */
#pragma once

#include "kernels/profile.h"

/* SwiGLU is silu(left half) * right half, and so halves the width. The others go element by element. */
typedef enum { VL_GELU, VL_GELU_TANH, VL_QUICK_GELU, VL_SILU, VL_SWIGLU } vl_activation;

typedef struct vl_activation_kernels {
    /* Any but SwiGLU, and `out` may be x. Layers reach it through the matmuls that have an activation. */
    void (*forward)(const vl_kernels *k, vl_activation kind, vl_tensor out, vl_tensor x);
    void (*backward)(const vl_kernels *k, vl_activation kind, vl_tensor gradient, vl_tensor x);
    void (*swiglu)(const vl_kernels *k, vl_tensor out, vl_tensor gate_up);
    void (*swiglu_backward)(const vl_kernels *k, vl_tensor gate_up, vl_tensor out_gradient, vl_tensor out);
} vl_activation_kernels;

/* For any but SwiGLU: turns `gradient` from the output's into x's. */
static inline void vl_op_activate_backward(const vl_kernels *k, vl_activation kind, vl_tensor gradient,
                                           vl_tensor x)
{
    if (!vl_begin_pass(k, "activate_backward", x, 2 * vl_bytes_of(gradient) + vl_bytes_of(x)))
        return;
    k->activation->backward(k, kind, gradient, x);
    vl_end(k);
}

static inline void vl_op_swiglu(const vl_kernels *k, vl_tensor out, vl_tensor gate_up)
{
    if (!vl_begin_pass(k, "swiglu", out, vl_bytes_of(out) + vl_bytes_of(gate_up)))
        return;
    k->activation->swiglu(k, out, gate_up);
    vl_end(k);
}

/* Overwrites `gate_up` with its gradient. It can also write the output again, to `out`, which may be
 * `out_gradient`, so that the forward pass need not keep it. */
static inline void vl_op_swiglu_backward(const vl_kernels *k, vl_tensor gate_up, vl_tensor out_gradient,
                                         vl_tensor out)
{
    double bytes = 2 * vl_bytes_of(gate_up) + vl_bytes_of(out_gradient) + vl_bytes_of(out);
    if (!vl_begin_pass(k, "swiglu_backward", out_gradient, bytes))
        return;
    k->activation->swiglu_backward(k, gate_up, out_gradient, out);
    vl_end(k);
}
