/* Data files that may lie in S3. */
#pragma once

#include "shared/options/groups/data.h"

/* As vl_pattern_expand(). The files of s3://bucket/pattern, where * also crosses /, are first copied to the
 * user's cache folder, or to --index_dir; a file that is there already is not fetched again. */
vl_status vl_data_paths(const vl_data_options *options, const char *pattern, vl_strings *paths,
                        vl_error *err);
