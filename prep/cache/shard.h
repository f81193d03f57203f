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

void vl_shard_key(int64_t record, uint8_t key[8]);
