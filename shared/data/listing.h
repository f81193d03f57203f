/* Which of a folder's files are its data, wherever the folder lies. */
#pragma once

#include "shared/data/pack.h"

/* Owns its list. Start from {0}. */
typedef struct {
    vl_strings names;
    bool are_media;  /* the folder has no data files, so each picture or clip is a record */
    size_t left_out; /* files that their names give to another split */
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

/* Whether the first `size` characters are just a split's name, such as "train". */
bool vl_is_split_name(const char *name, size_t size);
