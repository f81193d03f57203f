/* Moving rows by their indices. Tensors may differ in dtype, and `scales` may be NULL. */
#pragma once

#include "kernels/profile.h"

typedef struct vl_gather_kernels {
    void (*gather)(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                   const float *scales);
    void (*scatter)(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                    const float *scales);
} vl_gather_kernels;

/* Row i gets scales[i] * from[indices[i]], or nothing (zeros if `to` is empty) where the index is negative.
 */
static inline void vl_op_gather_rows(const vl_kernels *k, vl_accumulator to, vl_tensor from,
                                     const int32_t *indices, const float *scales)
{
    if (!vl_begin_pass(k, "gather_rows", from,
                       vl_traffic_of(to) + vl_bytes_of(vl_rows(from, 0, to.tensor.rows))))
        return;
    k->gather->gather(k, to, from, indices, scales);
    vl_end(k);
}

/* Its backward pass: to[indices[i]] += scales[i] * from[i]. Indices may repeat; the sum's order is fixed. */
static inline void vl_op_scatter_rows(const vl_kernels *k, vl_accumulator to, vl_tensor from,
                                      const int32_t *indices, const float *scales)
{
    double written = to.empty ? vl_bytes_of(to.tensor) : 2 * vl_bytes_of(vl_rows(to.tensor, 0, from.rows));
    if (!vl_begin_pass(k, "scatter_rows", from, written + vl_bytes_of(from)))
        return;
    k->gather->scatter(k, to, from, indices, scales);
    vl_end(k);
}
