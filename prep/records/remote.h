/* Data files that may lie in S3 or on the Hugging Face hub. */
#pragma once

#include "shared/data/pack.h"
#include "shared/options/groups/data.h"

/* As vl_pattern_expand(). The files of s3://bucket/pattern, where * also crosses /, are first copied to the
 * folder below, and those of hf://datasets/owner/name/pattern to the hub's cache. A file that is there
 * already is not fetched again. */
vl_status vl_data_paths(const vl_data_options *options, const char *pattern, vl_split split,
                        vl_strings *paths, vl_error *err);

/* Where copies of data files are kept: in the user's cache folder, or in --index_dir. The caller frees it. */
char *vl_data_copies_folder(const vl_data_options *options);
