/* From the names and patterns in --data_path to files: which of a folder's files are its data, wherever the
 * folder lies. */
#pragma once

#include "shared/data/pack.h"

/* Owns its list. Start from {0}. */
typedef struct {
    vl_strings names;
    bool are_media;       /* the folder has no data files, so each picture or clip is a record */
    size_t left_out;      /* files that their names give to another split */
    size_t beside_tables; /* data files that an imagefolder's tables go before */
} vl_listing;

/* `names` are relative to the folder, and sorted. */
void vl_listing_choose(const vl_strings *names, vl_split split, vl_listing *listing);
/* The same for a folder on this host, with all that lies below it. */
vl_status vl_listing_in_folder(const char *folder, vl_split split, vl_listing *listing, vl_error *err);

/* By its extension, before any of compression: ".csv" for "a.csv.gz". */
bool vl_has_data_extension(const char *name, const char *extension);
bool vl_names_data(const char *name);
bool vl_names_metadata(const char *name); /* an imagefolder's table */
bool vl_names_media(const char *name);
/* By the extension, in any case. A bare extension such as "jpg" counts. */
bool vl_names_a_picture(const char *name);
bool vl_names_a_clip(const char *name);

/* Whether the first `size` characters are just a split's name, such as "train". */
bool vl_is_split_name(const char *name, size_t size);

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
