/* Dropout. The same call on the gradient is its backward pass. */
#pragma once

#include "kernels/profile.h"

/* Element (row, column) is dropped by vl_random(row_keys[row] + key, column), so not by its place in a pack.
 */
typedef struct {
    float probability;
    uint64_t key;
    const uint64_t *row_keys;
} vl_dropout;

typedef struct vl_dropout_kernels {
    void (*run)(const vl_kernels *k, const vl_dropout *dropout, vl_accumulator out, vl_tensor x);
} vl_dropout_kernels;

static inline void vl_op_dropout(const vl_kernels *k, const vl_dropout *dropout, vl_accumulator out,
                                 vl_tensor x)
{
    if (!vl_begin_pass(k, "dropout", x, vl_traffic_of(out) + vl_bytes_of(x)))
        return;
    k->dropout->run(k, dropout, out, x);
    vl_end(k);
}
