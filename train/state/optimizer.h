/* The gradient's norm, and the update of the elements that this rank owns. */
#pragma once

#include "train/state/store.h"

typedef struct vl_optimizer vl_optimizer;

vl_status vl_optimizer_create(vl_store *store, vl_optimizer **out, vl_error *err);
void vl_optimizer_destroy(vl_optimizer *optimizer); /* NULL is fine */

/* After a step's last pass: the sums of the squared gradients in this rank's shard, by part. This is where
 * the host waits for the device. */
vl_status vl_optimizer_measure(vl_optimizer *optimizer, double squares[VL_PARTS], vl_error *err);

typedef struct {
    const vl_training_options *options; /* for all that is the same in every step */
    double learning_rates[VL_PARTS];
    double raised_ratio, embedding_rate; /* for the other groups of vl_rate_group */
    int64_t numbers[VL_PARTS]; /* of this update among the part's own, from 1; 0 leaves the part alone */
    double gradient_scale;
    uint64_t key; /* of the seed and the step, for stochastic rounding */
} vl_update;

/* Queues the update, and the sharing of its result. */
void vl_optimizer_update(vl_optimizer *optimizer, const vl_update *update);
