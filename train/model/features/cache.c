#include "train/model/features/cache.h"

#include "kernels/operations/gather.h"
#include "shared/base/pool.h"
#include "train/model/features/writer.h"

#include <stdlib.h>
#include <xxhash.h>

enum { MOST_READERS = 8 };

typedef struct {
    vl_feature_run tokens;
    bool found;
} lookup;

/* The features have the computed rows first, as the other tower orders them, and then those that were read.
 */
struct vl_feature_cache {
    vl_tower base;
    vl_tower *tower;
    const vl_model_config *config;
    vl_dtype dtype;

    const vl_kernels *k; /* from vl_feature_cache_open() on, as are the next five */
    uint64_t identity;
    vl_feature_files *files;
    vl_feature_writer *writer;
    vl_pool *readers;
    vl_feature_counts counts;

    /* Of the batch at hand. */
    vl_staged stored;       /* a row for each media token, with its sets side by side */
    vl_staged stored_rows;  /* int32: the tokens whose rows were read */
    vl_staging tower_stage; /* where the other tower's arrays begin */
    const vl_batch *batch;
    lookup *lookups; /* one for each medium */
    vl_batch rest;   /* the media to compute; of the arrays it has only the pixels */
    int32_t *rest_rows;
    VL_LIST(vl_feature_run) rest_runs;
};

static int64_t row_elements(const vl_feature_cache *cache)
{
    return (int64_t)cache->base.feature_sets * cache->config->decoder.width;
}

static int64_t row_bytes(const vl_feature_cache *cache)
{
    return row_elements(cache) * (int64_t)vl_dtype_size(cache->dtype);
}

static void reserve(vl_tower *base, vl_staging *stage, vl_batch_size size)
{
    vl_feature_cache *cache = (vl_feature_cache *)base;
    cache->stored = vl_stage_take(stage, size.features, (size_t)row_bytes(cache));
    cache->stored_rows = vl_stage_take(stage, size.features, sizeof(int32_t));
    cache->tower_stage = *stage;
    cache->tower->reserve(cache->tower, stage, size);
    cache->rest.size = size;
    cache->rest.media.count = cache->rest_runs.count = 0;
}

/* Whether features that are computed in a batch of this size may have other bits than in any other. */
static bool rounds_differently(const vl_feature_cache *cache, vl_batch_size size)
{
    return !cache->k->is_gpu &&
           !(vl_cpu_rows_round_alike(size.patches) && vl_cpu_rows_round_alike(size.features));
}

static void look_up(void *context, int64_t index, int worker)
{
    (void)worker;
    vl_feature_cache *cache = context;
    const vl_medium *medium = &cache->batch->media.items[index].medium;
    lookup *item = &cache->lookups[index];
    bool placed = rounds_differently(cache, cache->batch->size);
    int64_t facts[] = {medium->frames, medium->height, medium->width, placed ? item->tokens.first : 0,
                       placed ? cache->batch->size.features : 0};
    uint64_t seed = XXH3_64bits_withSeed(facts, sizeof facts, cache->identity);
    XXH128_hash_t hash = XXH3_128bits_withSeed(medium->pixels, (size_t)vl_medium_bytes(medium), seed);
    item->tokens.key = (vl_feature_key){hash.high64, hash.low64};
    item->found = vl_feature_files_read(cache->files, item->tokens.key,
                                        (char *)cache->stored.host + item->tokens.first * row_bytes(cache),
                                        (size_t)(item->tokens.count * row_bytes(cache)));
}

static void list_rest(vl_feature_cache *cache)
{
    vl_batch *rest = &cache->rest;
    rest->size.patches = rest->size.features = 0;
    rest->media.count = cache->rest_runs.count = 0;
    rest->pixels = cache->batch->pixels;
    for (size_t i = 0; i < cache->batch->media.count; i++) {
        vl_feature_run tokens = cache->lookups[i].tokens;
        if (cache->lookups[i].found)
            continue;
        VL_PUSH(&rest->media, cache->batch->media.items[i]);
        VL_PUSH(&cache->rest_runs, (vl_feature_run){tokens.key, rest->size.features, tokens.count});
        rest->size.patches += vl_medium_patches(cache->config, &cache->batch->media.items[i].medium);
        rest->size.features += tokens.count;
    }
}

/* On the CPU, what is found does not depend on the disk's speed, and has the bits that the tower would give.
 */
static void find_media(vl_feature_cache *cache)
{
    size_t count = cache->batch->media.count;
    if (!cache->k->is_gpu)
        vl_feature_writer_wait(cache->writer);
    vl_pool_run(cache->readers, (int64_t)count, look_up, cache);
    list_rest(cache);
    if (cache->rest.media.count &&
        (rounds_differently(cache, cache->batch->size) || rounds_differently(cache, cache->rest.size))) {
        for (size_t i = 0; i < count; i++)
            cache->lookups[i].found = false;
        list_rest(cache);
    }
    cache->counts.media += (int64_t)count;
    cache->counts.reused += (int64_t)(count - cache->rest.media.count);
}

