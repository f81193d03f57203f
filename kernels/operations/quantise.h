/* A frozen matrix in 4 or 8 bits, with the values that bitsandbytes gives it. Blocks and the mean of the
 * scales run over the whole matrix, so quantise each tensor of a model file alone, without padding. */
#pragma once

#include "kernels/profile.h"

typedef enum { VL_NF4, VL_FP4, VL_INT8 } vl_quantisation;

typedef struct {
    vl_quantisation kind;
    bool nested; /* double quantisation: a 4-bit matrix's scales take 8 bits each */
    int64_t rows, columns;
    void *data; /* vl_quantised_bytes() on the device, from a multiple of 16 */
} vl_quantised;

int64_t vl_quantised_bytes(const vl_quantised *matrix); /* a multiple of 256; `data` is not looked at */

/* A part of a matrix, by the element at which its first row starts and the elements from one to the next. */
typedef struct {
    int64_t first, stride;
} vl_submatrix;

typedef struct vl_quantise_kernels {
    void (*quantise)(const vl_kernels *k, const vl_quantised *out, vl_tensor weights);
    void (*dequantise)(const vl_kernels *k, vl_tensor out, const vl_quantised *weights, vl_submatrix part);
} vl_quantise_kernels;

/* `weights` has the rows and columns of `out`, and is float32 or bf16. */
static inline void vl_op_quantise(const vl_kernels *k, const vl_quantised *out, vl_tensor weights)
{
    if (!vl_begin(k, 0, vl_bytes_of(weights) + (double)vl_quantised_bytes(out), "quantise"))
        return;
    k->quantise->quantise(k, out, weights);
    vl_end(k);
}

/* Writes as many rows and columns of the part as `out` has, which is float32 or bf16. */
static inline void vl_op_dequantise(const vl_kernels *k, vl_tensor out, const vl_quantised *weights,
                                    vl_submatrix part)
{
    double codes = (double)(out.rows * out.columns) * (weights->kind == VL_INT8 ? 1 : 0.5);
    if (!vl_begin(k, 0, vl_bytes_of(out) + codes, "dequantise"))
        return;
    k->quantise->dequantise(k, out, weights, part);
    vl_end(k);
}
