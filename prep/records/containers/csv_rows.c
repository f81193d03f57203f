#include "prep/records/containers/csv_rows.h"

#include "prep/records/parse.h"

#include <csv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { PIECE_BYTES = 64 * VL_KIB };

static int is_never_space(unsigned char byte)
{
    (void)byte;
    return 0;
}

static int is_blank(unsigned char byte)
{
    return byte == ' ';
}

/* Strict, since a stray quote would otherwise swallow the rows up to the next one.
 */
static void start_parser(struct csv_parser *parser, vl_csv_dialect dialect)
{
    VL_ASSERT(csv_init(parser, CSV_STRICT | CSV_STRICT_FINI) == 0);
    csv_set_delim(parser, (unsigned char)dialect.separator);
    csv_set_space_func(parser, dialect.is_padded ? is_blank : is_never_space);
    csv_set_blk_size(parser, PIECE_BYTES);
}

static size_t line_size(const char *text, size_t size)
{
    const char *feed = memchr(text, '\n', size);
    size = feed ? (size_t)(feed - text) : size;
    const char *carriage = memchr(text, '\r', size);
    return carriage ? (size_t)(carriage - text) : size;
}

/* In a row whose first line quotes no cell, a quotation mark is a character like any other. */
static void choose_quoting(struct csv_parser *parser, const char *line, size_t size)
{
    const char opening[] = {(char)csv_get_delim(parser), '"'};
    bool quotes = size && (*line == '"' || memmem(line, size, opening, sizeof opening) ||
                           (parser->is_space == is_blank && memmem(line, size, " \"", 2)));
    csv_set_quote(parser, quotes ? '"' : 0xff); /* which UTF-8 never holds */
}

/* Scanning */

typedef struct {
    vl_csv_row_sink *sink;
    void *context;
    struct csv_parser parser;
    vl_csv_row row;
    int64_t offset, lines; /* of what was fed */
    bool is_in_row, has_stopped;
} scanner;

static void count_cell(void *text, size_t size, void *context)
{
    vl_csv_row *row = &((scanner *)context)->row;
    while (size && strchr(" \t", ((const char *)text)[size - 1]))
        size--;
    row->cells++;
    row->filled += size > 0;
}

static void end_row(int terminator, void *context)
{
    (void)terminator;
    scanner *scan = context;
    scan->row.span.size = (uint32_t)VL_MIN(scan->offset - scan->row.span.offset, UINT32_MAX);
    scan->is_in_row = false;
    if (scan->row.filled)
        scan->has_stopped = !scan->sink(scan->context, &scan->row);
}

/* `line` has `size` bytes, and then its end if `is_ended`. */
static vl_status feed_line(scanner *scan, const char *line, size_t size, bool is_ended, vl_error *err)
{
    if (!scan->is_in_row && size) {
        scan->row = (vl_csv_row){{scan->offset, 0, (uint32_t)VL_MIN(scan->lines + 1, UINT32_MAX)}};
        scan->is_in_row = true;
        choose_quoting(&scan->parser, line, size);
    }
    scan->offset += (int64_t)(size + is_ended);
    if (scan->is_in_row && scan->offset - scan->row.span.offset > VL_RECORD_MAX_BYTES)
        return vl_fail(err, VL_BAD_DATA, "the row is over the limit of %d MiB, or a quote is not closed",
                       VL_RECORD_MAX_BYTES / VL_MIB);
    if (csv_parse(&scan->parser, line, size + is_ended, count_cell, end_row, scan) != size + is_ended)
        return vl_fail(err, VL_BAD_DATA,
                       "a quotation mark stands within a cell, or a quote is not closed; quote the whole "
                       "cell, and double the marks in it");
    return VL_OK;
}

/* Feeds the whole lines in `text`, and keeps the rest. A carriage return at its end may have a line feed to
 * come. */
static vl_status feed_lines(scanner *scan, vl_buffer *text, bool is_last, vl_error *err)
{
    size_t at = 0;
    while (at < text->size && !scan->has_stopped) {
        size_t size = line_size(text->data + at, text->size - at), end = at + size;
        if (end + 1 >= text->size && !is_last && size <= VL_RECORD_MAX_BYTES)
            break;
        bool is_ended = end < text->size;
        VL_TRY(feed_line(scan, text->data + at, size, is_ended, err));
        scan->lines += is_ended && !(text->data[end] == '\r' && text->data[end + 1] == '\n');
        at = end + is_ended;
    }
    memmove(text->data, text->data + at, text->size - at);
    vl_buffer_truncate(text, text->size - at);
    return VL_OK;
}

vl_status vl_csv_scan(const vl_data_file *file, vl_csv_dialect dialect, vl_csv_row_sink *sink, void *context,
                      vl_error *err)
{
    scanner scan = {sink, context, .offset = file->start};
    start_parser(&scan.parser, dialect);
    vl_buffer text = {0};
    vl_status status = VL_OK;
    for (int64_t read = file->start; status == VL_OK && read < file->end && !scan.has_stopped;) {
        size_t size = VL_MIN((size_t)(file->end - read), VL_MAX(text.size, PIECE_BYTES));
        status = vl_data_file_read(file, vl_buffer_extend(&text, size), size, read, err);
        read += (int64_t)size;
        if (status == VL_OK)
            status = feed_lines(&scan, &text, read == file->end, err);
    }
    if (status == VL_OK && !scan.has_stopped && csv_fini(&scan.parser, count_cell, end_row, &scan) != 0)
        status = vl_fail(err, VL_BAD_DATA, "a quote is not closed, or the file is cut off");
    csv_free(&scan.parser);
    vl_buffer_free(&text);
    return status == VL_BAD_DATA ? vl_error_locate(err, "%s:%u", file->path, scan.row.span.line) : status;
}

/* Cells */

static void add_cell(void *text, size_t size, void *cells)
{
    json_t *cell = json_stringn(size ? text : "", size);
    json_array_append_new(cells, cell ? cell : json_null());
}

vl_status vl_csv_cells(const char *text, size_t size, vl_csv_dialect dialect, json_t **cells, vl_error *err)
{
    struct csv_parser parser;
    start_parser(&parser, dialect);
    choose_quoting(&parser, text, line_size(text, size));
    *cells = json_array();
    bool is_sound = csv_parse(&parser, text, size, add_cell, NULL, *cells) == size &&
                    csv_fini(&parser, add_cell, NULL, *cells) == 0;
    csv_free(&parser);
    for (size_t i = 0; i < json_array_size(*cells); i++)
        if (json_is_null(json_array_get(*cells, i)))
            return vl_fail(err, VL_BAD_DATA, "cell %zu is not UTF-8; save the file as UTF-8", i + 1);
    return is_sound ? VL_OK : vl_fail(err, VL_BAD_DATA, "the row's quotes do not match");
}
