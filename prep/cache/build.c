/* `vltune-prep cache`. Shards are the unit of work: each is built whole by one builder, so a kill costs one
 * shard at most, and the parts of --shard need no word between them. */
#include "prep/cache/cache.h"

#include "prep/cache/entry.h"
#include "prep/cache/layout.h"
#include "prep/cache/shard.h"
#include "prep/dataset/dataset.h"
#include "shared/base/log.h"
#include "shared/base/pool.h"
#include "shared/data/media_digest.h"
#include "shared/files/files.h"
#include "shared/wire/message.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/vfs.h>

enum { TOKEN_BYTES = 17, PAGE_BYTES = 4096, TRIAL_RECORDS = 32, IO_TRIES = 3 };
enum { BATCH_RECORDS = 64, BATCH_BYTES = VL_MIB }; /* of one transaction */
static const double smallest_shard_bytes = 8.0 * VL_MIB, largest_shard_bytes = 4.0 * VL_GIB,
                    usual_shards = 64;
static const double spare_share = 0.1;

typedef VL_LIST(int64_t) numbers;

typedef struct {
    const vl_service_options *options;
    int part, parts;
    vl_dataset *dataset;
    const vl_index *index;
    double patch_bytes;
    vl_cache_layout layout;
    bool has_other_media; /* than the cache's index knows of */
    const char *scratch;
    vl_pool *pool;
    vl_progress *progress;

    /* What a loop of the pool works on: runs of records, from each cut to the next. */
    numbers cuts;
    vl_shard *shard;
    vl_shard_writer *writer;

    pthread_mutex_t lock; /* for what a loop finds */
    int64_t faults;
    vl_error first_fault;
    double tried_bytes, stored_bytes;
} builder;

static vl_status read_part(builder *b, vl_error *err)
{
    const char *text = b->options->shard;
    char *slash, *end = NULL;
    long part = strtol(text, &slash, 10),
         parts = slash > text && *slash == '/' ? strtol(slash + 1, &end, 10) : 0;
    if (part < 0 || part >= parts || parts > INT32_MAX || *end)
        return vl_fail(err, VL_USAGE, "--shard is '%s', but must be I/N with I from 0 to N - 1", text);
    b->part = (int)part;
    b->parts = (int)parts;
    return VL_OK;
}

/* LMDB must not write to a network file system. */
static const char *choose_scratch(const vl_service_options *options)
{
    /* NFS, SMB, CIFS, SMB2, FUSE, 9P, Ceph, Lustre, GPFS, BeeGFS, AFS, PanFS and Weka */
    static const uint32_t remote[] = {0x6969,     0x517b,     0xff534d42, 0xfe534d42, 0x65735546,
                                      0x01021997, 0x00c36400, 0x0bd00bd0, 0x47504653, 0x19830326,
                                      0x5346414f, 0xaad7aaea, 0x18031977};
    struct statfs disk;
    if (options->cache_scratch || statfs(options->lmdb, &disk) != 0)
        return options->cache_scratch;
    for (size_t i = 0; i < VL_COUNT(remote); i++)
        if ((uint32_t)disk.f_type == remote[i])
            return vl_environment("TMPDIR", "/tmp");
    return NULL;
}

/* Before compression; 0 for a record that the index leaves out. */
static double raw_bytes(const builder *b, int64_t first, int64_t end)
{
    double bytes = 0;
    for (const vl_record_size *size = b->index->sizes + first; size < b->index->sizes + end; size++)
        bytes += size->tokens ? (double)size->tokens * TOKEN_BYTES + size->patches * b->patch_bytes : 0;
    return bytes;
}

static bool is_used(const builder *b, int64_t record)
{
    return b->index->sizes[record].tokens > 0;
}

/* Appends the ends of runs that each hold at least one used record, and no more than the limits if they can.
 */
static void cut(const builder *b, int64_t first, int64_t end, double max_bytes, int64_t max_records,
                numbers *ends)
{
    double bytes = 0;
    for (int64_t record = first, start = first; record < end; record++) {
        double more = raw_bytes(b, record, record + 1);
        if (bytes > 0 && more > 0 && (bytes + more > max_bytes || record - start >= max_records)) {
            VL_PUSH(ends, record);
            start = record;
            bytes = 0;
        }
        bytes += more;
    }
    VL_PUSH(ends, end);
}

