/* CSV and TSV with a header. A span is a row's bytes, and the line on which they start. */
#include "prep/records/columns.h"
#include "prep/records/container.h"
#include "prep/records/containers/csv_rows.h"
#include "prep/records/parse.h"
#include "shared/base/log.h"
#include "shared/data/listing.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <xxhash.h>

typedef struct {
    vl_csv_dialect dialect;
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
    vl_csv_row rows[SURVEYED_ROWS];
    size_t count;
} survey;

static bool note_row(void *context, const vl_csv_row *row)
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
        const vl_csv_row *row = &first->rows[*header];
        size_t agreeing = 0, later = first->count - *header - 1;
        for (size_t i = 1; i <= later; i++)
            agreeing += row[i].cells == row->cells;
        if (row->filled > 1 && 2 * agreeing >= later && (later || !*header || row[-1].cells == 1))
            return agreeing + 1;
    }
    *header = 0;
    return 0;
}

static vl_status choose_separator(const vl_data_file *file, table *found, vl_error *err)
{
    size_t best = 0;
    const char *separators = vl_has_data_extension(file->path, ".tsv") ? "\t,;|" : ",;\t|";
    for (const char *separator = separators; *separator; separator++) {
        survey first = {0};
        size_t header;
        /* The wrong separator may well meet wrong quotes, and the scan reports those of the right one. */
        vl_status status = vl_csv_scan(file, (vl_csv_dialect){*separator}, note_row, &first, err);
        if (status != VL_OK && status != VL_BAD_DATA)
            return status;
        size_t agreeing = find_header(&first, &header);
        if (agreeing > best || separator == separators)
            *found = (table){{*separator}, .span = first.rows[header].span, .has_title = header > 0};
        best = VL_MAX(best, agreeing);
    }
    return VL_OK;
}

static vl_status read_cells(const vl_data_file *file, vl_csv_dialect dialect, vl_record_span span,
                            json_t **cells, uint64_t *hash, vl_error *err)
{
    *cells = NULL;
    if (span.size > VL_RECORD_MAX_BYTES)
        return vl_fail(err, VL_BAD_DATA, "the row is over the limit of %d MiB", VL_RECORD_MAX_BYTES / VL_MIB);
    char *text = vl_allocate_raw(span.size + 1, 1);
    vl_status status = vl_data_file_read(file, text, span.size, span.offset, err);
    if (status == VL_OK) {
        *hash = XXH3_64bits(text, span.size);
        status = vl_csv_cells(text, span.size, dialect, cells, err);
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

static bool add_row(void *context, const vl_csv_row *row)
{
    const row_search *search = context;
    if (row->span.offset > search->header_offset)
        search->sink(search->context, row->span);
    return true;
}

static vl_status scan(const vl_data_file *file, vl_span_sink *sink, void *context, vl_error *err)
{
    const table *found = file->state;
    return vl_csv_scan(file, found->dialect, add_row, &(row_search){found->span.offset, sink, context}, err);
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

/* Every cell is text, so the fields that take numbers and booleans get them here. */
static void arrange(json_t *fields)
{
    lower_known_names(fields);
    for (const char *const *name =
             (const char *const[]){"label", "kto_tag", "video_start", "video_end", "max_new_tokens", NULL};
         *name; name++) {
        const char *text = json_string_value(vl_member(fields, *name));
        json_t *value = text ? json_loads(text, JSON_DECODE_ANY, NULL) : NULL;
        if (json_is_number(value))
            json_object_set(fields, *name, value);
        else if (text && (strcasecmp(text, "true") == 0 || strcasecmp(text, "false") == 0))
            json_object_set_new(fields, *name, json_boolean(strcasecmp(text, "true") == 0));
        json_decref(value);
    }
}

const vl_container vl_csv_container = {.name = "CSV",
                                       .probe = probe,
                                       .open = open_table,
                                       .close = close_table,
                                       .scan = scan,
                                       .read = read_record,
                                       .arrange = arrange,
                                       .place = place};
