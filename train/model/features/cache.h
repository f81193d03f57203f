/* A tower that stands before a frozen one. It reads a medium's features from the disk if they are there, and
 * runs the other tower on the rest of the batch. */
#pragma once

#include "train/model/features/files.h"
#include "train/model/towers/tower.h"

typedef struct vl_feature_cache vl_feature_cache;

/* Puts itself in the place of `*tower`. `config` must outlive it. */
vl_feature_cache *vl_feature_cache_create(vl_tower **tower, const vl_model_config *config);
/* Writes what is still on its way, so the kernels must be there. NULL is fine. */
void vl_feature_cache_destroy(vl_feature_cache *cache);

/* Before a rehearsal that measures the stage. */
void vl_feature_cache_plan_for(vl_feature_cache *cache, vl_dtype dtype);
/* Before the first pass. `identity` is a hash of all that decides the features, beside the pixels. */
vl_status vl_feature_cache_open(vl_feature_cache *cache, const vl_kernels *k, const vl_feature_place *place,
                                uint64_t identity, vl_pack_limits limits, vl_error *err);

typedef struct {
    int64_t media, reused;
} vl_feature_counts;

vl_feature_counts vl_feature_cache_counts(const vl_feature_cache *cache);