static vl_status adopt_layout(builder *b, vl_error *err)
{
    const char *folder = b->options->lmdb;
    vl_index stored;
    VL_TRY(vl_layout_read(folder, &b->layout, &stored, err));
    /* Other media of the same sides cost only the shards that hold them. */
    const char *digest = b->index->summary.media_digest;
    if (stored.summary.plan_hash == b->index->summary.plan_hash) {
        b->has_other_media =
            !vl_media_ids_agree(vl_media_id(stored.summary.media_digest), vl_media_id(digest));
        free(stored.summary.media_digest);
        stored.summary.media_digest = NULL;
    }
    vl_status status = vl_same_data(&stored.summary, "in the cache", &b->index->summary, "here", err);
    vl_index_free(&stored);
    if (status == VL_OK && b->layout.pixels != b->options->cache_pixels)
        status = vl_fail(err, VL_FAILED, "cache_pixels is %s in the cache",
                         b->layout.pixels == VL_RAW_PIXELS ? "raw" : "jpeg");
    if (status == VL_OK)
        return VL_OK;
    vl_error_locate(err, "%s holds another cache", folder);
    return vl_error_advise(err, "remove it, or name another folder");
}

static void plan_layout(builder *b)
{
    int64_t records = b->index->summary.records;
    double usual = raw_bytes(b, 0, records) / usual_shards, asked = b->options->cache_file_mib * VL_MIB;
    numbers ends = {0};
    cut(b, 0, records, asked > 0 ? asked : VL_MIN(VL_MAX(usual, smallest_shard_bytes), largest_shard_bytes),
        INT64_MAX, &ends);
    b->layout = (vl_cache_layout){
        vl_data_id(&b->index->summary), b->options->cache_pixels, {ends.items, ends.count, ends.capacity}};
}

/* The tasks of the pool. */

static void count_fault(builder *b, const vl_sample *sample)
{
    pthread_mutex_lock(&b->lock);
    if (sample->fault && b->faults++ == 0)
        vl_error_set(&b->first_fault, VL_FAILED, "%s: %s", sample->place, sample->fault);
    pthread_mutex_unlock(&b->lock);
}

static vl_status prepare(builder *b, int64_t record, vl_sample *sample, vl_error *err)
{
    vl_status status = vl_dataset_prepare(b->dataset, record, (vl_draw){0}, sample, err);
    for (int tries = 1; status == VL_IO && tries < IO_TRIES; tries++) {
        vl_sleep_ms(1000);
        status = vl_dataset_prepare(b->dataset, record, (vl_draw){0}, sample, err);
    }
    return status;
}

static vl_status make_entry(builder *b, vl_entry *entry, vl_error *err)
{
    vl_sample sample = {0};
    VL_TRY(prepare(b, entry->record, &sample, err));
    if (b->writer)
        count_fault(b, &sample);
    vl_status status = vl_entry_write(&sample, b->layout.pixels, &entry->bytes, err);
    vl_sample_free(&sample);
    return status;
}

static vl_status write_batch(void *context, int64_t batch, int worker, vl_error *err)
{
    (void)worker;
    builder *b = context;
    vl_entry entries[BATCH_RECORDS + 1] = {0};
    size_t count = 0;
    vl_status status = VL_OK;
    for (int64_t record = b->cuts.items[batch]; record < b->cuts.items[batch + 1] && status == VL_OK;
         record++)
        if (is_used(b, record)) {
            entries[count].record = record;
            status = make_entry(b, &entries[count++], err);
        }
    if (status == VL_OK && (status = vl_shard_writer_put(b->writer, entries, count, err)) == VL_OK)
        vl_progress_add(b->progress, (int64_t)count);
    for (size_t i = 0; i < count; i++)
        vl_buffer_free(&entries[i].bytes);
    return status;
}

static vl_status verify_record(builder *b, int64_t record, vl_error *err)
{
    vl_sample stored = {0}, fresh = {0};
    VL_TRY(vl_shard_get(b->shard, record, &stored, err));
    count_fault(b, &stored);
    vl_status status = stored.fault ? prepare(b, record, &fresh, err) : VL_OK;
    if (status == VL_OK && stored.fault && !fresh.fault)
        status = vl_fail(err, VL_FAILED, "%s has been repaired since it was cached", stored.place);
    uint32_t hash = stored.media_hash;
    if (!stored.fault && stored.media_count && hash)
        status = vl_dataset_media_hash(b->dataset, record, &hash, err);
    if (status == VL_OK && hash != stored.media_hash)
        status =
            vl_fail(err, VL_FAILED, "%s: a picture or clip has changed since it was cached", stored.place);
    vl_sample_free(&fresh);
    vl_sample_free(&stored);
    return status;
}

static vl_status verify_batch(void *context, int64_t batch, int worker, vl_error *err)
{
    (void)worker;
    builder *b = context;
    for (int64_t record = b->cuts.items[batch]; record < b->cuts.items[batch + 1]; record++)
        if (is_used(b, record))
            VL_TRY(verify_record(b, record, err));
    return VL_OK;
}

