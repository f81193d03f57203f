/* The base weights as they were when the run began. Their checksums let a resume notice other weights, and
 * let an export notice that their files have changed since. It then takes the frozen tensors from a spare
 * copy, which the ranks write from what they train with. */
#pragma once

#include "shared/data/fingerprint.h"
#include "train/ranks/ranks.h"
#include "train/state/store.h"
#include "train/weights/export.h"

typedef struct vl_base_weights vl_base_weights;

/* All ranks call it together and get the same status; each reads a share of the files. The loader and the
 * ranks must outlive the result. */
vl_status vl_base_weights_open(const vl_loader *loader, vl_ranks *ranks, vl_base_weights **out,
                               vl_error *err);
void vl_base_weights_close(vl_base_weights *base); /* removes the spare copy; NULL is fine */

vl_status vl_base_weights_describe(const vl_base_weights *base, vl_fingerprint *fingerprint, vl_error *err);
/* Of the tower and the merger, whether their tensors are from the model or from an adapter. */
uint64_t vl_base_weights_visual_checksum(const vl_base_weights *base);

/* All ranks call it together, before an export. If the files may have changed, it warns, and writes the spare
 * copy into `folder`. True if that happened in this call. */
bool vl_base_weights_secure(vl_base_weights *base, const vl_export *export, const vl_store *store,
                            const char *folder);

/* A vl_frozen_source, with the base weights as its context. */
vl_status vl_base_weights_read(void *context, const vl_origin *origin, int64_t first, int64_t count,
                               void *values, vl_dtype dtype, vl_error *err);
/* A vl_copy_source, likewise. What it copies has no spare. */
vl_status vl_base_weights_copy(void *context, const vl_stored_tensor *tensor, int64_t first, int64_t count,
                               void *values, vl_error *err);
/* Whether either has failed since the last call of vl_base_weights_secure(). */
bool vl_base_weights_failed(const vl_base_weights *base);
