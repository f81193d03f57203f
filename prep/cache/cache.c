#include "prep/cache/cache.h"

#include "prep/cache/layout.h"
#include "prep/cache/shard.h"
#include "prep/dataset/indexing/stamps.h"
#include "shared/base/log.h"
#include "shared/data/listing.h"
#include "shared/files/files.h"
#include "shared/model/identity.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/resource.h>

static const char repair_advice[] = "`vltune-prep cache` with the flags that built it repairs the cache";

struct vl_cache {
    vl_cache_layout layout;
    vl_index index;
    vl_shard **shards;
};

static vl_status check_complete(const char *folder, const vl_cache_layout *layout, vl_error *err)
{
    size_t missing = 0;
    for (size_t i = 0; i < layout->ends.count; i++) {
        char *path = vl_shard_path(folder, i);
        if (!vl_is_file(path) && missing++ == 0)
            vl_error_set(err, VL_FAILED, "%s is missing", path);
        free(path);
    }
    if (missing == 0)
        return VL_OK;
    return vl_error_advise(
        err, "the cache is incomplete, without %zu of its %zu shards; `vltune-prep cache` completes it",
        missing, layout->ends.count);
}

static vl_status open_shards(vl_cache *cache, const char *folder, vl_error *err)
{
    /* Each shard keeps a file open. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});

    size_t count = cache->layout.ends.count;
    cache->shards = vl_allocate(count, sizeof *cache->shards);
    vl_progress *progress = vl_progress_start("Opening the cache", "shards", (int64_t)count);
    vl_status status = VL_OK;
    for (size_t i = 0; i < count && status == VL_OK; i++) {
        char *path = vl_shard_path(folder, i);
        vl_shard_label label = vl_layout_label(&cache->layout, i);
        status = vl_shard_open(path, &label, &cache->shards[i], err);
        free(path);
        vl_progress_add(progress, 1);
    }
    vl_progress_finish(progress);
    return status == VL_FAILED ? vl_error_advise(err, "%s", repair_advice) : status;
}

static bool has_data_files(const vl_data_options *options)
{
    vl_strings paths = {0};
    vl_error ignored;
    bool has_them = options->data_path.count && vl_pattern_expand(options->data_path.items[0], VL_TRAIN_SPLIT,
                                                                  &paths, &(size_t){0}, &ignored) == VL_OK;
    vl_strings_free(&paths);
    return has_them;
}

/* Where the flags lead to the media. A cache needs none of them, so a file that is gone does not count. */
static void notice_changed_media(const vl_settings *settings, vl_summary *summary)
{
    const char *folder = settings->service.lmdb;
    vl_records records = {0};
    vl_buffer stamps = {0};
    vl_error ignored;
    if (has_data_files(&settings->data) && vl_layout_read_stamps(folder, &stamps, &ignored) == VL_OK &&
        stamps.size && vl_records_list(&settings->data, &records, &ignored) == VL_OK) {
        char *first = NULL;
        vl_pool *pool = vl_pool_create((int)settings->data.threads);
        int64_t changed = vl_stamps_compare(&records, &stamps, true, pool, &first);
        if (changed)
            vl_strings_take(&summary->warnings,
                            vl_format("%" PRId64
                                      " media file%s changed since %s was built, first %s; the cache "
                                      "gives the old pixels until `vltune-prep cache` runs again",
                                      changed, changed == 1 ? " has" : "s have", folder, first));
        vl_pool_destroy(pool);
        free(first);
    }
    vl_records_close(&records);
    vl_buffer_free(&stamps);
}

static vl_status load(vl_cache *cache, const vl_settings *settings, vl_error *err)
{
    const char *folder = settings->service.lmdb;
    VL_TRY(vl_layout_read(folder, &cache->layout, &cache->index, err));
    vl_summary *summary = &cache->index.summary;
    if (vl_summary_check_flags(summary, settings, err) != VL_OK ||
        vl_model_check_summary(&settings->model, summary, err) != VL_OK)
        return vl_error_locate(err, "the cache %s is stale, or for other settings", folder);
    /* Lossy pixels are other data, to a trainer with several hosts and to a checkpoint. */
    if (cache->layout.pixels == VL_JPEG_PIXELS)
        vl_fingerprint_set(&summary->fingerprint, "cache_pixels", "jpeg");
    vl_summary_override_policy(summary, settings, VL_PRESET);
    notice_changed_media(settings, summary);
    VL_TRY(check_complete(folder, &cache->layout, err));
    return open_shards(cache, folder, err);
}

vl_status vl_cache_open(const vl_settings *settings, vl_cache **out, vl_error *err)
{
    vl_cache *cache = vl_allocate(1, sizeof *cache);
    vl_status status = load(cache, settings, err);
    if (status == VL_OK)
        *out = cache;
    else
        vl_cache_close(cache);
    return status;
}

void vl_cache_close(vl_cache *cache)
{
    if (!cache)
        return;
    for (size_t i = 0; cache->shards && i < cache->layout.ends.count; i++)
        vl_shard_close(cache->shards[i]);
    free(cache->shards);
    vl_layout_free(&cache->layout);
    vl_index_free(&cache->index);
    free(cache);
}

const vl_index *vl_cache_index(const vl_cache *cache)
{
    return &cache->index;
}

vl_status vl_cache_get(const vl_cache *cache, int64_t record, vl_sample *sample, vl_error *err)
{
    vl_status status =
        vl_shard_get(cache->shards[vl_layout_shard_of(&cache->layout, record)], record, sample, err);
    return status == VL_FAILED ? vl_error_advise(err, "%s", repair_advice) : status;
}
