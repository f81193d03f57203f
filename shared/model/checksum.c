#include "shared/model/checksum.h"

#include "shared/base/log.h"
#include "shared/base/pool.h"
#include "shared/files/files.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

/* What one read brings is still in the core's cache when it is hashed. */
enum { READ_BYTES = 256 * VL_KIB, MOST_THREADS = 16 };

void vl_stored_blocks_add(vl_stored_blocks *blocks, const vl_stored_tensor *tensor)
{
    for (int64_t first = 0; first < vl_stored_elements(tensor); first += VL_BLOCK_ELEMENTS)
        VL_PUSH(blocks, (vl_stored_block){tensor, first});
}

int64_t vl_stored_block_bytes(const vl_stored_block *block)
{
    return VL_MIN(VL_BLOCK_ELEMENTS, vl_stored_elements(block->tensor) - block->first) *
           (int64_t)vl_dtype_size(block->tensor->dtype);
}

uint64_t vl_stored_block_term(const vl_stored_block *block, const char *tensor_name)
{
    vl_buffer place = {0};
    vl_buffer_printf(&place, "%s %s ", tensor_name, vl_dtype_name(block->tensor->dtype));
    vl_append_shape(&place, block->tensor->axes, block->tensor->shape);
    vl_buffer_printf(&place, " %" PRId64, block->first);
    uint64_t term = XXH3_64bits_withSeed(place.data, place.size, block->hash);
    vl_buffer_free(&place);
    return term;
}

vl_status vl_stored_block_hash(vl_stored_block *block, vl_error *err)
{
    const vl_stored_tensor *tensor = block->tensor;
    int64_t start = tensor->offset + block->first * (int64_t)vl_dtype_size(tensor->dtype);
    int64_t bytes = vl_stored_block_bytes(block);
    char *buffer = vl_allocate_raw((size_t)VL_MIN(bytes, READ_BYTES), 1);
    XXH3_state_t *state = XXH3_createState();
    VL_ASSERT(XXH3_64bits_reset(state) == XXH_OK);
    vl_status status = VL_OK;
    for (int64_t done = 0; status == VL_OK && done < bytes; done += READ_BYTES) {
        size_t size = (size_t)VL_MIN(bytes - done, READ_BYTES);
        status = vl_read_at(tensor->fd, tensor->path, buffer, size, start + done, err);
        if (status == VL_OK)
            XXH3_64bits_update(state, buffer, size);
    }
    block->hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    free(buffer);
    return status;
}

typedef struct {
    vl_stored_block *blocks;
    vl_progress *progress;
} hashing;

static vl_status hash_task(void *context, int64_t item, int worker, vl_error *err)
{
    (void)worker;
    hashing *job = context;
    VL_TRY(vl_stored_block_hash(&job->blocks[item], err));
    vl_progress_add(job->progress, vl_stored_block_bytes(&job->blocks[item]));
    return VL_OK;
}

vl_status vl_stored_blocks_hash(vl_stored_block *blocks, size_t count, bool show_progress, vl_error *err)
{
    int64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += vl_stored_block_bytes(&blocks[i]);
    hashing job = {blocks, show_progress ? vl_progress_start("Checking", NULL, bytes) : NULL};
    int threads = vl_cpu_count();
    vl_pool *pool = vl_pool_create(VL_MIN(threads, MOST_THREADS));
    vl_status status = vl_pool_try(pool, (int64_t)count, hash_task, &job, err);
    vl_pool_destroy(pool);
    vl_progress_finish(job.progress);
    return status;
}

json_t *vl_checksum_to_json(uint64_t checksum)
{
    return json_sprintf("%016" PRIx64, checksum);
}

vl_status vl_checksum_verify(const vl_safetensors *files, const json_t *checksum, const char *name,
                             bool show_progress, vl_error *err)
{
    vl_stored_blocks blocks = {0};
    for (size_t i = 0; i < vl_safetensors_count(files); i++)
        vl_stored_blocks_add(&blocks, vl_safetensors_at(files, i));
    vl_status status = vl_stored_blocks_hash(blocks.items, blocks.count, show_progress, err);
    uint64_t sum = 0;
    for (size_t i = 0; i < blocks.count; i++)
        sum += vl_stored_block_term(&blocks.items[i], blocks.items[i].tensor->name);
    json_t *found = vl_checksum_to_json(sum);
    if (status == VL_OK && !json_equal(found, checksum))
        status = vl_fail(err, VL_BAD_DATA,
                         "%s: the checksum is wrong, so this is damaged or comes from another save", name);
    json_decref(found);
    free(blocks.items);
    return status;
}
