/* Output gates: of attention, of a shared expert, and of Gated DeltaNet with its norm. */
#pragma once

#include "kernels/profile.h"

/* out = x * sigmoid(gate). The gate has the shape of x, or one column for the whole row. `out` may be x. */
typedef struct {
    vl_tensor x, gate;
} vl_gated;

/* out = x / sqrt(mean of x^2 + epsilon) * weight * silu(gate), for each head as wide as `weight` alone. */
typedef struct {
    vl_tensor x, gate;
    vl_tensor weight; /* one row */
    float epsilon;
} vl_gated_norm;

typedef struct {
    vl_tensor out;         /* given */
    vl_tensor x;           /* overwritten; may be `out` itself */
    vl_tensor gate;        /* overwritten; may be the gate itself */
    vl_accumulator weight; /* of the norm; optional, and float32 */
} vl_gate_gradients;

typedef struct vl_gate_kernels {
    void (*forward)(const vl_kernels *k, vl_accumulator out, const vl_gated *gated);
    void (*backward)(const vl_kernels *k, const vl_gated *gated, const vl_gate_gradients *gradients);
    void (*norm)(const vl_kernels *k, vl_tensor out, const vl_gated_norm *norm);
    void (*norm_backward)(const vl_kernels *k, const vl_gated_norm *norm, const vl_gate_gradients *gradients);
    void (*part)(const vl_kernels *k, vl_tensor x, int head_size, bool inverse);
} vl_gate_kernels;

static inline void vl_op_gate(const vl_kernels *k, vl_accumulator out, const vl_gated *gated)
{
    if (!vl_begin_pass(k, "gate", gated->x,
                       vl_traffic_of(out) + vl_bytes_of(gated->x) + vl_bytes_of(gated->gate)))
        return;
    k->gate->forward(k, out, gated);
    vl_end(k);
}

static inline void vl_op_gate_backward(const vl_kernels *k, const vl_gated *gated,
                                       const vl_gate_gradients *gradients)
{
    if (!vl_begin_pass(k, "gate_backward", gated->x,
                       3 * vl_bytes_of(gated->x) + 2 * vl_bytes_of(gated->gate)))
        return;
    k->gate->backward(k, gated, gradients);
    vl_end(k);
}

static inline void vl_op_gated_norm(const vl_kernels *k, vl_tensor out, const vl_gated_norm *norm)
{
    if (!vl_begin_pass(k, "gated_norm", norm->x, 3 * vl_bytes_of(norm->x)))
        return;
    k->gate->norm(k, out, norm);
    vl_end(k);
}

static inline void vl_op_gated_norm_backward(const vl_kernels *k, const vl_gated_norm *norm,
                                             const vl_gate_gradients *gradients)
{
    if (!vl_begin_pass(k, "gated_norm_backward", norm->x, 5 * vl_bytes_of(norm->x)))
        return;
    k->gate->norm_backward(k, norm, gradients);
    vl_end(k);
}

/* A gated attention projects each head's query and then its gate. This reorders every row in place, to all
 * the gates and then all the queries, which so lie beside the keys. The inverse is the backward pass. */
static inline void vl_op_part_gates(const vl_kernels *k, vl_tensor x, int head_size, bool inverse)
{
    if (!vl_begin_pass(k, "part_gates", x, 2 * vl_bytes_of(x)))
        return;
    k->gate->part(k, x, head_size, inverse);
    vl_end(k);
}
