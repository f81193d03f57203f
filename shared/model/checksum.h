/* Checksums of tensors in safetensors files. A tensor is cut into blocks, and a checksum is a sum with one
 * term for each block. So threads and ranks can share the work, and neither the order of the tensors nor
 * their division into files matters. */
#pragma once

#include "shared/model/safetensors.h"

enum { VL_BLOCK_ELEMENTS = 1 << 20 };

typedef struct {
    const vl_stored_tensor *tensor;
    int64_t first; /* its first element, a multiple of VL_BLOCK_ELEMENTS */
    uint64_t hash; /* XXH3 of its bytes */
} vl_stored_block;

typedef VL_LIST(vl_stored_block) vl_stored_blocks;

void vl_stored_blocks_add(vl_stored_blocks *blocks,
                          const vl_stored_tensor *tensor); /* without their hashes */
int64_t vl_stored_block_bytes(const vl_stored_block *block);
uint64_t vl_stored_block_term(const vl_stored_block *block, const char *tensor_name);

/* These read the files and set the hashes: the first on the calling thread, and the second on many. */
vl_status vl_stored_block_hash(vl_stored_block *block, vl_error *err);
vl_status vl_stored_blocks_hash(vl_stored_block *blocks, size_t count, bool show_progress, vl_error *err);

json_t *vl_checksum_to_json(uint64_t checksum); /* 16 hexadecimal digits */
/* Fails with VL_BAD_DATA unless the tensors have this checksum. `name` is for the message. */
vl_status vl_checksum_verify(const vl_safetensors *files, const json_t *checksum, const char *name,
                             bool show_progress, vl_error *err);
