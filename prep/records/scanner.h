/* Finds the records of a JSON array or of JSON lines in bytes that arrive piece by piece. It keeps no text
 * and parses no record, so a malformed line is one bad record and spoils no other. */
#pragma once

#include "shared/base/memory.h"

typedef struct {
    int64_t offset;
    uint32_t size; /* UINT32_MAX stands for any more */
    uint32_t line; /* from 1 */
} vl_span;

typedef void vl_span_sink(void *context, vl_span span);

typedef enum { VL_LAYOUT_UNKNOWN, VL_LAYOUT_LINES, VL_LAYOUT_ARRAY } vl_layout;

/* Set the first four fields and zero the rest. */
typedef struct {
    vl_span_sink *sink;
    void *context;
    vl_layout layout; /* if unknown, a first '[' means an array */
    int64_t offset;   /* of the next byte */

    int state;
    int64_t newlines, depth;
    int64_t record_offset, record_line;
} vl_scanner;

/* These fail only for an array whose records cannot be told apart. `newlines` + 1 is then the line. */
vl_status vl_scanner_feed(vl_scanner *scanner, const char *bytes, size_t size, vl_error *err);
vl_status vl_scanner_finish(vl_scanner *scanner, vl_error *err);
