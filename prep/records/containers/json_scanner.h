/* Finds the records of a JSON array or of JSON lines in bytes that arrive piece by piece. It keeps no text
 * and parses no record, so a malformed line is one bad record and spoils no other. */
#pragma once

#include "prep/records/container.h"

/* Set the first four fields and zero the rest. */
typedef struct {
    vl_span_sink *sink;
    void *context;
    bool is_array;
    int64_t offset; /* of the next byte */

    int state;
    int64_t newlines, depth;
    int64_t record_offset, record_line;
} vl_json_scanner;

/* These fail only for an array whose records cannot be told apart. `newlines` + 1 is then the line. */
vl_status vl_json_scanner_feed(vl_json_scanner *scanner, const char *bytes, size_t size, vl_error *err);
vl_status vl_json_scanner_finish(vl_json_scanner *scanner, vl_error *err);
