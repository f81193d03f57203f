/* Data files, and the text of their records. */
#pragma once

#include "prep/records/scanner.h"
#include "shared/data/pack.h"

typedef enum { VL_TAKE_RANDOM, VL_TAKE_FIRST, VL_TAKE_LAST } vl_take;

/* Which of a file's usable records an epoch holds. */
typedef struct {
    double weight; /* 2.25: all of them twice, and a quarter once more, rounded up */
    int64_t count; /* if above 0, this many of them, in place of the weight */
    vl_take take;  /* which ones make a part */
} vl_selection;

typedef struct {
    char *path, *media_folder;
    vl_split split;
    vl_selection selection;
    bool is_companion; /* has no records, but decides what they are: a list of files, or results to join */

    int fd; /* -1 if it is opened for each read */
    int64_t start,
        end; /* of its UTF-8 text in `fd`: past a byte order mark, and perhaps in a converted copy */
    vl_layout layout;
    uint32_t folder_number; /* stands for `media_folder` on any host */
} vl_data_file;

/* Owns its files. Start from {0}. */
typedef struct {
    vl_data_file *items;
    size_t count, capacity;
} vl_data_files;

/* Adds a file with the weight 1, and returns it for changes until the next call. Relative media paths start
 * at `media_folder`, or beside the file if that is NULL. */
vl_data_file *vl_data_files_add(vl_data_files *files, const char *path, const char *media_folder,
                                vl_split split);
void vl_data_files_free(vl_data_files *files);

/* Finds the encoding, and the layout unless it is set. With `hold`, the file stays open, so that renaming
 * or deleting it harms no run. */
vl_status vl_data_file_open(vl_data_file *file, bool hold, vl_error *err);
vl_status vl_data_file_scan(const vl_data_file *file, vl_span_sink *sink, void *context, vl_error *err);
/* Replaces the buffer's content. Safe from any thread. VL_BAD_DATA is the record's fault, not the file's. */
vl_status vl_data_file_read(const vl_data_file *file, vl_span span, vl_buffer *text, vl_error *err);

/* "train.jsonl:912". An array may be all on one line, so there it is "train.json:1 (record 7)". */
char *vl_data_file_place(const vl_data_file *file, vl_span span, int64_t record);
