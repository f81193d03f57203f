#include "train/checkpoint/base.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/checksum.h"
#include "train/checkpoint/shards.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { SAMPLED_ELEMENTS = 32 };

struct vl_base_weights {
    const vl_loader *loader;
    vl_ranks *ranks;
    const vl_origin *origins;
    size_t origin_count;
    size_t *first_block; /* of each origin, and then the number of all */
    vl_stored_blocks blocks;
    json_t *copied; /* the first block of each tensor that an export may copy, by its name */

    atomic_bool failed;
    bool secured;
    char *spare_folder; /* on rank 0, as is the next */
    vl_shards *spare;
};

static vl_status hash_blocks(vl_base_weights *base, vl_error *err)
{
    const vl_launch *launch = vl_ranks_launch(base->ranks);
    vl_stored_block *blocks = base->blocks.items;
    size_t count = base->blocks.count, rank = (size_t)launch->rank, size = (size_t)launch->size;
    size_t first = count * rank / size, end = count * (rank + 1) / size;
    vl_status status = vl_stored_blocks_hash(blocks + first, end - first, rank == 0, err);
    VL_TRY(vl_ranks_agree(base->ranks, status, err));
    vl_buffer mine = {0}, all = {0};
    for (size_t i = first; i < end; i++)
        vl_buffer_append(&mine, &blocks[i].hash, sizeof blocks[i].hash);
    vl_ranks_concatenate(base->ranks, &all, mine.data, mine.size);
    /* Ranks that were given different models have other counts, and are refused later. */
    for (size_t i = 0; i < VL_MIN(count, all.size / sizeof blocks[i].hash); i++)
        memcpy(&blocks[i].hash, all.data + i * sizeof blocks[i].hash, sizeof blocks[i].hash);
    vl_buffer_free(&mine);
    vl_buffer_free(&all);
    return VL_OK;
}

static void add_copied(vl_base_weights *base, const vl_stored_tensor *const *tensors, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        json_object_set_new(base->copied, tensors[i]->name, json_integer((json_int_t)base->blocks.count));
        vl_stored_blocks_add(&base->blocks, tensors[i]);
    }
}

vl_status vl_base_weights_open(const vl_loader *loader, vl_ranks *ranks, vl_base_weights **out, vl_error *err)
{
    vl_base_weights *base = vl_allocate(1, sizeof *base);
    *base = (vl_base_weights){loader, ranks, .copied = json_object()};
    base->origins = vl_loader_origins(loader, &base->origin_count);
    base->first_block = vl_allocate(base->origin_count + 1, sizeof *base->first_block);
    for (size_t i = 0; i < base->origin_count; i++) {
        if (vl_is_rearranged(&base->origins[i]))
            add_copied(base, base->origins[i].parts, (size_t)base->origins[i].part_count);
        else if (base->origins[i].stored)
            vl_stored_blocks_add(&base->blocks, base->origins[i].stored);
        base->first_block[i + 1] = base->blocks.count;
    }
    size_t unused_count;
    const vl_stored_tensor *const *unused = vl_loader_unused(loader, &unused_count);
    add_copied(base, unused, unused_count);
    vl_status status = hash_blocks(base, err);
    if (status == VL_OK)
        *out = base;
    else
        vl_base_weights_close(base);
    return status;
}

void vl_base_weights_close(vl_base_weights *base)
{
    if (!base)
        return;
    vl_shards_close(base->spare);
    if (base->spare_folder)
        vl_remove_tree(base->spare_folder, &(vl_error){0});
    free(base->spare_folder);
    free(base->blocks.items);
    free(base->first_block);
    json_decref(base->copied);
    free(base);
}

/* A few values of every tensor. Each rank reads them itself, and a checkpoint of version 1 has no more. */
static vl_status hash_samples(const vl_base_weights *base, uint64_t *hash, vl_error *err)
{
    for (size_t i = 0; i < base->origin_count; i++) {
        const vl_piece *piece = base->origins[i].piece;
        if (piece->initial.kind != VL_FROM_FILE)
            continue;
        float values[SAMPLED_ELEMENTS];
        int64_t count = VL_MIN(vl_piece_elements(piece), SAMPLED_ELEMENTS);
        VL_TRY(vl_loader_read(base->loader, piece, 0, count, values, VL_F32, err));
        *hash += XXH3_64bits(values, (size_t)count * sizeof(float));
    }
    return VL_OK;
}

vl_status vl_base_weights_describe(const vl_base_weights *base, vl_fingerprint *fingerprint, vl_error *err)
{
    uint64_t sampled = 0, parts[VL_PARTS] = {0}, adapter = 0;
    VL_TRY(hash_samples(base, &sampled, err));
    vl_fingerprint_set(fingerprint, "the hash of the base model's weights", "%016" PRIx64, sampled);
    for (size_t i = 0; i < base->origin_count; i++) {
        const vl_origin *origin = &base->origins[i];
        uint64_t *sum = origin->stored == origin->in_model ? &parts[origin->parameter->part] : &adapter;
        for (size_t block = base->first_block[i]; block < base->first_block[i + 1]; block++)
            *sum +=
                vl_stored_block_term(&base->blocks.items[block],
                                     origin->parts ? base->blocks.items[block].tensor->name : origin->name);
    }
    for (vl_model_part part = 0; part < VL_PARTS; part++) {
        char *name = vl_format("the checksum of the base model's weights in the %s", vl_part_name(part));
        vl_fingerprint_set(fingerprint, name, "%016" PRIx64, parts[part]);
        free(name);
    }
    vl_fingerprint_set(fingerprint, "the checksum of --adapter's weights", "%016" PRIx64, adapter);
    return VL_OK;
}

