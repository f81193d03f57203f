/* A folder of pictures or clips without a table. Each file is a record, whose label is the name of the folder
 * that it lies in. A span's offset is its place among them. */
#include "prep/records/container.h"
#include "shared/data/listing.h"
#include "shared/files/files.h"
#include "shared/text/json_text.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static vl_status open_folder(vl_data_file *file, vl_error *err)
{
    file->state = vl_allocate(1, sizeof(vl_listing));
    return vl_listing_in_folder(file->path, file->split, file->state, err);
}

static void close_folder(void *state)
{
    vl_strings_free(&((vl_listing *)state)->names);
    free(state);
}

static const vl_strings *names_in(const vl_data_file *file)
{
    return &((const vl_listing *)file->state)->names;
}

static vl_status scan(const vl_data_file *file, vl_span_sink *sink, void *context, vl_error *err)
{
    (void)err;
    for (size_t i = 0; i < names_in(file)->count; i++)
        sink(context, (vl_record_span){(int64_t)i});
    return VL_OK;
}

static const char *name_at(const vl_data_file *file, vl_record_span span)
{
    return (size_t)span.offset < names_in(file)->count ? names_in(file)->items[span.offset] : "";
}

/* Beside "car", a folder "train" is a class. The names are sorted. */
static bool is_class(const vl_strings *names, const char *folder)
{
    size_t size = strlen(folder);
    return !vl_is_split_name(folder, size) ||
           strncmp(names->items[0], names->items[names->count - 1], size + 1) != 0;
}

static vl_status read_record(const vl_data_file *file, vl_record_span span, vl_record *record, vl_error *err)
{
    (void)err;
    const char *name = name_at(file, span);
    record->hash = XXH3_64bits(name, strlen(name));
    /* A file's name need not be UTF-8. */
    record->fields = json_pack("{s:o, s:o}", vl_names_a_clip(name) ? "video" : "image",
                               json_string_nocheck(name), "id", vl_json_text(name));
    char *folder = vl_path_folder(name);
    if (strchr(name, '/') && is_class(names_in(file), folder))
        json_object_set_new(record->fields, "label", vl_json_text(vl_path_name(folder)));
    free(folder);
    return VL_OK;
}

static char *place(const vl_data_file *file, vl_record_span span, int64_t record)
{
    (void)record;
    return vl_path_join(file->path, name_at(file, span));
}

const vl_container vl_folder_container = {.name = "folder",
                                          .open = open_folder,
                                          .close = close_folder,
                                          .scan = scan,
                                          .read = read_record,
                                          .place = place};
