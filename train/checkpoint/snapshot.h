/* A copy of a rank's state in pinned host memory, from which a checkpoint is written while training goes on.
 * Pinning takes seconds, so a thread does it, a block at a time. */
#pragma once

#include "train/state/transfer.h"

typedef struct vl_snapshot vl_snapshot;

/* Begins to pin room for `chunks`, which must outlive the snapshot. */
vl_snapshot *vl_snapshot_create(const vl_kernels *k, const vl_chunks *chunks);
void vl_snapshot_destroy(vl_snapshot *snapshot); /* NULL is fine */

bool vl_snapshot_ready(const vl_snapshot *snapshot); /* never, if the host ran out of memory */
/* Copies the first `count` chunks out of the store, and waits for that. */
vl_status vl_snapshot_take(vl_snapshot *snapshot, size_t count, vl_error *err);
void *vl_snapshot_values(const vl_snapshot *snapshot, size_t chunk);
