/* The optimizer's step: the gradient's norm, and the update. */
#pragma once

#include "kernels/profile.h"

/* One update of a flat range, as torch.optim.AdamW makes it. All tensors are one row of the same length. */
typedef struct {
    vl_tensor master;  /* float32, or bf16 rounded stochastically, as are the moments */
    vl_tensor weights; /* optional: gets the master, rounded to nearest */
    vl_tensor gradient, first_moment, second_moment;
    double learning_rate, beta1, beta2, epsilon, weight_decay;
    int64_t update; /* counted from 1 */
    float gradient_scale;
    uint64_t rounding_key;
    int64_t first_element; /* the range's place in its unsharded tensor, for the rounding */
} vl_adamw;

/* The same with a byte for each moment, as in bitsandbytes: a level, times the largest magnitude in its
 * block. The range starts with a block, and may end inside one. Bytes of zero stand for zero. */
enum { VL_MOMENT_BLOCK = 256 };
typedef struct {
    vl_adamw adamw;
    float *first_scales, *second_scales; /* one for each block */
} vl_adamw_8bit;

typedef struct vl_optimizer_kernels {
    void (*sum_squares)(const vl_kernels *k, double *sum, vl_tensor x);
    void (*adamw)(const vl_kernels *k, const vl_adamw *update);
    void (*adamw_8bit)(const vl_kernels *k, const vl_adamw_8bit *update);
} vl_optimizer_kernels;

/* Adds to *sum, in a fixed order. */
static inline void vl_op_sum_squares(const vl_kernels *k, double *sum, vl_tensor x)
{
    if (!vl_begin(k, 0, vl_bytes_of(x), "sum_squares"))
        return;
    k->optimizer->sum_squares(k, sum, x);
    vl_end(k);
}

static inline double vl_adamw_traffic(const vl_adamw *update)
{
    double state =
        vl_bytes_of(update->master) + vl_bytes_of(update->first_moment) + vl_bytes_of(update->second_moment);
    return 2 * state + vl_bytes_of(update->gradient) + vl_bytes_of(update->weights);
}

static inline void vl_op_adamw(const vl_kernels *k, const vl_adamw *update)
{
    if (!vl_begin(k, 0, vl_adamw_traffic(update), "adamw"))
        return;
    k->optimizer->adamw(k, update);
    vl_end(k);
}

static inline void vl_op_adamw_8bit(const vl_kernels *k, const vl_adamw_8bit *update)
{
    if (!vl_begin(k, 0, vl_adamw_traffic(&update->adamw), "adamw_8bit"))
        return;
    k->optimizer->adamw_8bit(k, update);
    vl_end(k);
}
