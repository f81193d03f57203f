/* A shard: one LMDB file with the entries of a run of records, keyed by record number. It is written once, on
 * a local disk, and sealed. After that it never changes and is read without locks, so it may lie on any file
 * system. */
#pragma once

#include "prep/cache/seal.h"
#include "shared/data/sample.h"

typedef struct vl_shard vl_shard;

/* A process may have a shard open only once at a time. */
vl_status vl_shard_open(const char *path, const vl_shard_label *label, vl_shard **out, vl_error *err);
/* Safe from any thread; no transaction outlives the call. Fails as vl_entry_read does. */
vl_status vl_shard_get(const vl_shard *shard, int64_t record, vl_sample *sample, vl_error *err);
void vl_shard_close(vl_shard *shard); /* NULL is fine */

/* A shard that is being written appears at its path whole and sealed, or not at all. */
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
