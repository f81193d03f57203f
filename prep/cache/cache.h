/* The sample cache: prepared samples in LMDB shards, with the index that plans them. It needs no source file.
 */
#pragma once

#include "prep/index/index.h"

typedef struct vl_cache vl_cache;

/* Opens the folder of --lmdb. Fails if a shard is missing, stale, cut off or damaged in its tree, or if a
 * data flag that was given differs from the cache's. */
vl_status vl_cache_open(const vl_settings *settings, vl_cache **out, vl_error *err);
void vl_cache_close(vl_cache *cache); /* NULL is fine */

const vl_index *vl_cache_index(const vl_cache *cache);

/* Fills `sample`, which the caller frees, after checking its every byte. Safe from any thread. Damage is
 * VL_FAILED; VL_IO is worth a retry. */
vl_status vl_cache_get(const vl_cache *cache, int64_t record, vl_sample *sample, vl_error *err);

/* `vltune-prep cache`: builds the cache or its part, or completes and repairs it. */
vl_status vl_cache_command(vl_settings *settings, vl_error *err);
