/* Rows and cells of separated text, through libcsv. */
#pragma once

#include "prep/records/container.h"

typedef struct {
    char separator;
    bool is_padded; /* spaces around a cell are no part of it */
} vl_csv_dialect;

typedef struct {
    vl_record_span span;
    size_t cells, filled; /* the latter: those that are not blank */
} vl_csv_row;

/* Returns whether to go on. */
typedef bool vl_csv_row_sink(void *context, const vl_csv_row *row);

/* Gives the rows that are not all blank. Messages name the file and the line. */
vl_status vl_csv_scan(const vl_data_file *file, vl_csv_dialect dialect, vl_csv_row_sink *sink, void *context,
                      vl_error *err);

/* One row's cells, as an array of strings that the caller releases even on failure. */
vl_status vl_csv_cells(const char *text, size_t size, vl_csv_dialect dialect, json_t **cells, vl_error *err);