uint64_t vl_base_weights_visual_checksum(const vl_base_weights *base)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < base->origin_count; i++) {
        vl_model_part part = base->origins[i].parameter->part;
        for (size_t block = base->first_block[i]; block < base->first_block[i + 1]; block++)
            if (part == VL_TOWER || part == VL_MERGER)
                sum += vl_stored_block_term(&base->blocks.items[block], base->origins[i].name);
    }
    return sum;
}

/* Quantised weights are left out, since the values of the files cannot be had from them. */
static vl_chunks list_frozen(const vl_base_weights *base, const vl_export *export)
{
    vl_chunks chunks = {0};
    for (const vl_origin *origin = base->origins; origin < base->origins + base->origin_count; origin++)
        if (!origin->piece->trained && !origin->parameter->quantised && !vl_is_rearranged(origin) &&
            vl_export_holds(export, origin))
            vl_chunks_add(&chunks, origin->parameter, origin->piece, VL_WEIGHTS,
                          origin->parameter->placement->flat->shard);
    return chunks;
}

static vl_status write_spare(vl_base_weights *base, const vl_export *export, const vl_store *store,
                             const char *folder, vl_error *err)
{
    char *path = vl_path_join(folder, "frozen"), *partial = NULL;
    vl_status status = vl_shards_make_partial(base->ranks, path, &partial, err);
    vl_chunks chunks = list_frozen(base, export);
    if (status == VL_OK) {
        status = vl_shard_write(store, &chunks, chunks.count, NULL, partial, &(uint64_t){0}, err);
        status = vl_ranks_agree(base->ranks, status, err);
    }
    if (store->rank == 0)
        base->spare_folder = vl_copy_text(partial);
    if (store->rank == 0 && status == VL_OK)
        status = vl_shards_open(partial, store->plan.ranks, &base->spare, err);
    free(chunks.items);
    free(partial);
    free(path);
    return status;
}

bool vl_base_weights_secure(vl_base_weights *base, const vl_export *export, const vl_store *store,
                            const char *folder)
{
    bool failed = atomic_exchange(&base->failed, false);
    if (base->secured)
        return false;
    const char *changed = vl_loader_changed_file(base->loader);
    base->secured = changed || failed;
    vl_ranks_broadcast(base->ranks, &base->secured, sizeof base->secured);
    if (!base->secured)
        return false;
    if (store->rank == 0)
        vl_warn("%s changed during the run, which goes on with the weights that it began with; a resume or "
                "an adapter needs those too",
                changed ? changed : "a file of the base model");
    vl_error err;
    if (write_spare(base, export, store, folder, &err) != VL_OK && store->rank == 0)
        vl_warn("the frozen weights cannot be set aside: %s", err.message);
    return true;
}

static vl_status read_unchanged(const vl_base_weights *base, const vl_origin *origin, int64_t first,
                                int64_t count, void *values, vl_dtype dtype, vl_error *err)
{
    VL_TRY(vl_loader_read(base->loader, origin->piece, first, count, values, dtype, err));
    if (!origin->stored || first >= vl_stored_elements(origin->stored))
        return VL_OK;
    size_t index = base->first_block[origin - base->origins] + (size_t)(first / VL_BLOCK_ELEMENTS);
    vl_stored_block now = base->blocks.items[index];
    if (dtype == origin->stored->dtype && !origin->mean_row)
        now.hash = XXH3_64bits(values, (size_t)vl_stored_block_bytes(&now));
    else
        VL_TRY(vl_stored_block_hash(&now, err));
    if (now.hash != base->blocks.items[index].hash)
        return vl_fail(err, VL_FAILED, "%s: tensor %s has changed since the run began", origin->stored->path,
                       origin->stored->name);
    return VL_OK;
}

vl_status vl_base_weights_read(void *context, const vl_origin *origin, int64_t first, int64_t count,
                               void *values, vl_dtype dtype, vl_error *err)
{
    vl_base_weights *base = context;
    vl_error failure;
    vl_status status = read_unchanged(base, origin, first, count, values, dtype, &failure);
    vl_chunk chunk = {origin->parameter, origin->piece, VL_WEIGHTS, {first, count}};
    if (status != VL_OK && base->spare && !origin->parameter->quantised)
        status = vl_shards_read_chunk(base->spare, &chunk, values, dtype, &failure);
    if (status == VL_OK)
        return VL_OK;
    base->failed = true;
    return vl_fail(err, VL_FAILED, "%s; put the base model's files back", failure.message);
}

vl_status vl_base_weights_copy(void *context, const vl_stored_tensor *tensor, int64_t first, int64_t count,
                               void *values, vl_error *err)
{
    vl_base_weights *base = context;
    const vl_stored_block *block =
        &base->blocks.items[json_integer_value(json_object_get(base->copied, tensor->name)) +
                            first / VL_BLOCK_ELEMENTS];
    if (vl_stored_read(tensor, first, count, values, tensor->dtype, err) == VL_OK &&
        XXH3_64bits(values, (size_t)vl_stored_block_bytes(block)) == block->hash)
        return VL_OK;
    base->failed = true;
    return vl_fail(err, VL_FAILED,
                   "%s: tensor %s has changed since the run began; put the base model's files back",
                   tensor->path, tensor->name);
}

bool vl_base_weights_failed(const vl_base_weights *base)
{
    return base->failed;
}
