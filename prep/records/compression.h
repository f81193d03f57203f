/* gzip and zstd. Neither can be read from the middle, so a compressed file is unpacked once. */
#pragma once

#include "shared/base/memory.h"

/* Data that grows more than this is taken for a decompression bomb. Text and pictures come nowhere near. */
static inline int64_t vl_most_unpacked_bytes(int64_t packed_bytes)
{
    enum { ALLOWANCE = 256 * VL_MIB, RATIO = 200 };
    return ALLOWANCE + RATIO * packed_bytes;
}

bool vl_is_compressed(const char *head, size_t size);

/* Gives the path of an unpacked copy in `folder`, which is made unless it is there. It replaces the copy of
 * any earlier content of that file. */
vl_status vl_unpack_file(const char *path, const char *folder, const char *index_dir, char **copy,
                         vl_error *err);

/* Appends to `out`. The message names no place. */
vl_status vl_unpack(const char *bytes, size_t size, size_t max_bytes, vl_buffer *out, vl_error *err);
