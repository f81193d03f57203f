/* A JSON array, and JSON lines. A span is a record's bytes, and the line on which they start. */
#include "prep/records/containers/json_scanner.h"
#include "prep/records/fields.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { PIECE_BYTES = 256 * VL_KIB };

static bool opens_an_array(const vl_data_file *file, const char *head, size_t size)
{
    size_t blank = strspn(head, " \t\r\n");
    char first = head[blank];
    vl_error ignored; /* the scan meets it again */
    for (int64_t at = file->start + (int64_t)size; blank == size && at < file->end; at++)
        if (vl_data_file_read(file, &first, 1, at, &ignored) != VL_OK || !strchr(" \t\r\n", first))
            break;
    return first == '[';
}

static bool is_anything(const vl_data_file *file, const char *head, size_t size)
{
    (void)file, (void)head, (void)size;
    return true;
}

static vl_status scan(const vl_data_file *file, vl_span_sink *sink, void *context, vl_error *err)
{
    vl_json_scanner scanner = {sink, context, file->container == &vl_json_array_container, file->start};
    char *piece = vl_allocate_raw(PIECE_BYTES, 1);
    vl_status status = VL_OK;
    while (status == VL_OK && scanner.offset < file->end) {
        size_t size = (size_t)VL_MIN(file->end - scanner.offset, PIECE_BYTES);
        status = vl_data_file_read(file, piece, size, scanner.offset, err);
        if (status == VL_OK)
            status = vl_json_scanner_feed(&scanner, piece, size, err);
    }
    free(piece);
    if (status == VL_OK)
        status = vl_json_scanner_finish(&scanner, err);
    if (status == VL_BAD_DATA)
        return vl_error_locate(err, "%s:%" PRId64, file->path, scanner.newlines + 1);
    return status;
}

static vl_status read_record(const vl_data_file *file, vl_record_span span, vl_record *record, vl_error *err)
{
    if (span.size > VL_RECORD_MAX_BYTES)
        return vl_fail(err, VL_BAD_DATA, "the record is over the limit of %d MiB",
                       VL_RECORD_MAX_BYTES / VL_MIB);
    vl_buffer text = {0};
    vl_status status =
        vl_data_file_read(file, vl_buffer_extend(&text, span.size), span.size, span.offset, err);
    if (status == VL_OK) {
        record->hash = XXH3_64bits(text.data, text.size);
        status = vl_record_parse(text.data, text.size, span.line, &record->fields, err);
        record->is_mended = status != VL_OK && vl_mend_surrogates(text.data, text.size);
        if (record->is_mended)
            status = vl_record_parse(text.data, text.size, span.line, &record->fields, err);
    }
    vl_buffer_free(&text);
    return status;
}

/* An array may be all on one line. */
static char *place_in_array(const vl_data_file *file, vl_record_span span, int64_t record)
{
    return vl_format("%s:%u (record %" PRId64 ")", file->path, span.line, record);
}

static char *place_in_lines(const vl_data_file *file, vl_record_span span, int64_t record)
{
    (void)record;
    return vl_format("%s:%u", file->path, span.line);
}

const vl_container vl_json_array_container = {
    .name = "JSON", .probe = opens_an_array, .scan = scan, .read = read_record, .place = place_in_array};
const vl_container vl_json_lines_container = {
    .name = "JSON lines", .probe = is_anything, .scan = scan, .read = read_record, .place = place_in_lines};
