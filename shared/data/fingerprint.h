/* A fingerprint: all that decides what the samples are, as named fields, so that a mismatch can be named.
 * It holds no mount path, modification time or program version. */
#pragma once

#include "shared/data/pack.h"
#include "shared/options/settings.h"

typedef struct {
    char *name, *value; /* a field that stands for a flag has the flag's name */
} vl_fingerprint_field;

/* Owns its fields. Start from {0}. */
typedef VL_LIST(vl_fingerprint_field) vl_fingerprint;

/* Adds the field, or replaces its value. */
void vl_fingerprint_set(vl_fingerprint *fingerprint, const char *name, const char *format, ...) VL_PRINTF(3);
const char *vl_fingerprint_get(const vl_fingerprint *fingerprint, const char *name); /* NULL if absent */

/* Adds the data options that shape samples and are neither zero nor empty, but not the files. */
void vl_fingerprint_add_options(vl_fingerprint *fingerprint, const vl_settings *settings);
/* Adds the tuning and training options that pass the filter. */
void vl_fingerprint_add_training_options(vl_fingerprint *fingerprint, const vl_settings *settings,
                                         vl_option_filter filter);
/* Adds a field for the content of these files. */
vl_status vl_fingerprint_add_files(vl_fingerprint *fingerprint, const char *name, const vl_strings *paths,
                                   vl_split split, const char *index_dir, vl_error *err);

/* Fails with every difference, as "max_pixels is 200000 in the checkpoint but 50176 here". The two
 * `where` phrases are the "in the checkpoint" and "here" of that sentence. */
vl_status vl_fingerprint_compare(const vl_fingerprint *first, const char *first_where,
                                 const vl_fingerprint *second, const char *second_where, vl_error *err);

json_t *vl_fingerprint_to_json(const vl_fingerprint *fingerprint); /* an object of strings */
vl_status vl_fingerprint_from_json(json_t *json, vl_fingerprint *out, vl_error *err);
void vl_fingerprint_free(vl_fingerprint *fingerprint);

/* The hash of a data file's whole content. That of a large file is remembered in the folder of the indexes,
 * by the file's inode, size and times, so that only the first start reads it. Seeded by `hash`. `index_dir`
 * is NULL for the usual one. */
vl_status vl_data_file_hash(const char *path, const char *index_dir, uint64_t *hash, vl_error *err);

char *vl_index_folder(const char *index_dir); /* the caller's */
