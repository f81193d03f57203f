/* Data files, and the containers that find and read their records. To add a container, write its file in
 * containers/ and list it in container.c. */
#pragma once

#include "prep/records/block_cache.h"
#include "shared/data/pack.h"
#include "shared/options/groups/data.h"

#include <jansson.h>

/* Where in its file a record lies, in the container's own terms. The index stores it. */
typedef struct {
    int64_t offset;
    uint32_t size; /* UINT32_MAX stands for any more */
    uint32_t line; /* from 1 */
} vl_record_span;

typedef void vl_span_sink(void *context, vl_record_span span);

/* The block of its file that must be decoded whole to read a record. */
typedef struct {
    int32_t number;
    int64_t bytes; /* once decoded; 0 if the record can be read alone */
} vl_block_place;

typedef struct {
    json_t *fields; /* the caller's */
    uint64_t hash;  /* of all that the record holds, also if that is malformed */
    bool is_mended; /* by vl_mend_surrogates() */
    vl_block_place block;
} vl_record;

typedef struct vl_container vl_container;

/* The last is at random too, but repeats all records as often as a count above theirs needs. */
typedef enum { VL_TAKE_RANDOM, VL_TAKE_FIRST, VL_TAKE_LAST, VL_TAKE_EXACTLY } vl_take;

/* Which of a file's usable records an epoch holds. */
typedef struct {
    double weight; /* 2.25: all of them twice, and a quarter once more, rounded up */
    int64_t count; /* if above 0, this many of them, in place of the weight */
    vl_take take;  /* which ones make a part */
} vl_file_selection;

/* For the file at `place` among `files` that give `count` records together, in equal parts. */
static inline vl_file_selection vl_select_exactly(int64_t count, size_t place, size_t files)
{
    return (vl_file_selection){0, count / (int64_t)files + (place < (size_t)count % files), VL_TAKE_EXACTLY};
}

typedef struct {
    char *path, *media_folder;
    vl_split split;
    vl_file_selection selection;
    uint32_t data_set; /* its number, in a format that has several; --max_samples counts in each */
    bool is_companion; /* has no records, but decides what they are: a list of files, or results to join */

    char *unpacked; /* the path of the copy that is read in a compressed file's place, or NULL */
    int fd;         /* -1 if it is opened for each read */
    int64_t start,
        end; /* of its UTF-8 text in `fd`: past a byte order mark, and perhaps in a converted copy */
    const vl_container *container;
    void *state;            /* the container's */
    vl_block_cache *blocks; /* borrowed; set it before opening the file */
    uint32_t folder_number; /* stands for `media_folder` on any host */
} vl_data_file;

/* `open`, `close` and `arrange` may be NULL. All but the first two are safe from any thread. */
struct vl_container {
    const char *name;
    bool is_binary; /* and not text, whose encoding is found first */
    /* `head` is the start of the content, with a NUL after it. */
    bool (*probe)(const vl_data_file *file, const char *head, size_t size);
    /* May set the file's `state`, which `close` gets even after a failure. Messages name the file. */
    vl_status (*open)(vl_data_file *file, vl_error *err);
    void (*close)(void *state);
    /* Gives the records' spans in their order. Messages name the file. */
    vl_status (*scan)(const vl_data_file *file, vl_span_sink *sink, void *context, vl_error *err);
    /* VL_BAD_DATA is the record's fault, not the file's. Messages do not name the place. */
    vl_status (*read)(const vl_data_file *file, vl_record_span span, vl_record *record, vl_error *err);
    /* Brings the fields into the readers' forms, once --columns has renamed them. */
    void (*arrange)(json_t *fields);
    /* As "train.jsonl:912". `record` is its number in the data set. */
    char *(*place)(const vl_data_file *file, vl_record_span span, int64_t record);
};

extern const vl_container vl_json_array_container, vl_json_lines_container, vl_csv_container,
    vl_tar_container, vl_parquet_container, vl_folder_container;

/* Owns its files. Start from {0}. */
typedef VL_LIST(vl_data_file) vl_data_files;

/* Adds a file with the weight 1, and returns it for changes until the next call. Relative media paths start
 * at `media_folder`, or beside the file if that is NULL. Those of a folder of media start in it. */
vl_data_file *vl_data_files_add(vl_data_files *files, const char *path, const char *media_folder,
                                vl_split split);
void vl_data_files_free(vl_data_files *files);

/* Unpacks the file if need be. Finds the encoding, and the container unless it is set. With `hold`, the file
 * stays open, so that renaming or deleting it harms no run. */
vl_status vl_data_file_open(vl_data_file *file, const vl_data_options *options, bool hold, vl_error *err);
/* Safe from any thread. A file that has gone or shrunk gives VL_FAILED, since that is no record's fault. */
vl_status vl_data_file_read(const vl_data_file *file, void *bytes, size_t size, int64_t offset,
                            vl_error *err);
/* A descriptor of the content, which the caller closes. It fails as the last does. */
vl_status vl_data_file_descriptor(const vl_data_file *file, int *fd, vl_error *err);

/* For probes: whether the file's name has this extension, and its content does not look like JSON. */
bool vl_data_file_claims(const vl_data_file *file, const char *head, const char *extension);