/* A batch without pixels only counts FLOPs, and the tower's are left out of those. */
static void arrange(vl_tower *base, const vl_batch *batch, int32_t *feature_rows)
{
    vl_feature_cache *cache = (vl_feature_cache *)base;
    cache->batch = batch;
    cache->lookups = vl_reallocate(cache->lookups, batch->media.count + 1, sizeof *cache->lookups);
    for (int64_t i = 0, first = 0; i < (int64_t)batch->media.count; i++) {
        int64_t count = vl_medium_tokens(cache->config, &batch->media.items[i].medium);
        cache->lookups[i] = (lookup){{.first = first, .count = count}, .found = true};
        first += count;
    }
    if (batch->size.pixel_bytes)
        find_media(cache);
    else
        list_rest(cache);

    int32_t computed = (int32_t)cache->rest.size.features, placed = 0, read = 0;
    cache->rest_rows = vl_reallocate(cache->rest_rows, (size_t)computed + 1, sizeof *cache->rest_rows);
    vl_staging stage = cache->tower_stage;
    cache->tower->reserve(cache->tower, &stage, cache->rest.size);
    cache->tower->arrange(cache->tower, &cache->rest, cache->rest_rows);
    for (const lookup *item = cache->lookups; item < cache->lookups + batch->media.count; item++) {
        for (int64_t token = item->tokens.first; token < item->tokens.first + item->tokens.count; token++) {
            feature_rows[token] = item->found ? computed + read : cache->rest_rows[placed++];
            if (item->found)
                ((int32_t *)cache->stored_rows.host)[read++] = (int32_t)token;
        }
    }
}

/* The other tower runs even without rows, since ranks that shard its weights must gather them together. */
static void forward(vl_tower *base, vl_runner *run, const vl_batch *batch, const vl_features *features)
{
    vl_feature_cache *cache = (vl_feature_cache *)base;
    int64_t rows = cache->rest.size.features, width = cache->config->decoder.width;
    vl_tensor stored =
        vl_matrix(cache->stored.device, run->k->dtype, batch->size.features, row_elements(cache));
    vl_features computed = *features;
    for (int set = 0; set < features->count; set++) {
        computed.sets[set].rows = rows;
        vl_op_gather_rows(run->k, vl_into(vl_rows(features->sets[set], rows, stored.rows - rows)),
                          vl_columns(stored, set * width, width), cache->stored_rows.device, NULL);
    }
    cache->tower->forward(cache->tower, run, &cache->rest, &computed);
    if (!run->k->rehearses)
        vl_feature_writer_add(cache->writer, &computed, cache->rest_rows, cache->rest_runs.items,
                              cache->rest_runs.count);
}

static void backward(vl_tower *base, vl_runner *run, const vl_features *gradients)
{
    (void)base, (void)run, (void)gradients;
}

vl_feature_cache *vl_feature_cache_create(vl_tower **tower, const vl_model_config *config)
{
    vl_feature_cache *cache = vl_allocate(1, sizeof *cache);
    *cache =
        (vl_feature_cache){{(*tower)->feature_sets, reserve, arrange, forward, backward}, *tower, config};
    *tower = &cache->base;
    return cache;
}

void vl_feature_cache_destroy(vl_feature_cache *cache)
{
    if (!cache)
        return;
    vl_feature_writer_stop(cache->writer);
    vl_feature_files_close(cache->files);
    if (cache->readers)
        vl_pool_destroy(cache->readers);
    vl_batch_free(&cache->rest);
    free(cache->rest_runs.items);
    free(cache->rest_rows);
    free(cache->lookups);
    free(cache);
}

void vl_feature_cache_plan_for(vl_feature_cache *cache, vl_dtype dtype)
{
    cache->dtype = dtype;
}

vl_status vl_feature_cache_open(vl_feature_cache *cache, const vl_kernels *k, const vl_feature_place *place,
                                uint64_t identity, vl_pack_limits limits, vl_error *err)
{
    int threads = vl_cpu_count();
    cache->k = k;
    cache->dtype = k->dtype;
    cache->identity = identity;
    cache->readers = vl_pool_create(VL_MIN(threads, MOST_READERS));
    VL_TRY(vl_feature_files_open(place, &cache->files, err));
    int64_t rows = vl_batch_largest(cache->config, limits, VL_NO_ROWS).features;
    return vl_feature_writer_start(k, cache->files, rows * row_bytes(cache), &cache->writer, err);
}

vl_feature_counts vl_feature_cache_counts(const vl_feature_cache *cache)
{
    return cache->counts;
}
