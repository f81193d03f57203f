/* Filling the store from a model's files or from a checkpoint. */
#pragma once

#include "train/state/transfer.h"

/* Gives the chunk's elements, without padding. Several threads call it at once. */
typedef vl_status vl_chunk_source(void *context, const vl_chunk *chunk, void *values, vl_dtype dtype,
                                  vl_error *err);

/* All ranks call these together, also after a failure: each reads its shard, and they gather the rest.
 *
 * The first sets all weights, and the master weights. If the source has nothing finer than the weights' type
 * (`exact`), the large masters are made from the weights on the device. */
vl_status vl_store_load(vl_store *store, vl_chunk_source *source, void *context, bool exact, vl_error *err);
/* The second sets the trained pieces: the weights, the master weights and, if asked, the optimizer's state.
 */
vl_status vl_store_restore(vl_store *store, vl_chunk_source *source, void *context, bool with_state,
                           vl_error *err);
