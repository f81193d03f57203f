/* Parquet. A span's offset is the row's number in its file. A row costs its whole row group, so decoded
 * groups and footers are kept in the file's cache of blocks. */
#include "prep/records/compression.h"
#include "prep/records/container.h"
#include "prep/records/containers/parquet/module.h"
#include "prep/records/fields.h"
#include "shared/base/log.h"
#include "shared/files/module.h"

#include <inttypes.h>
#include <stdlib.h>

enum { FOOTER = -1 }; /* its number among a file's blocks */
static const int64_t largest_group_bytes = 4LL * VL_GIB;

static bool probe(const vl_data_file *file, const char *head, size_t size)
{
    (void)size;
    return vl_starts_with(head, "PAR1") || vl_starts_with(head, "PARE") ||
           vl_data_file_claims(file, head, ".parquet");
}

/* The file's state is the module. */
static vl_status open_file(vl_data_file *file, vl_error *err)
{
    static vl_lazy_module arrow = {
        "libvltune-parquet.so", "vl_parquet_module_start", VL_PARQUET_MODULE_VERSION,
        "Parquet needs the Arrow module; run `scripts/setup.sh build`, leave out PARQUET=0"};
    const void *entries;
    if (vl_module_get(&arrow, &entries, err) != VL_OK)
        return vl_error_locate(err, "%s", file->path);
    file->state = (void *)entries;
    return VL_OK;
}

static const vl_parquet_module *module_of(const vl_data_file *file)
{
    return file->state;
}

/* Footers */

static vl_status load_footer(const void *file, vl_decoded_block *block, vl_error *err)
{
    const vl_parquet_module *module = module_of(file);
    int fd;
    vl_parquet_footer *footer;
    VL_TRY(vl_data_file_descriptor(file, &fd, err));
    if (module->read_footer(fd, &footer, err) != VL_OK)
        return vl_error_locate(err, "the Parquet footer");
    *block = (vl_decoded_block){footer, footer->bytes, module->free_footer};
    return VL_OK;
}

static vl_status acquire_footer(const vl_data_file *file, const vl_decoded_block **footer, vl_error *err)
{
    return vl_block_acquire(file->blocks, &(vl_block_request){file, FOOTER, 0, load_footer, file}, footer,
                            err);
}

/* What a group may grow to. Its footer's word for its stored size counts only as far as the file bears it
 * out. */
static int64_t allowed_bytes(const vl_data_file *file, const vl_row_group_facts *group)
{
    return vl_most_unpacked_bytes(VL_MIN(group->stored_bytes, file->end));
}

static vl_status check_group(const vl_data_file *file, const vl_row_group_facts *group, vl_error *err)
{
    enum { ROW_BYTES = 64, VALUE_BYTES = 4 };
    int64_t bytes = group->unpacked_bytes + group->rows * ROW_BYTES + group->values * VALUE_BYTES;
    if (bytes > allowed_bytes(file, group))
        return vl_fail(err, VL_BAD_DATA, "its row group unpacks from %s to %s, like a decompression bomb",
                       vl_size((double)group->stored_bytes).text, vl_size((double)bytes).text);
    if (bytes > largest_group_bytes)
        return vl_fail(
            err, VL_BAD_DATA,
            "its row group of %s is over the limit of %s; write the file with a smaller row_group_size",
            vl_size((double)bytes).text, vl_size((double)largest_group_bytes).text);
    return VL_OK;
}

static vl_status scan_groups(const vl_data_file *file, const vl_parquet_footer *footer, vl_span_sink *sink,
                             void *context, vl_error *err)
{
    for (const vl_row_group_facts *group = footer->groups; group < footer->groups + footer->group_count;
         group++) {
        vl_status status = check_group(file, group, err);
        if (status == VL_OK && group->first_row + group->rows > vl_most_unpacked_bytes(file->end) / 32)
            status =
                vl_fail(err, VL_BAD_DATA, "the file has far more rows than bytes, like a decompression bomb");
        if (status != VL_OK)
            return vl_error_locate(err, "%s, row %" PRId64, file->path, group->first_row);
    }
    const vl_row_group_facts *last = footer->group_count ? &footer->groups[footer->group_count - 1] : NULL;
    for (int64_t row = 0; last && row < last->first_row + last->rows; row++)
        sink(context, (vl_record_span){row});
    return VL_OK;
}

