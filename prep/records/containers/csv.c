/* CSV and TSV with a header. A span is a row's bytes, and the line on which they start. */
#include "prep/records/columns.h"
#include "prep/records/container.h"
#include "prep/records/fields.h"
#include "shared/base/log.h"
#include "shared/data/listing.h"

#include <csv.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Rows and cells of separated text, through libcsv. */

typedef struct {
    char separator;
    bool is_padded; /* spaces around a cell are no part of it */
} csv_dialect;

typedef struct {
    vl_record_span span;
    size_t cells, filled, known; /* all, those that are not blank, and those that hold a field's name */
} csv_row;

/* Returns whether to go on. */
typedef bool csv_row_sink(void *context, const csv_row *row);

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

/* Strict, since a stray quote would otherwise swallow the rows up to the next one. */
static void start_parser(struct csv_parser *parser, csv_dialect dialect)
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
    csv_row_sink *sink;
    void *context;
    struct csv_parser parser;
    csv_row row;
    int64_t offset, lines; /* of what was fed */
    bool is_in_row, has_stopped;
} scanner;

static void count_cell(void *text, size_t size, void *context)
{
    csv_row *row = &((scanner *)context)->row;
    while (size && strchr(" \t", ((const char *)text)[size - 1]))
        size--;
    row->cells++;
    row->filled += size > 0;
    char name[16] = "";
    if (size && size < sizeof name)
        row->known += vl_known_name(memcpy(name, text, size)) != NULL;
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
        scan->row = (csv_row){{scan->offset, 0, (uint32_t)VL_MIN(scan->lines + 1, UINT32_MAX)}};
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

/* Gives the rows that are not all blank. Messages name the file and the line. */
static vl_status csv_scan(const vl_data_file *file, csv_dialect dialect, csv_row_sink *sink, void *context,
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

/* One row's cells, as an array of strings that the caller releases even on failure. */
static vl_status csv_cells(const char *text, size_t size, csv_dialect dialect, json_t **cells, vl_error *err)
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

typedef struct {
    csv_dialect dialect;
    vl_strings names;
    vl_record_span span; /* of the header */
    bool has_title;
} table;

static bool probe(const vl_data_file *file, const char *head, size_t size)
{
    (void)size;
    return vl_data_file_claims(file, head, ".csv") || vl_data_file_claims(file, head, ".tsv");
}

static char *place(const vl_data_file *file, vl_record_span span, int64_t record)
{
    (void)record;
    return vl_format("%s:%u", file->path, span.line);
}

/* Finding the separator and the header */

enum { SURVEYED_ROWS = 16 };

typedef struct {
    csv_row rows[SURVEYED_ROWS];
    size_t count;
} survey;

static bool note_row(void *context, const csv_row *row)
{
    survey *first = context;
    first->rows[first->count++] = *row;
    return first->count < SURVEYED_ROWS;
}

/* The header is the first row of several names whose width most later rows share. Returns the count of rows
 * that agree, with itself. */
static size_t find_header(const survey *first, size_t *header)
{
    for (*header = 0; *header < first->count; ++*header) {
        const csv_row *row = &first->rows[*header];
        size_t agreeing = 0, later = first->count - *header - 1;
        for (size_t i = 1; i <= later; i++)
            agreeing += row[i].cells == row->cells;
        if (row->filled > 1 && 2 * agreeing >= later && (later || !*header || row[-1].cells == 1))
            return agreeing + 1;
    }
    *header = 0;
    return 0;
}

/* Widths mislead where the later rows lack a cell or have one more, or where a title has empty ones. */
static size_t prefer_known_names(const survey *first, size_t header)
{
    const csv_row *found = &first->rows[header];
    size_t end = found->known ? 0 : found->filled < found->cells ? first->count : header;
    for (size_t i = 0; i < end; i++)
        if (first->rows[i].known > 1)
            return i;
    return header;
}

static vl_status choose_separator(const vl_data_file *file, table *found, vl_error *err)
{
    size_t best = 0;
    const char *separators = vl_has_data_extension(file->path, ".tsv") ? "\t,;|" : ",;\t|";
    for (const char *separator = separators; *separator; separator++) {
        survey first = {0};
        size_t header;
        /* The wrong separator may well meet wrong quotes, and the scan reports those of the right one. */
        vl_status status = csv_scan(file, (csv_dialect){*separator}, note_row, &first, err);
        if (status != VL_OK && status != VL_BAD_DATA)
            return status;
        size_t agreeing = find_header(&first, &header);
        header = prefer_known_names(&first, header);
        if (agreeing > best || separator == separators)
            *found = (table){{*separator}, .span = first.rows[header].span, .has_title = header > 0};
        best = VL_MAX(best, agreeing);
    }
    return VL_OK;
}

static vl_status read_cells(const vl_data_file *file, csv_dialect dialect, vl_record_span span,
                            json_t **cells, uint64_t *hash, vl_error *err)
{
    *cells = NULL;
    if (span.size > VL_RECORD_MAX_BYTES)
        return vl_fail(err, VL_BAD_DATA, "the row is over the limit of %d MiB", VL_RECORD_MAX_BYTES / VL_MIB);
    char *text = vl_allocate_raw(span.size + 1, 1);
    vl_status status = vl_data_file_read(file, text, span.size, span.offset, err);
    if (status == VL_OK) {
        *hash = XXH3_64bits(text, span.size);
        status = csv_cells(text, span.size, dialect, cells, err);
    }
    free(text);
    return status;
}

/* A space before a name shows that the rows have such spaces too. */
static vl_status name_columns(const json_t *cells, table *found, vl_error *err)
{
    vl_strings *names = &found->names;
    enum { MAX_COLUMNS = 4096 };
    if (json_array_size(cells) > MAX_COLUMNS)
        return vl_fail(err, VL_BAD_DATA, "the header is over the limit of %d columns", MAX_COLUMNS);
    for (size_t i = 0; i < json_array_size(cells); i++) {
        const char *name = json_string_value(json_array_get(cells, i));
        found->dialect.is_padded |= *name == ' ';
        size_t size = strlen(name += strspn(name, " "));
        while (size && name[size - 1] == ' ')
            size--;
        vl_strings_take(names, size ? vl_duplicate(name, size) : vl_format("column %zu", i + 1));
        if (vl_strings_find(names, names->items[i]) != (int64_t)i)
            return vl_fail(err, VL_BAD_DATA, "the header has the name \"%.100s\" twice", names->items[i]);
    }
    return VL_OK;
}

static vl_status open_table(vl_data_file *file, vl_error *err)
{
    table *found = file->state = vl_allocate(1, sizeof *found);
    VL_TRY(choose_separator(file, found, err));
    json_t *cells;
    vl_status status = read_cells(file, found->dialect, found->span, &cells, &(uint64_t){0}, err);
    if (status == VL_OK)
        status = name_columns(cells, found, err);
    json_decref(cells);
    if (status == VL_BAD_DATA)
        return vl_error_locate(err, "%s:%u", file->path, found->span.line);
    if (status == VL_OK && found->has_title)
        vl_log("note: %s: line %u is the header, and what stands above it is passed over", file->path,
               found->span.line);
    return status;
}

static void close_table(void *state)
{
    vl_strings_free(&((table *)state)->names);
    free(state);
}

/* Rows */

typedef struct {
    int64_t header_offset;
    vl_span_sink *sink;
    void *context;
} row_search;

static bool add_row(void *context, const csv_row *row)
{
    const row_search *search = context;
    if (row->span.offset > search->header_offset)
        search->sink(search->context, row->span);
    return true;
}

static vl_status scan(const vl_data_file *file, vl_span_sink *sink, void *context, vl_error *err)
{
    const table *found = file->state;
    return csv_scan(file, found->dialect, add_row, &(row_search){found->span.offset, sink, context}, err);
}

/* Spreadsheets add empty cells at the end. An empty cell is absent. */
static vl_status name_cells(const table *found, const json_t *cells, json_t *fields, vl_error *err)
{
    size_t count = json_array_size(cells), filled = count;
    while (filled && vl_is_empty(json_array_get(cells, filled - 1)))
        filled--;
    if (filled > found->names.count || count < found->names.count)
        return vl_fail(err, VL_BAD_DATA,
                       "the row has %zu cell%s, but the header on line %u has %zu; a cell that holds the "
                       "separator or a line end must be quoted",
                       count, vl_plural((int64_t)count), found->span.line, found->names.count);
    for (size_t i = 0; i < filled; i++)
        if (!vl_is_empty(json_array_get(cells, i)))
            json_object_set(fields, found->names.items[i], json_array_get(cells, i));
    return VL_OK;
}

static vl_status read_record(const vl_data_file *file, vl_record_span span, vl_record *record, vl_error *err)
{
    const table *found = file->state;
    json_t *cells;
    vl_status status = read_cells(file, found->dialect, span, &cells, &record->hash, err);
    if (status == VL_OK)
        status = name_cells(found, cells, record->fields = json_object(), err);
    json_decref(cells);
    return status;
}

/* People write a header's names with capitals. */
static void lower_known_names(json_t *fields)
{
    json_t *before = json_copy(fields), *value;
    const char *name;
    json_object_foreach (before, name, value) {
        const char *known = vl_known_name(name);
        if (known && !json_object_get(fields, known)) {
            json_object_set(fields, known, value);
            json_object_del(fields, name);
        }
    }
    json_decref(before);
}

static void arrange(json_t *fields)
{
    lower_known_names(fields);
    for (void *at = json_object_iter(fields); at; at = json_object_iter_next(fields, at))
        vl_type_text_field(fields, json_object_iter_key(at));
}

const vl_container vl_csv_container = {.name = "CSV",
                                       .probe = probe,
                                       .open = open_table,
                                       .close = close_table,
                                       .scan = scan,
                                       .read = read_record,
                                       .arrange = arrange,
                                       .place = place};
