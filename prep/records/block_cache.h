/* Decoded blocks of data files, such as Parquet's row groups, which all threads share. Those that were used
 * longest ago make room for new ones. */
#pragma once

#include "shared/base/memory.h"

typedef struct vl_block_cache vl_block_cache;

typedef struct {
    void *value;
    int64_t bytes; /* on entry to the loader, as they were estimated */
    void (*free)(void *value);
} vl_decoded_block;

typedef struct {
    const void *file;
    int64_t number;
    int64_t estimated_bytes;
    vl_status (*load)(const void *context, vl_decoded_block *block, vl_error *err);
    const void *context;
} vl_block_request;

/* It holds `bytes` and one block more, or whatever is in use at once. */
vl_block_cache *vl_block_cache_create(int64_t bytes);
void vl_block_cache_destroy(vl_block_cache *cache); /* NULL is fine */

/* The first thread to ask loads the block, and the others wait. VL_BAD_DATA is remembered like a block. */
vl_status vl_block_acquire(vl_block_cache *cache, const vl_block_request *request,
                           const vl_decoded_block **out, vl_error *err);
void vl_block_release(vl_block_cache *cache, const vl_decoded_block *block);
