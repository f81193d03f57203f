/* Stamps tell whether the media files are still those that an index was built from. */
#pragma once

#include "prep/records/records.h"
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
/* Whether every file still has its stamp. */
bool vl_stamps_hold(const vl_records *records, const vl_buffer *stamps, vl_pool *pool);
