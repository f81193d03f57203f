/* Whether the media files are still those that an index was built from. A start compares their stamps, which
 * costs no read. A record's media hash is compared whenever it is prepared. */
#pragma once

#include "prep/samples/draft.h"
#include "shared/base/pool.h"

typedef struct {
    /* Its size, which a copy on another host shares. */
    uint64_t loose;
    /* Its size, time and path. A bad record's files get this one, so that any repair is noticed. */
    uint64_t strict;
    uint64_t identity; /* the same for all names of one file, on this host */
} vl_stamp;

vl_stamp vl_stamp_of(const vl_records *records, const vl_data_file *file, vl_source reference);

/* Appends the stamp of a reference in the file with that number. */
void vl_stamps_append(vl_buffer *stamps, uint32_t file, const char *reference, vl_stamp stamp, bool strict);
/* Counts the files that have lost their stamps, and gives the caller the first one's path. With
 * `resized_only`, those that are gone or belong to bad records do not count. */
int64_t vl_stamps_compare(const vl_records *records, const vl_buffer *stamps, bool resized_only,
                          vl_pool *pool, char **first);

/* Of a written draft's media, and never 0: a blob's bytes, a picture's size and three samples of its bytes,
 * and a clip's size, frame count and keyframes. */
vl_status vl_media_hash(const vl_draft *draft, uint32_t *hash, vl_error *err);
