/* The store's work across ranks, in gather.c and reduce.c. */
#pragma once

#include "train/state/store.h"

/* Weights across ranks. At stages 1 and 2 each rank updates its shard and then all gather the result, while
 * the next step begins. At stage 3 a unit is gathered into one of two slots when it is needed, or one unit
 * earlier where the last pass tells what comes next. */
typedef struct vl_gatherer vl_gatherer;

int64_t vl_gatherer_bytes(const vl_parameters *parameters, const vl_state_plan *plan);
vl_gatherer *vl_gatherer_create(const vl_store *store, void *memory);
void vl_gatherer_destroy(vl_gatherer *gatherer); /* NULL is fine */

void vl_gatherer_begin_pass(vl_gatherer *gatherer);
void vl_gatherer_end_pass(vl_gatherer *gatherer);

/* When a unit gains its first hold, and when it has lost its last. */
void vl_gatherer_acquire(vl_gatherer *gatherer, vl_unit *unit);
void vl_gatherer_release(vl_gatherer *gatherer);

void vl_gatherer_share(vl_gatherer *gatherer, vl_unit *unit);

/* Gradients across ranks. At stages 0 and 1 they add up locally, and a unit's are reduced once the step's
 * last pass is done with it. From stage 2 on, a unit's gradient exists only in one of two slots: every
 * release reduces it, and the rank keeps the sum of its shard. */
typedef struct vl_reducer vl_reducer;

int64_t vl_reducer_bytes(const vl_parameters *parameters, const vl_state_plan *plan);
vl_reducer *vl_reducer_create(const vl_store *store, void *memory);
void vl_reducer_destroy(vl_reducer *reducer); /* NULL is fine */

/* For training passes, and for trained units that are held in the backward direction. */
void vl_reducer_begin_pass(vl_reducer *reducer);
void vl_reducer_acquire(vl_reducer *reducer, vl_unit *unit);
void vl_reducer_release(vl_reducer *reducer, vl_unit *unit);
void vl_reducer_end_pass(vl_reducer *reducer);

/* The next operation on each of the unit's gradients overwrites it. */
void vl_unit_forget_gradients(vl_unit *unit);
/* Zeroes those that no operation has written since. */
void vl_unit_complete_gradients(const vl_kernels *k, vl_unit *unit);