static vl_status scan(const vl_data_file *file, vl_span_sink *sink, void *context, vl_error *err)
{
    const vl_decoded_block *footer;
    if (acquire_footer(file, &footer, err) != VL_OK)
        return vl_error_locate(err, "%s", file->path);
    vl_status status = scan_groups(file, footer->value, sink, context, err);
    vl_block_release(file->blocks, footer);
    return status;
}

/* Rows */

typedef struct {
    const vl_data_file *file;
    const vl_parquet_footer *footer;
    int32_t number;
} group_place;

static vl_status load_group(const void *context, vl_decoded_block *block, vl_error *err)
{
    enum { WHILE_DECODING = 3 }; /* a page as stored and unpacked, and its values */
    const group_place *place = context;
    const vl_parquet_module *module = module_of(place->file);
    const vl_row_group_facts *facts = &place->footer->groups[place->number];
    int fd;
    vl_row_group *group;
    VL_TRY(check_group(place->file, facts, err));
    VL_TRY(vl_data_file_descriptor(place->file, &fd, err));
    int64_t most = WHILE_DECODING * VL_MIN(allowed_bytes(place->file, facts), largest_group_bytes);
    if (module->read_group(fd, place->footer, place->number, most, &group, err) != VL_OK)
        return vl_error_locate(err, "the row group of rows %" PRId64 " to %" PRId64, facts->first_row,
                               facts->first_row + facts->rows - 1);
    *block = (vl_decoded_block){group, module->group_bytes(group), module->free_group};
    return VL_OK;
}

static int by_rows(const void *key, const void *item)
{
    const vl_row_group_facts *group = item;
    int64_t row = *(const int64_t *)key;
    return (row >= group->first_row + group->rows) - (row < group->first_row);
}

static vl_status read_row(const vl_data_file *file, const vl_parquet_footer *footer, int64_t row,
                          vl_record *record, vl_error *err)
{
    const vl_row_group_facts *facts =
        footer->group_count
            ? bsearch(&row, footer->groups, (size_t)footer->group_count, sizeof *facts, by_rows)
            : NULL;
    if (!facts)
        return vl_fail(err, VL_BAD_DATA, "the file has no such row");
    group_place place = {file, footer, (int32_t)(facts - footer->groups)};
    const vl_decoded_block *group;
    VL_TRY(vl_block_acquire(
        file->blocks, &(vl_block_request){file, place.number, facts->unpacked_bytes, load_group, &place},
        &group, err));
    record->block = (vl_block_place){place.number, group->bytes};
    vl_status status = module_of(file)->read_row(group->value, row - facts->first_row, &record->fields, err);
    vl_block_release(file->blocks, group);
    record->hash = vl_fields_hash(record->fields, 0);
    return status;
}

static vl_status read_record(const vl_data_file *file, vl_record_span span, vl_record *record, vl_error *err)
{
    const vl_decoded_block *footer;
    VL_TRY(acquire_footer(file, &footer, err));
    vl_status status = read_row(file, footer->value, span.offset, record, err);
    vl_block_release(file->blocks, footer);
    return status;
}

/* Rows are counted from 0, as pyarrow and `datasets` index them. */
static char *place(const vl_data_file *file, vl_record_span span, int64_t record)
{
    (void)record;
    return vl_format("%s, row %" PRId64, file->path, span.offset);
}

const vl_container vl_parquet_container = {.name = "Parquet",
                                           .is_binary = true,
                                           .probe = probe,
                                           .open = open_file,
                                           .scan = scan,
                                           .read = read_record,
                                           .place = place};
