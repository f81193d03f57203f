/* The kinds of optimizer. Each updates a range of elements; sharding, offload and checkpoints are the store's
 * work. To add one, write its file here, and list it in kinds.c and among the choices of --optim. */
#pragma once

#include "kernels/operations/optimizer.h"
#include "shared/options/groups/training.h"

enum { VL_MAX_STATE_ARRAYS = 4 };

/* All tensors are one row on the device, and cover the same elements. */
typedef struct {
    vl_tensor master, gradient, state[VL_MAX_STATE_ARRAYS];
    vl_tensor weights; /* without data where the master is the weights */
    double learning_rate, weight_decay;
    int64_t number; /* of this update, from 1 */
    float gradient_scale;
    uint64_t rounding_key;
    int64_t first_element; /* the range's place in its unsharded flat, for the rounding */
} vl_range_update;

/* An array of coded state has a byte for each element, or a float32 for each block of VL_MOMENT_BLOCK. */
typedef struct {
    const char *name;
    bool by_block;
} vl_coded_array;

typedef struct {
    const char *name; /* kinds of different names cannot go on from each other's state */
    /* What it keeps for each trained element, from zero, by their names in checkpoints. */
    const char *arrays[VL_MAX_STATE_ARRAYS];
    vl_coded_array coded[VL_MAX_STATE_ARRAYS]; /* optional: what takes their place for matrices */
    void (*update)(const vl_kernels *k, const vl_training_options *options, const vl_range_update *range);
} vl_optimizer_kind;

vl_adamw vl_adamw_of(const vl_training_options *options, const vl_range_update *range);

extern const vl_optimizer_kind vl_adamw_optimizer, vl_adamw_8bit_optimizer;
extern const vl_optimizer_kind *const vl_optimizer_kinds[]; /* in the order of --optim's choices */