static vl_status try_record(void *context, int64_t item, int worker, vl_error *err)
{
    (void)worker;
    builder *b = context;
    vl_entry entry = {b->cuts.items[item]};
    vl_status status = make_entry(b, &entry, err);
    if (status == VL_OK) {
        /* LMDB gives a long value whole pages, and fills the pages of short ones by half at least. */
        int64_t size = (int64_t)entry.bytes.size;
        pthread_mutex_lock(&b->lock);
        b->tried_bytes += raw_bytes(b, entry.record, entry.record + 1);
        b->stored_bytes += (double)(size > PAGE_BYTES / 2 ? vl_round_up(size, PAGE_BYTES) : 2 * size);
        pthread_mutex_unlock(&b->lock);
    }
    vl_buffer_free(&entry.bytes);
    return status;
}

static vl_status for_each_batch(builder *b, const vl_shard_label *label, vl_pool_attempt *task, vl_error *err)
{
    b->cuts.count = 0;
    VL_PUSH(&b->cuts, label->first);
    cut(b, label->first, label->end, BATCH_BYTES, BATCH_RECORDS, &b->cuts);
    return vl_pool_try(b->pool, (int64_t)b->cuts.count - 1, task, b, err);
}

/* The steps of a build. */

static vl_status verify_shard(builder *b, const char *path, size_t shard, vl_error *err)
{
    vl_shard_label label = vl_layout_label(&b->layout, shard);
    VL_TRY(vl_shard_open(path, &label, &b->shard, err));
    int64_t faults = b->faults;
    vl_status status = for_each_batch(b, &label, verify_batch, err);
    if (status != VL_OK)
        b->faults = faults;
    vl_shard_close(b->shard);
    return status;
}

static vl_status find_work(builder *b, numbers *shards, vl_error *err)
{
    int64_t count = (int64_t)b->layout.ends.count;
    vl_progress *progress =
        vl_progress_start("Checking the cache", "shards", vl_divide_up(count - b->part, b->parts));
    vl_status status = VL_OK;
    for (int64_t shard = b->part; shard < count && status != VL_IO; shard += b->parts) {
        char *path = vl_shard_path(b->options->lmdb, (size_t)shard);
        vl_remove_abandoned_shard(path);
        bool exists = vl_is_file(path);
        status = exists ? verify_shard(b, path, (size_t)shard, err) : VL_OK;
        if (status != VL_OK && status != VL_IO)
            vl_warn("%s; that shard is built again", err->message);
        if (!exists || status != VL_OK)
            VL_PUSH(shards, shard);
        free(path);
        vl_progress_add(progress, 1);
    }
    vl_progress_finish(progress);
    return status == VL_IO ? VL_IO : VL_OK;
}

static vl_status check_room(const char *folder, double bytes, const char *advice, vl_error *err)
{
    int64_t free_bytes;
    VL_TRY(vl_free_bytes(folder, &free_bytes, err));
    if (bytes * (1 + spare_share) <= (double)free_bytes)
        return VL_OK;
    return vl_fail(err, VL_FAILED, "%s: the cache needs about %s here, but only %s is free; make room, or %s",
                   folder, vl_size(bytes * (1 + spare_share)).text, vl_size((double)free_bytes).text, advice);
}

/* Compresses a few records, spread over the data, to see what the rest will take. */
static vl_status estimate(builder *b, const numbers *shards, int64_t *records, vl_error *err)
{
    int64_t all = b->index->summary.records;
    b->cuts.count = 0;
    for (int64_t record = 0; record < all; record++)
        if (is_used(b, record) && record * TRIAL_RECORDS >= (int64_t)b->cuts.count * all)
            VL_PUSH(&b->cuts, record);
    VL_TRY(vl_pool_try(b->pool, (int64_t)b->cuts.count, try_record, b, err));

    double total = 0, largest = 0;
    for (size_t i = 0; i < shards->count; i++) {
        vl_shard_label label = vl_layout_label(&b->layout, (size_t)shards->items[i]);
        double bytes =
            raw_bytes(b, label.first, label.end) * b->stored_bytes / b->tried_bytes + 4 * PAGE_BYTES;
        total += bytes;
        largest = VL_MAX(largest, bytes);
        for (int64_t record = label.first; record < label.end; record++)
            *records += is_used(b, record);
    }
    vl_log("%s: building %zu of %zu shards, with %" PRId64 " samples, in about %s", b->options->lmdb,
           shards->count, b->layout.ends.count, *records, vl_size(total).text);
    if (b->scratch)
        VL_TRY(check_room(b->scratch, largest, "name another --cache_scratch", err));
    return check_room(b->options->lmdb, total, "lower --max_pixels, or pass --cache_pixels jpeg", err);
}

