#include "prep/dataset/indexing/stamps.h"

#include "prep/image/source.h"
#include "shared/base/random.h"

#include <stdatomic.h>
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
    uint64_t name = XXH3_64bits(location, strlen(location));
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
    const char **items;
    size_t count, capacity;
    atomic_bool stale;
} comparison;

static void compare_stamp(void *context, int64_t item, int worker)
{
    (void)worker;
    comparison *work = context;
    stored_head head;
    memcpy(&head, work->items[item], sizeof head);
    if (work->stale || head.file >= work->records->files.count) {
        work->stale = true;
        return;
    }
    vl_stamp now = vl_stamp_of(work->records, &work->records->files.items[head.file],
                               (vl_source){work->items[item] + sizeof head});
    if (head.stamp != (head.is_strict ? now.strict : now.loose))
        work->stale = true;
}

bool vl_stamps_hold(const vl_records *records, const vl_buffer *stamps, vl_pool *pool)
{
    comparison work = {records};
    for (size_t at = 0; at + sizeof(stored_head) < stamps->size;) {
        VL_PUSH(&work, stamps->data + at);
        at += sizeof(stored_head) + strlen(stamps->data + at + sizeof(stored_head)) + 1;
    }
    vl_pool_run(pool, (int64_t)work.count, compare_stamp, &work);
    free((void *)work.items);
    return !work.stale;
}
