/* All records of a data set's files, numbered from 0, and the way from a number to a conversation. */
#pragma once

#include "prep/records/reader.h"

#include <stdatomic.h>

typedef struct {
    vl_record_span span;
    uint32_t file;
    uint32_t hash; /* to notice a file that changes under a run */
} vl_record_location;

typedef struct {
    const vl_data_options *options;
    const vl_reader *reader;
    void *state;                      /* the reader's */
    json_t *columns;                  /* or NULL */
    atomic_uint_fast64_t columns_met; /* by first readings, as vl_columns_apply() gives them */
    vl_data_files files;
    vl_block_cache *blocks;
    VL_LIST(vl_record_location) locations; /* from vl_records_find(), or from a stored index */
} vl_records;

/* The first only lists the files, and the second also opens them. Call vl_records_close() even if they fail.
 */
vl_status vl_records_list(const vl_data_options *options, vl_records *records, vl_error *err);
vl_status vl_records_open(const vl_data_options *options, vl_records *records, vl_error *err);
void vl_records_close(vl_records *records);

/* Scans the files and fills `locations`, but for their hashes, with up to --max_samples of each split. */
vl_status vl_records_find(vl_records *records, vl_error *err);

/* Both fill a conversation that the caller frees even on failure, and are safe from any thread. The first
 * is for a record's first reading, and notes its hash. It also says where its block is. */
vl_status vl_records_read_first(vl_records *records, int64_t record, vl_conversation *conversation,
                                vl_block_place *block, vl_error *err);
vl_status vl_records_read(const vl_records *records, int64_t record, vl_conversation *conversation,
                          vl_error *err);

/* How much of the files' blocks is shuffled together. Twice as much stays decoded, as windows overlap in
 * time. */
int64_t vl_shuffle_window_bytes(const vl_data_options *options);

const vl_data_file *vl_records_file(const vl_records *records, int64_t record);
char *vl_records_place(const vl_records *records, int64_t record);
