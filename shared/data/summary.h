/* A summary: what a trainer must know about the data before step 1. The handshake and the cache carry it. */
#pragma once

#include "shared/data/fingerprint.h"
#include "shared/data/pack.h"
#include "shared/data/task.h"
#include "shared/data/tiling.h"
#include "shared/options/settings.h"

typedef struct {
    int64_t samples;                /* in one epoch; a record of a weighted mix counts each time it appears */
    int64_t tokens, labels;         /* in one epoch */
    vl_pack_limits median, largest; /* field by field, with `samples` 1 */
} vl_split_summary;

typedef enum { VL_SKIP_BAD, VL_SKIP_TOO_LONG, VL_SKIP_BY_FORMAT } vl_skip_kind;

/* A record that the index leaves out. */
typedef struct {
    int64_t record;
    char *place, *cause;
    vl_skip_kind kind;
} vl_skipped;

typedef struct {
    int64_t min, max;
} vl_pixel_range;

/* A cause ends with this and a path, if the record's media lack their whole folder. */
#define VL_MISSING_FOLDER "this folder is gone or empty: "
const char *vl_cause_missing_folder(const char *cause); /* that path, or NULL */

enum { VL_MAX_LISTED_SKIPS = 100000 };

/* Owns everything it points to. */
typedef struct {
    vl_fingerprint fingerprint;
    /* Of the records' sizes and the splits. Hosts must agree on it, or they would plan different packs.
     * A checkpoint must not insist on it: repairing a picture changes it. */
    uint64_t plan_hash;
    char *media_digest; /* see media_digest.h; hosts must agree on it too */
    vl_strings files;   /* names without folders, to say whose data this is */
    vl_strings folders; /* likewise, of the folders and hub data sets that the flags name */
    int64_t records;    /* in those files, skipped ones too; they are numbered from 0 */
    vl_split_summary splits[VL_SPLITS];
    bool has_images, has_videos;
    bool varies_by_epoch; /* training samples are augmented at random, so a cache must not hold them */

    int64_t skipped_count;
    VL_LIST(vl_skipped) skipped; /* the first VL_MAX_LISTED_SKIPS of them */
    int64_t bad_count;           /* those among them that are bad */
    int64_t overlong_count;      /* those that are too long */
    bool skip_bad_records;       /* --on_bad_record, which also governs samples that arrive with a fault */
    int64_t max_bad_records;     /* the cap on `bad_count` plus the records that arrive with a fault */

    int task;              /* a row of vl_tasks */
    vl_strings classes;    /* names by class number; none for a regression, or a task without targets */
    int64_t *class_counts; /* training samples of each class */

    /* The Jinja template that serves samples as they are written, and its --chat_template_kwargs. Both may be
     * NULL. */
    char *chat_template, *chat_template_kwargs;

    vl_strings added_tokens; /* those of --additional_special_tokens that the tokenizer lacked, by id */
    int32_t vocabulary;      /* the tokenizer's entries, with those */

    vl_pixel_range image_pixels, video_pixels; /* in force, per image and per frame; Qwen3-VL's, per clip */
    char *pixel_source;                        /* "preprocessor_config.json", "--max_pixels" */
    vl_tiling_config tiling; /* in force; where it has a longest edge, it replaces those limits */
    vl_strings notes, warnings;
} vl_summary;

/* The records, the pixel limits and their source, median and largest tokens, and the warnings. */
void vl_summary_log(const vl_summary *summary);
void vl_summary_log_split(const vl_summary *summary, vl_split split); /* for a use that trains nothing */

/* Fails, with both values, if a data flag that the user gave differs from what the data was prepared
 * with. Data files are compared by content where this host has them, and else by name. */
vl_status vl_summary_check_flags(const vl_summary *summary, const vl_settings *settings, vl_error *err);

/* Notes the folders and hub data sets among the values of --data_path or --eval_path. */
void vl_summary_add_folders(vl_summary *summary, const vl_strings *patterns);

/* Sets `skip_bad_records` and `max_bad_records` as the options ask. */
void vl_summary_set_policy(vl_summary *summary, const vl_data_options *options);
/* For a host's or a cache's summary: replaces only those of the two whose origin is `least` or above. */
void vl_summary_override_policy(vl_summary *summary, const vl_settings *settings, vl_option_origin least);
/* Fails unless that policy lets a record with a fault be skipped, after `earlier` others. */
vl_status vl_summary_admit_fault(const vl_summary *summary, const char *place, const char *cause,
                                 int64_t earlier, vl_error *err);

int vl_skipped_compare(const void *first, const void *second); /* by record, for qsort() */
const vl_skipped *vl_summary_find_skipped(const vl_summary *summary, int64_t record); /* NULL if not listed */
/* A record that lacks the same folder as another, or NULL. */
const vl_skipped *vl_summary_find_missing_folder(const vl_summary *summary);

/* Appends one line of skipped.jsonl. */
void vl_skipped_append_line(const vl_skipped *skipped, vl_buffer *out);

/* As JSON with a version. The reader checks types and ranges, since the text may come off the wire. */
void vl_summary_write(const vl_summary *summary, vl_buffer *out);
vl_status vl_summary_read(const char *text, size_t size, vl_summary *out, vl_error *err);
void vl_summary_free(vl_summary *summary); /* and zeroes it */