static vl_status build_shard(builder *b, size_t shard, vl_error *err)
{
    vl_shard_label label = vl_layout_label(&b->layout, shard);
    char *path = vl_shard_path(b->options->lmdb, shard);
    vl_status status = vl_shard_writer_open(path, b->scratch, &b->writer, err);
    if (status == VL_OK)
        status = for_each_batch(b, &label, write_batch, err);
    if (status == VL_OK)
        status = vl_shard_writer_publish(b->writer, &label, err);
    vl_shard_writer_close(b->writer);
    b->writer = NULL;
    free(path);
    return status;
}

static vl_status write_layout(const builder *b, vl_error *err)
{
    VL_TRY(vl_layout_write_stamps(b->options->lmdb, vl_dataset_stamps(b->dataset), err));
    return vl_layout_write(b->options->lmdb, &b->layout, b->index, err);
}

static vl_status build_shards(builder *b, const numbers *shards, bool is_new, vl_error *err)
{
    int64_t records = 0;
    if (shards->count > 0)
        VL_TRY(estimate(b, shards, &records, err));
    if (is_new)
        VL_TRY(write_layout(b, err));
    b->progress = vl_progress_start("Caching", "samples", records);
    vl_status status = VL_OK;
    for (size_t i = 0; i < shards->count && status == VL_OK; i++)
        status = build_shard(b, (size_t)shards->items[i], err);
    vl_progress_finish(b->progress);
    return status == VL_OK
               ? VL_OK
               : vl_error_advise(err, "the finished shards are kept, and the same command goes on from them");
}

static vl_status conclude(const builder *b, vl_error *err)
{
    size_t present = 0, count = b->layout.ends.count;
    for (size_t shard = 0; shard < count; shard++) {
        char *path = vl_shard_path(b->options->lmdb, shard);
        present += vl_is_file(path);
        free(path);
    }
    if (present == count)
        vl_log("%s is complete; train from it with --lmdb", b->options->lmdb);
    else
        vl_log("part %s is done; %zu of the %zu shards are left to the other parts", b->options->shard,
               count - present, count);
    if (b->faults == 0)
        return VL_OK;
    vl_error_set(err, VL_FAILED, "%" PRId64 " records could not be decoded, and are cached as bad; one is %s",
                 b->faults, b->first_fault.message);
    if (!b->index->summary.skip_bad_records)
        return vl_error_advise(err, "repair them and run this again, or train with --on_bad_record skip");
    vl_warn("%s", err->message);
    return VL_OK;
}

static vl_status build(builder *b, vl_error *err)
{
    if (b->index->summary.varies_by_epoch)
        return vl_fail(err, VL_USAGE,
                       "these samples are augmented anew in every epoch, and a cache would freeze one draw; "
                       "train without --lmdb, or turn off --random_crop, --random_flip and --rand_augment");
    double patches = 0;
    for (int64_t record = 0; record < b->index->summary.records; record++)
        patches += is_used(b, record) ? b->index->sizes[record].patches : 0;
    b->patch_bytes = (double)vl_dataset_pixel_bytes(b->dataset) / VL_MAX(patches, 1);

    VL_TRY(vl_folder_make(b->options->lmdb, err));
    b->scratch = choose_scratch(b->options);
    bool is_new = !vl_layout_exists(b->options->lmdb);
    if (is_new)
        plan_layout(b);
    else
        VL_TRY(adopt_layout(b, err));
    numbers shards = {0};
    vl_status status = find_work(b, &shards, err);
    if (status == VL_OK)
        status = build_shards(b, &shards, is_new, err);
    if (status == VL_OK && b->has_other_media)
        status = write_layout(b, err);
    free(shards.items);
    return status == VL_OK ? conclude(b, err) : status;
}

vl_status vl_cache_command(vl_settings *settings, vl_error *err)
{
    builder b = {.options = &settings->service};
    VL_TRY(read_part(&b, err));
    VL_TRY(vl_dataset_open(settings, &b.dataset, err));
    b.index = vl_dataset_index(b.dataset);
    vl_summary_log(&b.index->summary);
    b.pool = vl_pool_create((int)settings->data.threads);
    pthread_mutex_init(&b.lock, NULL);
    vl_status status = build(&b, err);
    pthread_mutex_destroy(&b.lock);
    vl_pool_destroy(b.pool);
    vl_layout_free(&b.layout);
    free(b.cuts.items);
    vl_dataset_close(b.dataset);
    return status;
}
