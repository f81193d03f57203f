/* Moving values between the store and files, which know pieces and their elements but neither padding nor
 * ranks. All of it goes through pinned buffers, and begins by waiting until the device is idle. */
#pragma once

#include "train/state/store.h"

/* A run of one piece in one array. With its padding it has at most VL_CHUNK_ELEMENTS. */
typedef struct {
    const vl_parameter *parameter;
    const vl_piece *piece;
    vl_array array;
    vl_interval part; /* of the piece */
} vl_chunk;

typedef struct {
    vl_chunk *items;
    size_t count, capacity;
} vl_chunks;

/* Appends the chunks of what the piece has among `elements` of its flat. */
void vl_chunks_add(vl_chunks *chunks, const vl_parameter *parameter, const vl_piece *piece, vl_array array,
                   vl_interval elements);
vl_tensor vl_chunk_view(const vl_chunk *chunk); /* in the store, with its padding */
int64_t vl_chunk_bytes(const vl_chunk *chunk);  /* of that view */
/* Takes the padding out of a host copy of the view, in place. */
void vl_chunk_squeeze(const vl_chunk *chunk, void *values);

/* Gives the chunk's elements, without padding. Several threads call it at once. */
typedef vl_status vl_chunk_source(void *context, const vl_chunk *chunk, void *values, vl_dtype dtype,
                                  vl_error *err);

/* All ranks call these together, also after a failure: each reads its shard, and they gather the rest.
 *
 * The first sets all weights, and the master weights. If the source has nothing finer than the weights' type
 * (`exact`), the large masters are made from the weights on the device. */
vl_status vl_store_load(vl_store *store, vl_chunk_source *source, void *context, bool exact, vl_error *err);
/* The second sets the trained pieces: the weights, the master weights and, if asked, the moments. */
vl_status vl_store_restore(vl_store *store, vl_chunk_source *source, void *context, bool moments,
                           vl_error *err);

/* Copies the chunk's view to `store->staging`. */
vl_status vl_store_stage(const vl_store *store, const vl_chunk *chunk, vl_error *err);
/* Reads a part of a piece, all of which this rank must hold. */
vl_status vl_store_read(const vl_store *store, const vl_chunk *run, float *values, vl_error *err);
