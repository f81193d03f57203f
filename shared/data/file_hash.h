/* The hash of a data file's whole content. That of a large file is remembered in the folder of the indexes,
 * by the file's inode, size and times, so that only the first start reads it. */
#pragma once

#include "shared/base/memory.h"

/* Seeded by `hash`. `index_dir` is NULL for the usual one. */
vl_status vl_data_file_hash(const char *path, const char *index_dir, uint64_t *hash, vl_error *err);

char *vl_index_folder(const char *index_dir); /* the caller's */
