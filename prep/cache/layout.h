/* A cache's folder: `index`, `cache.json`, which says which records each shard holds, the shards, and
 * `stamps`, with the sizes of the media files. */
#pragma once

#include "prep/cache/seal.h"
#include "prep/index/index.h"

typedef struct {
    uint64_t data_id;
    vl_cache_pixels pixels;
    VL_LIST(int64_t) ends; /* the record after each shard's last; the first shard starts at 0 */
} vl_cache_layout;

bool vl_layout_exists(const char *folder);
vl_status vl_layout_write(const char *folder, const vl_cache_layout *layout, const vl_index *index,
                          vl_error *err);
/* Fails unless the two files belong together. After a failure there is nothing to free. */
vl_status vl_layout_read(const char *folder, vl_cache_layout *layout, vl_index *index, vl_error *err);
vl_status vl_layout_write_stamps(const char *folder, const vl_buffer *stamps, vl_error *err);
vl_status vl_layout_read_stamps(const char *folder, vl_buffer *stamps, vl_error *err);
void vl_layout_free(vl_cache_layout *layout);

vl_shard_label vl_layout_label(const vl_cache_layout *layout, size_t shard);
size_t vl_layout_shard_of(const vl_cache_layout *layout, int64_t record);
char *vl_shard_path(const char *folder, size_t shard);
