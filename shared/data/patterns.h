/* From the names and patterns in --data_path to files. */
#pragma once

#include "shared/data/listing.h"

/* Appends `pattern` itself if a file has that name, and else the files that match it, in sorted order.
 * Patterns are the shell's: * ? [a-c] {a,b} {00..15}. No match is an error. A folder stands for its shards of
 * the split, or for itself if it holds only media. `left_out` counts those of other splits. */
vl_status vl_pattern_expand(const char *pattern, vl_split split, vl_strings *paths, size_t *left_out,
                            vl_error *err);

/* Appends the pattern once for each number of its first range, such as {00..15}; or as it is. */
void vl_pattern_unroll(const char *pattern, vl_strings *patterns);

/* Appends the chosen shards' paths, or the folder's own. `place` names it in the error that it has no data.
 */
vl_status vl_listing_add_paths(const vl_listing *listing, const char *folder, const char *place,
                               vl_strings *paths, vl_error *err);
