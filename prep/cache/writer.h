/* Writes one shard. It appears at its path whole and sealed, or not at all. */
#pragma once

#include "prep/cache/seal.h"

typedef struct vl_shard_writer vl_shard_writer;

typedef struct {
    int64_t record;
    vl_buffer bytes;
} vl_entry;

/* With a `scratch` folder, LMDB works there and the sealed file is copied. */
vl_status vl_shard_writer_open(const char *path, const char *scratch, vl_shard_writer **out, vl_error *err);
/* One transaction. Safe from any thread. */
vl_status vl_shard_writer_put(vl_shard_writer *writer, const vl_entry *entries, size_t count, vl_error *err);
vl_status vl_shard_writer_publish(vl_shard_writer *writer, const vl_shard_label *label, vl_error *err);
void vl_shard_writer_close(vl_shard_writer *writer); /* NULL is fine */

/* Removes what killed builders left of the shard at `path`, but not what another is writing now. */
void vl_remove_abandoned_shard(const char *path);
