/* Weights across ranks. At stages 1 and 2 each rank updates its shard and then all gather the result, while
 * the next step begins. At stage 3 a unit is gathered into one of two slots when it is needed, or one unit
 * earlier where the last pass tells what comes next. */
#pragma once

#include "train/state/store.h"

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
