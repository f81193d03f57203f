#include "prep/records/records.h"

#include <stdlib.h>
#include <string.h>

static vl_status open_files(vl_records *records, vl_error *err)
{
    enum { HELD_FILES = 128 }; /* well under the usual limit on open files */
    for (size_t i = 0; i < records->files.count; i++) {
        vl_data_file *file = &records->files.items[i];
        bool shares_folder = i && strcmp(file->media_folder, file[-1].media_folder) == 0;
        file->folder_number = shares_folder ? file[-1].folder_number : (uint32_t)i;
        if (file->is_companion)
            continue;
        file->container = records->reader->container;
        VL_TRY(vl_data_file_open(file, i < HELD_FILES, err));
    }
    return VL_OK;
}

vl_status vl_records_list(const vl_data_options *options, vl_records *records, vl_error *err)
{
    *records = (vl_records){.options = options};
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
    vl_data_files_free(&records->files);
    free(records->locations.items);
}

typedef struct {
    vl_records *records;
    vl_reading reading;
    uint32_t file;
} file_search;

static void add_location(void *context, vl_record_span span)
{
    file_search *search = context;
    const vl_reader *reader = search->records->reader;
    if (!reader->is_record || reader->is_record(&search->reading, span))
        VL_PUSH(&search->records->locations, (vl_record_location){span, search->file});
}

vl_status vl_records_find(vl_records *records, vl_error *err)
{
    records->locations.count = 0;
    for (uint32_t i = 0; i < records->files.count; i++) {
        const vl_data_file *file = &records->files.items[i];
        file_search search = {records, {records->options, file, records->state}, i};
        if (!file->is_companion)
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

/* Notes the record's hash in `noted`, or checks it if that is NULL. */
static vl_status read_record(const vl_records *records, int64_t record, uint32_t *noted,
                             vl_conversation *conversation, vl_error *err)
{
    const vl_record_location *location = &records->locations.items[record];
    vl_reading reading = {records->options, vl_records_file(records, record), records->state};
    vl_record stored = {0};
    vl_status status = reading.file->container->read(reading.file, location->span, &stored, err);
    *conversation = (vl_conversation){.record = stored.fields};
    if (noted)
        *noted = (uint32_t)stored.hash;
    else if ((status == VL_OK || status == VL_BAD_DATA) && (uint32_t)stored.hash != location->hash)
        return vl_fail(err, VL_FAILED, "the file has changed since this program started");
    return status == VL_OK ? records->reader->read(&reading, conversation, err) : status;
}

vl_status vl_records_read_first(vl_records *records, int64_t record, vl_conversation *conversation,
                                vl_error *err)
{
    return read_record(records, record, &records->locations.items[record].hash, conversation, err);
}

vl_status vl_records_read(const vl_records *records, int64_t record, vl_conversation *conversation,
                          vl_error *err)
{
    return read_record(records, record, NULL, conversation, err);
}
