#include "prep/dataset/indexing/stamps.h"

#include "prep/image/source.h"
#include "shared/base/random.h"
#include "shared/files/files.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <xxhash.h>

/* The reference follows, with its NUL. */
typedef struct {
    uint64_t stamp;
    uint32_t file, is_strict;
} stored_head;

vl_stamp vl_stamp_of(const vl_records *records, const vl_data_file *file, vl_source reference)
{
    vl_source source = vl_reader_locate(records->reader, file, reference);
    const char *location = source.location;
    uint64_t name =
        source.bytes ? XXH3_64bits(source.bytes, source.size) : XXH3_64bits(location, strlen(location));
    vl_stamp stamp = {UINT64_MAX, name, name};
    struct stat facts;
    if (vl_source_kind_of(source) == VL_SOURCE_HTTP && records->options->allow_http) {
        stamp.strict = vl_random(name, (uint64_t)time(NULL)); /* a download that failed is tried again */
    } else if (vl_source_kind_of(source) == VL_SOURCE_FILE && stat(location, &facts) == 0) {
        stamp.loose = (uint64_t)facts.st_size;
        stamp.strict = vl_random(vl_random(vl_random(name, stamp.loose), (uint64_t)facts.st_ctim.tv_sec),
                                 (uint64_t)facts.st_ctim.tv_nsec);
        stamp.identity = vl_random(vl_random(0, facts.st_dev), facts.st_ino);
    }
    free((void *)location);
    return stamp;
}

void vl_stamps_append(vl_buffer *stamps, uint32_t file, const char *reference, vl_stamp stamp, bool strict)
{
    vl_buffer_append(stamps, &(stored_head){strict ? stamp.strict : stamp.loose, file, strict},
                     sizeof(stored_head));
    vl_buffer_append(stamps, reference, strlen(reference) + 1);
}

typedef struct {
    const vl_records *records;
    bool resized_only;
    const char **items; /* a stamp that holds is set to NULL */
    size_t count, capacity;
} comparison;

static void compare_stamp(void *context, int64_t item, int worker)
{
    (void)worker;
    comparison *work = context;
    stored_head head;
    memcpy(&head, work->items[item], sizeof head);
    if (head.file < work->records->files.count) {
        vl_stamp now = vl_stamp_of(work->records, &work->records->files.items[head.file],
                                   (vl_source){work->items[item] + sizeof head});
        if (head.stamp != (head.is_strict ? now.strict : now.loose) &&
            !(work->resized_only && (head.is_strict || now.loose == UINT64_MAX)))
            return;
    }
    work->items[item] = NULL;
}

static char *stamped_name(const vl_records *records, const char *stamp)
{
    stored_head head;
    memcpy(&head, stamp, sizeof head);
    vl_source source =
        vl_reader_locate(records->reader, &records->files.items[head.file], (vl_source){stamp + sizeof head});
    char *name = vl_copy_text(vl_source_name(source.location).text);
    free((void *)source.location);
    return name;
}

int64_t vl_stamps_compare(const vl_records *records, const vl_buffer *stamps, bool resized_only,
                          vl_pool *pool, char **first)
{
    comparison work = {records, resized_only};
    for (size_t at = 0; at + sizeof(stored_head) < stamps->size;) {
        VL_PUSH(&work, stamps->data + at);
        at += sizeof(stored_head) + strlen(stamps->data + at + sizeof(stored_head)) + 1;
    }
    vl_pool_run(pool, (int64_t)work.count, compare_stamp, &work);
    int64_t changed = 0;
    for (size_t i = 0; i < work.count; i++)
        if (work.items[i] && changed++ == 0)
            *first = stamped_name(records, work.items[i]);
    free((void *)work.items);
    return changed;
}

/* Hashes */

/* Two encodings of other frames hardly agree in where their keyframes lie and in how long those are. */
static vl_status hash_clip(const char *path, const vl_timeline *timeline, uint64_t *hash, vl_error *err)
{
    struct stat facts;
    if (stat(path, &facts) != 0)
        return vl_fail_errno(err, "open", path);
    *hash = XXH3_64bits_withSeed(
        timeline->keys, (size_t)timeline->key_count * sizeof *timeline->keys,
        vl_random(vl_random(*hash, (uint64_t)facts.st_size), (uint64_t)timeline->frame_count));
    return VL_OK;
}

static vl_status hash_source(const vl_medium_origin *origin, vl_source source, uint64_t *hash, vl_error *err)
{
    enum { WINDOW_BYTES = 16 * VL_KIB };
    if (source.bytes)
        *hash = XXH3_64bits_withSeed(source.bytes, source.size, *hash);
    if (vl_source_kind_of(source) != VL_SOURCE_FILE)
        return VL_OK;
    if (origin->timeline.frame_count)
        return hash_clip(source.location, &origin->timeline, hash, err);
    if (!origin->file.size)
        return vl_file_sampled_hash(source.location, WINDOW_BYTES, hash, err);
    *hash = vl_sampled_hash(origin->file.data, origin->file.size, WINDOW_BYTES, *hash);
    return VL_OK;
}

vl_status vl_media_hash(const vl_draft *draft, uint32_t *hash, vl_error *err)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < draft->conversation.media.count; i++)
        for (size_t k = 0; k < draft->origins[i].sources.count; k++)
            VL_TRY(hash_source(&draft->origins[i], draft->origins[i].sources.items[k], &sum, err));
    *hash = (uint32_t)sum | 1;
    return VL_OK;
}
