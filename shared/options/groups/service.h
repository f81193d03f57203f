/* Options for serving packs, for reaching the hosts that serve them, and for the cache. */
#pragma once

#include "shared/options/groups/option.h"

typedef enum { VL_RAW_PIXELS, VL_JPEG_PIXELS } vl_cache_pixels;

typedef struct {
    vl_strings prep;
    double prep_timeout, prep_silence;
    int64_t prefetch_mib;

    char *bind;
    char *keys;
    bool insecure;
    char *decode_log;
    int64_t parent_fd, flags_fd;

    char *lmdb;
    char *shard;
    vl_cache_pixels cache_pixels;
    double cache_file_mib;
    char *cache_scratch;
} vl_service_options;

extern const vl_option_group vl_service_group;
