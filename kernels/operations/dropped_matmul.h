/* Thin layers that each see the same x through a dropout of their own, as an adapter's pieces do. Piece p
 * makes scale * dropout_p(x) * A_p^T. The pieces' results lie side by side in `low`. */
#pragma once

#include "kernels/operations/dropout.h"

enum { VL_MOST_DROPPED_PIECES = 4 };

typedef struct {
    vl_tensor a; /* the pieces' matrices, one under another */
    int pieces;
    vl_dropout dropouts[VL_MOST_DROPPED_PIECES]; /* which differ only in their keys */
    vl_tensor scratch;                           /* like x */
    /* Optional: vl_dropped_mask_bytes(), in which the forward pass may spare the backward pass its draws. */
    void *masks;
} vl_dropped_layers;

/* A bit for each element of each piece, in words of 4 rows by 8 columns. */
static inline int64_t vl_dropped_mask_bytes(int pieces, int64_t rows, int64_t columns)
{
    return pieces * vl_divide_up(rows, 4) * vl_divide_up(columns, 8) * (int64_t)sizeof(uint32_t);
}

/* Both gradients are of the unscaled results. */
typedef struct vl_dropped_matmul_kernels {
    void (*forward)(const vl_kernels *k, const vl_dropped_layers *layers, vl_tensor low, vl_tensor x,
                    float scale);
    void (*backward)(const vl_kernels *k, const vl_dropped_layers *layers, vl_tensor dx, vl_tensor d_low);
    void (*accumulate)(const vl_kernels *k, const vl_dropped_layers *layers, vl_accumulator da,
                       vl_tensor d_low, vl_tensor x);
} vl_dropped_matmul_kernels;

static inline bool vl_begin_dropped(const vl_kernels *k, const char *name, vl_tensor low, vl_tensor x)
{
    return vl_begin(k, 2 * (double)(x.rows * x.columns) * (double)low.columns,
                    vl_bytes_of(x) + vl_bytes_of(low), "%s %d -> %d", name, (int)x.columns, (int)low.columns);
}

static inline void vl_op_dropped_matmul(const vl_kernels *k, const vl_dropped_layers *layers, vl_tensor low,
                                        vl_tensor x, float scale)
{
    if (!vl_begin_dropped(k, "dropped_matmul", low, x))
        return;
    k->dropped_matmul->forward(k, layers, low, x, scale);
    vl_end(k);
}

static inline void vl_op_dropped_matmul_backward(const vl_kernels *k, const vl_dropped_layers *layers,
                                                 vl_tensor dx, vl_tensor d_low)
{
    if (!vl_begin_dropped(k, "dropped_matmul_backward", d_low, dx))
        return;
    k->dropped_matmul->backward(k, layers, dx, d_low);
    vl_end(k);
}

/* The sum is never rounded stochastically. */
static inline void vl_op_accumulate_dropped_matmul(const vl_kernels *k, const vl_dropped_layers *layers,
                                                   vl_accumulator da, vl_tensor d_low, vl_tensor x)
{
    if (!vl_begin_dropped(k, "accumulate_dropped_matmul", d_low, x))
        return;
    k->dropped_matmul->accumulate(k, layers, da, d_low, x);
    vl_end(k);
}
