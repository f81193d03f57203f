/* One sample as the cache stores it: see proto/cache.proto. Safe from any thread. */
#pragma once

#include "shared/data/sample.h"
#include "shared/options/groups/service.h"

/* Appends the stored form. Raw pixels are compressed, without loss, where that pays. */
vl_status vl_entry_write(const vl_sample *sample, vl_cache_pixels pixels, vl_buffer *out, vl_error *err);

/* Where an entry lies. */
typedef struct {
    int fd;
    const char *path;
    int64_t offset, size;
} vl_entry_place;

/* Checks every byte. Damage is VL_FAILED, and a fault of the disk is VL_IO. After either, nothing is to free.
 */
vl_status vl_entry_read(vl_entry_place place, int64_t record, vl_sample *sample, vl_error *err);
