/* The operations of dropped_matmul.h as dropouts and matmuls. Private to the back ends. */
#pragma once

#include "kernels/common/shapes.h"
#include "kernels/operations/dropped_matmul.h"

/* Of one piece. x may be its gradient. */
static inline int64_t vl_dropped_rank(const vl_dropped_layers *layers, vl_tensor low, vl_tensor x)
{
    VL_ASSERT(low.rows == x.rows && low.columns == layers->a.rows && x.columns == layers->a.columns);
    VL_ASSERT(vl_same_shape(layers->scratch, x) && low.columns % layers->pieces == 0);
    return low.columns / layers->pieces;
}

static inline void vl_drop_then_matmul(const vl_kernels *k, const vl_dropped_layers *layers, vl_tensor low,
                                       vl_tensor x, float scale)
{
    int64_t rank = vl_dropped_rank(layers, low, x);
    vl_accumulator dropped = {layers->scratch, true};
    for (int i = 0; i < layers->pieces; i++) {
        vl_matmul matmul = {vl_columns(low, i * rank, rank),
                            dropped.tensor,
                            vl_rows(layers->a, i * rank, rank),
                            false,
                            true,
                            scale};
        k->dropout->run(k, &layers->dropouts[i], dropped, x);
        k->matmul->plain(k, &matmul);
    }
}

static inline void vl_matmul_then_drop(const vl_kernels *k, const vl_dropped_layers *layers, vl_tensor dx,
                                       vl_tensor d_low)
{
    int64_t rank = vl_dropped_rank(layers, d_low, dx);
    for (int i = 0; i < layers->pieces; i++) {
        vl_matmul matmul = {layers->scratch, vl_columns(d_low, i * rank, rank),
                            vl_rows(layers->a, i * rank, rank)};
        vl_accumulator sum = {dx, i == 0};
        k->matmul->plain(k, &matmul);
        k->dropout->run(k, &layers->dropouts[i], sum, matmul.out);
    }
}

static inline void vl_drop_then_accumulate(const vl_kernels *k, const vl_dropped_layers *layers,
                                           vl_accumulator da, vl_tensor d_low, vl_tensor x)
{
    int64_t rank = vl_dropped_rank(layers, d_low, x);
    vl_accumulator dropped = {layers->scratch, true};
    for (int i = 0; i < layers->pieces; i++) {
        vl_accumulator sum = {vl_rows(da.tensor, i * rank, rank), da.empty};
        k->dropout->run(k, &layers->dropouts[i], dropped, x);
        k->matmul->accumulate(k, sum, vl_columns(d_low, i * rank, rank), dropped.tensor, 1);
    }
}
