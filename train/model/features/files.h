/* The folder of --feature_cache. A medium's features are the file XX/KEY.features: a checksum, and then the
 * rows. Files appear whole, so any number of processes may share the folder. */
#pragma once

#include "shared/base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t high, low;
} vl_feature_key;

typedef struct {
    const char *folder;
    int64_t limit;   /* bytes; 0 means half of what the folder has and its disk has free */
    int rank, ranks; /* each rank answers for an equal share of the limit */
} vl_feature_place;

typedef struct vl_feature_files vl_feature_files;

/* Makes the folder, and cuts it to the limit. */
vl_status vl_feature_files_open(const vl_feature_place *place, vl_feature_files **out, vl_error *err);
void vl_feature_files_close(vl_feature_files *files); /* NULL is fine */

/* From any thread. False if there is no such file, or if it was damaged and has been removed. */
bool vl_feature_files_read(vl_feature_files *files, vl_feature_key key, void *rows, size_t size);
/* From one thread at a time. For room it removes files that have not been used since the folder was opened,
 * the least recently used first. When none is left, or writing fails, it says so and adds no more. */
void vl_feature_files_write(vl_feature_files *files, vl_feature_key key, const void *rows, size_t size);
bool vl_feature_files_full(const vl_feature_files *files); /* from any thread */
