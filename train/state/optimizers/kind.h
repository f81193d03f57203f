/* The kinds of optimizer. Each updates a range of elements; sharding, offload and checkpoints are the store's
 * work. To add one, write its file here, and list it in kinds.c and among the choices of --optim. */
#pragma once

#include "kernels/kernels.h"
#include "shared/options/groups/training.h"

enum { VL_MAX_STATE_ARRAYS = 2 };

/* All tensors are one row of the same length, on the device. */
typedef struct {
    vl_tensor master, gradient, state[VL_MAX_STATE_ARRAYS];
    vl_tensor weights; /* without data where the master is the weights */
    double learning_rate, weight_decay;
    int64_t number; /* of this update, from 1 */
    float gradient_scale;
    uint64_t rounding_key;
    int64_t first_element; /* the range's place in its unsharded flat, for the rounding */
} vl_range_update;

typedef struct {
    /* What it keeps for each trained element, from zero, by their names in checkpoints. */
    const char *arrays[VL_MAX_STATE_ARRAYS];
    void (*update)(const vl_kernels *k, const vl_training_options *options, const vl_range_update *range);
} vl_optimizer_kind;

extern const vl_optimizer_kind vl_adamw_optimizer;
extern const vl_optimizer_kind *const vl_optimizer_kinds[]; /* in the order of --optim's choices */
