/* Several threads read chunks from a source, each into a pinned buffer of its own, and copy them up. */
#pragma once

#include "train/state/transfer.h"

/* Gives the chunk's elements, without padding. Several threads call it at once. */
typedef vl_status vl_chunk_source(void *context, const vl_chunk *chunk, void *values, vl_dtype dtype,
                                  vl_error *err);

typedef struct vl_uploader vl_uploader;

/* `bytes` is about what all its runs will move. */
vl_status vl_uploader_open(const vl_store *store, vl_chunk_source *source, void *context, int64_t bytes,
                           vl_uploader **out, vl_error *err);
void vl_uploader_close(vl_uploader *uploader); /* NULL is fine */

/* Waits until the device is idle, before and after. The chunks go to their places in the store; or, if
 * `piece` has data, they are all of one piece and go there, without padding. */
vl_status vl_uploader_run(vl_uploader *uploader, const vl_chunks *chunks, vl_tensor piece, vl_error *err);
