#include "prep/records/records.h"

#include "prep/records/columns.h"
#include "shared/data/listing.h"

#include <stdlib.h>
#include <string.h>

int64_t vl_shuffle_window_bytes(const vl_data_options *options)
{
    return options->shuffle_window_mib > 0 ? (int64_t)(options->shuffle_window_mib * VL_MIB) + 1 : VL_GIB;
}

static vl_status open_files(vl_records *records, vl_error *err)
{
    enum { HELD_FILES = 128 }; /* well under the usual limit on open files */
    records->blocks = vl_block_cache_create(2 * vl_shuffle_window_bytes(records->options));
    for (size_t i = 0; i < records->files.count; i++) {
        vl_data_file *file = &records->files.items[i];
        bool shares_folder = i && strcmp(file->media_folder, file[-1].media_folder) == 0;
        file->folder_number = shares_folder ? file[-1].folder_number : (uint32_t)i;
        if (file->is_companion)
            continue;
        file->container = records->reader->container;
        file->blocks = records->blocks;
        VL_TRY(vl_data_file_open(file, records->options, i < HELD_FILES, err));
    }
    return VL_OK;
}

vl_status vl_records_list(const vl_data_options *options, vl_records *records, vl_error *err)
{
    *records = (vl_records){.options = options};
    VL_TRY(vl_columns_parse(options->columns, &records->columns, err));
    VL_TRY(vl_reader_find(options->data_format, &records->reader, err));
    const vl_reader *reader = records->reader;
    VL_TRY((reader->list_files ? reader->list_files : vl_list_named_files)(options, &records->files, err));
    return records->files.count ? VL_OK : vl_fail(err, VL_USAGE, "no data; pass --data_path");
}

vl_status vl_records_open(const vl_data_options *options, vl_records *records, vl_error *err)
{
    VL_TRY(vl_records_list(options, records, err));
    const vl_reader *reader = records->reader;
    VL_TRY(open_files(records, err));
    return reader->open ? reader->open(options, &records->files, &records->state, err) : VL_OK;
}

void vl_records_close(vl_records *records)
{
    if (records->state)
        records->reader->close(records->state);
    vl_block_cache_destroy(records->blocks);
    vl_data_files_free(&records->files);
    json_decref(records->columns);
    free(records->locations.items);
}

typedef struct {
    vl_records *records;
    vl_reading reading;
    uint32_t file;
    int64_t *room; /* for more records in its split */
} file_search;

static void add_location(void *context, vl_record_span span)
{
    file_search *search = context;
    const vl_reader *reader = search->records->reader;
    if (!*search->room || (reader->is_record && !reader->is_record(&search->reading, span)))
        return;
    VL_PUSH(&search->records->locations, (vl_record_location){span, search->file});
    --*search->room;
}

vl_status vl_records_find(vl_records *records, vl_error *err)
{
    int64_t most = records->options->max_samples ? records->options->max_samples : INT64_MAX;
    int64_t room[VL_SPLITS] = {most, most};
    records->locations.count = 0;
    for (uint32_t i = 0; i < records->files.count; i++) {
        const vl_data_file *file = &records->files.items[i];
        if (i && file->data_set != file[-1].data_set)
            room[file->split] = most;
        file_search search = {records, {records->options, file, records->state}, i, &room[file->split]};
        if (!file->is_companion && room[file->split])
            VL_TRY(file->container->scan(file, add_location, &search, err));
        if (records->locations.count > INT32_MAX)
            return vl_fail(err, VL_BAD_DATA, "%s: over the limit of %d records", file->path, INT32_MAX);
    }
    return VL_OK;
}

const vl_data_file *vl_records_file(const vl_records *records, int64_t record)
{
    return &records->files.items[records->locations.items[record].file];
}

char *vl_records_place(const vl_records *records, int64_t record)
{
    const vl_data_file *file = vl_records_file(records, record);
    return file->container->place(file, records->locations.items[record].span, record);
}

static bool holds_replacement(const char *text, size_t size)
{
    return text && memmem(text, size, "\xef\xbf\xbd", 3);
}

/* Half a character harms nothing in a field that is not used. */
static vl_status check_mended(const vl_turns *turns, vl_error *err)
{
    for (size_t i = 0; i < turns->count; i++) {
        const vl_turn *turn = &turns->items[i];
        bool is_broken =
            holds_replacement(json_string_value(turn->reasoning), json_string_length(turn->reasoning));
        for (size_t k = 0; k < turn->parts.count; k++)
            is_broken |= holds_replacement(turn->parts.items[k].text, turn->parts.items[k].size);
        if (is_broken)
            return vl_fail(err, VL_BAD_DATA,
                           "its text holds half of a surrogate pair, such as \\ud83d alone");
    }
    return VL_OK;
}

static void mask_history(vl_turns *turns)
{
    bool is_history = false;
    for (size_t i = turns->count; i-- > 0;) {
        vl_turn *turn = &turns->items[i];
        turn->untrained |= is_history && turn->role == VL_ASSISTANT;
        is_history |= turn->role == VL_USER;
    }
}

/* `first` is `records` again on a first reading, and otherwise NULL. */
static vl_status read_record(const vl_records *records, int64_t record, vl_records *first,
                             vl_block_place *block, vl_conversation *conversation, vl_error *err)
{
    const vl_record_location *location = &records->locations.items[record];
    vl_reading reading = {records->options, vl_records_file(records, record), records->state};
    vl_record stored = {0};
    vl_status status = reading.file->container->read(reading.file, location->span, &stored, err);
    *conversation = (vl_conversation){.record = stored.fields};
    *block = stored.block;
    if (first)
        first->locations.items[record].hash = (uint32_t)stored.hash;
    else if ((status == VL_OK || status == VL_BAD_DATA) && (uint32_t)stored.hash != location->hash)
        return vl_fail(err, VL_FAILED, "the file has changed since this program started");
    VL_TRY(status);

    if (vl_names_metadata(reading.file->path))
        vl_columns_of_metadata(records->columns, stored.fields);
    uint64_t met = vl_columns_apply(records->columns, stored.fields);
    if (first)
        first->columns_met |= met;
    if (reading.file->container->arrange)
        reading.file->container->arrange(stored.fields);
    VL_TRY(records->reader->read(&reading, conversation, err));
    if (records->options->mask_history) {
        mask_history(&conversation->turns);
        mask_history(&conversation->rejected);
    }
    if (!stored.is_mended)
        return VL_OK;
    VL_TRY(check_mended(&conversation->turns, err));
    return check_mended(&conversation->rejected, err);
}

vl_status vl_records_read_first(vl_records *records, int64_t record, vl_conversation *conversation,
                                vl_block_place *block, vl_error *err)
{
    return read_record(records, record, records, block, conversation, err);
}

vl_status vl_records_read(const vl_records *records, int64_t record, vl_conversation *conversation,
                          vl_error *err)
{
    return read_record(records, record, NULL, &(vl_block_place){0}, conversation, err);
}
