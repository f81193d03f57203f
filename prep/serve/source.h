/* Where a host's samples come from: the user's files, or the cache that --lmdb names. */
#pragma once

#include "prep/cache/cache.h"
#include "prep/dataset/dataset.h"

typedef struct {
    const vl_index *index;
    vl_dataset *dataset;
    vl_cache *cache;
} vl_sample_source;

vl_status vl_sample_source_open(const vl_settings *settings, vl_sample_source *source, vl_error *err);
/* As vl_dataset_prepare. */
vl_status vl_sample_source_get(const vl_sample_source *source, int64_t record, vl_draw draw,
                               vl_sample *sample, vl_error *err);
void vl_sample_source_close(vl_sample_source *source);
