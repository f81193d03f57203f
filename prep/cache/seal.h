/* The seal that follows a shard's last LMDB page. LMDB trusts its file, and crashes on one that is cut off or
 * damaged. So the seal lists the pages that LMDB reads to find a value, with their checksum, and is checked
 * before LMDB sees the file. The values have checksums of their own. */
#pragma once

#include "shared/base/memory.h"

#include <lmdb.h>

enum { VL_CACHE_VERSION = 1 };

/* What a shard holds. */
typedef struct {
    uint64_t data_id, pixels; /* a vl_cache_pixels */
    int64_t first, end;       /* record numbers */
} vl_shard_label;

/* With no transaction open. Gives the file's size. */
vl_status vl_seal_write(MDB_env *env, const char *path, const vl_shard_label *label, int64_t *bytes,
                        vl_error *err);
vl_status vl_seal_check(int fd, const char *path, const vl_shard_label *label, vl_error *err);

/* Where in the file the bytes of a key, or the first of a value, lie. */
int64_t vl_lmdb_offset(MDB_env *env, const void *bytes);
vl_status vl_lmdb_status(int result, const char *path, vl_error *err);
