/* The training state in a checkpoint: state/shard-R.safetensors for each rank R that saved. A tensor there is
 * one-dimensional and named ARRAY/PIECE@FIRST, such as "master/lm_head.weight@4096": the piece's elements
 * from FIRST on, in row-major order. So any number of ranks can read what any other number wrote. */
#pragma once

#include "train/checkpoint/record.h"
#include "train/checkpoint/snapshot.h"
#include "train/ranks/ranks.h"

/* Appends one array's chunks of the trained pieces in this rank's shard. */
void vl_shard_add_chunks(const vl_store *store, vl_array array, vl_chunks *chunks);

/* All ranks call it together: rank 0 makes a folder for their files, with a passing name beside `path`. That
 * name is the caller's, after a failure too. */
vl_status vl_shards_make_partial(vl_ranks *ranks, const char *path, char **partial, vl_error *err);

/* Writes this rank's file, with the first `count` chunks. Their values come from the snapshot, in which case
 * any thread may call it, or, if that is NULL, from the store. */
vl_status vl_shard_write(const vl_store *store, const vl_chunks *chunks, size_t count,
                         const vl_snapshot *snapshot, const char *checkpoint, uint64_t *checksum,
                         vl_error *err);

char *vl_shards_folder(const char *checkpoint);

typedef struct vl_shards vl_shards;

vl_status vl_shards_open(const char *checkpoint, int64_t count, vl_shards **out, vl_error *err);
void vl_shards_close(vl_shards *shards); /* NULL is fine */

/* Reads a checkpoint's record, opens its state, and verifies this rank's share of that, so the ranks must
 * agree on the status. Damage gives VL_BAD_DATA. `step` is the one that the folder's name promises, or 0. A
 * checkpoint that cannot be resumed gives no state, unless its masters will do. Close the state after a
 * failure too. */
vl_status vl_checkpoint_open(const char *folder, int64_t step, bool masters_will_do, const vl_launch *launch,
                             vl_run_record *record, vl_shards **state, vl_error *err);

/* A vl_chunk_source and a vl_piece_source, with the shards as their context. Weights come from the masters.
 */
vl_status vl_shards_read_chunk(void *context, const vl_chunk *chunk, void *values, vl_dtype dtype,
                               vl_error *err);
vl_status vl_shards_read_piece(void *context, const vl_parameter *parameter, const vl_piece *piece,
                               int64_t first, int64_t count, float *values, vl_error *err);

/* Fails unless the shards have exactly the trained pieces of `parameters`, in their sizes. */
vl_status vl_shards_check(const vl_shards *shards, const vl_parameters *parameters, vl_error *err);
