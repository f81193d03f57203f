/* Chunks: how files, which know pieces but neither padding nor ranks, see the store. Reading one goes through
 * a pinned buffer, and begins by waiting until the device is idle. */
#pragma once

#include "train/state/store.h"

/* A run of one piece in one array. With its padding it has at most VL_CHUNK_ELEMENTS. */
typedef struct {
    const vl_parameter *parameter;
    const vl_piece *piece;
    vl_array array;
    vl_interval part; /* of the piece's elements, or of its blocks if the array goes by those */
} vl_chunk;

typedef VL_LIST(vl_chunk) vl_chunks;

/* Appends the chunks of what the piece has among `elements` of its flat, if that has the array. */
void vl_chunks_add(vl_chunks *chunks, const vl_parameter *parameter, const vl_piece *piece, vl_array array,
                   vl_interval elements);
vl_tensor vl_chunk_view(const vl_chunk *chunk);                 /* in the store, with its padding */
int64_t vl_chunk_bytes(const vl_chunk *chunk);                  /* of that view */
int64_t vl_chunks_bytes(const vl_chunks *chunks, size_t count); /* of the first `count` */
/* Takes the padding out of a host copy of the view, in place, and puts it back as zeros. */
void vl_chunk_squeeze(const vl_chunk *chunk, void *values);
void vl_chunk_spread(const vl_chunk *chunk, void *values);

/* Copies the chunk's view to `store->staging`. */
vl_status vl_store_stage(const vl_store *store, const vl_chunk *chunk, vl_error *err);
/* Reads a part of a piece, all of which this rank must hold. */
vl_status vl_store_read(const vl_store *store, const vl_chunk *run, float *values, vl_error *err);
