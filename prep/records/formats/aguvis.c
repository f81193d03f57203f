/* Aguvis's format: "conversations" whose answers have a recipient, in files that a YAML mix may list. */
#include "prep/records/fields.h"
#include "prep/records/formats/media.h"
#include "prep/records/reader.h"
#include "prep/records/remote.h"
#include "shared/files/files.h"
#include "shared/files/yaml.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* Mixes */

/* "all", or "first", "end" or "random" with ":N" or ":P%". */
static vl_status read_strategy(const char *strategy, vl_file_selection *selection, vl_error *err)
{
    static const char *const names[] = {
        [VL_TAKE_RANDOM] = "random:", [VL_TAKE_FIRST] = "first:", [VL_TAKE_LAST] = "end:"};
    *selection = (vl_file_selection){.weight = 1};
    if (!strategy || strcmp(strategy, "all") == 0)
        return VL_OK;
    for (vl_take take = 0; take < VL_COUNT(names); take++) {
        if (!vl_starts_with(strategy, names[take]) || !isdigit((unsigned char)strategy[strlen(names[take])]))
            continue;
        char *end;
        int64_t number = strtoll(strategy + strlen(names[take]), &end, 10);
        if (*end && strcmp(end, "%") != 0)
            break;
        *selection = *end ? (vl_file_selection){(double)VL_MIN(number, 100) / 100, 0, take}
                          : (vl_file_selection){0, number, take};
        return VL_OK;
    }
    return vl_fail(
        err, VL_BAD_DATA,
        "the sampling_strategy '%s' is none of all, first:N, end:N and random:N, where N may be P%%",
        strategy);
}

static vl_status add_entry(const vl_data_options *options, const vl_data_file *mix, const json_t *entry,
                           vl_data_files *files, vl_error *err)
{
    const char *path = json_string_value(vl_member(entry, "json_path"));
    const char *images = json_string_value(vl_member(entry, "images_folder"));
    if (!path)
        return vl_fail(err, VL_BAD_DATA, "no json_path");
    vl_file_selection selection;
    VL_TRY(read_strategy(json_string_value(vl_member(entry, "sampling_strategy")), &selection, err));

    char *folder = images ? vl_path_join(mix->media_folder, images) : vl_copy_text(mix->media_folder);
    vl_strings paths = {0};
    vl_status status = vl_data_paths(options, path, mix->split, &paths, err);
    for (size_t i = 0; i < paths.count; i++)
        vl_data_files_add(files, paths.items[i], folder, mix->split)->selection = selection;
    vl_strings_free(&paths);
    free(folder);
    return status;
}

static vl_status add_mix(const vl_data_options *options, const vl_data_file *mix, vl_data_files *files,
                         vl_error *err)
{
    if (mix->selection.weight != 1)
        return vl_fail(err, VL_USAGE, "%s: a mix takes no --data_weights; use its sampling_strategy",
                       mix->path);
    json_t *file = NULL;
    VL_TRY(vl_yaml_read(mix->path, &file, err));
    json_t *entries = vl_member(file, "datasets");
    vl_status status =
        json_array_size(entries) ? VL_OK : vl_fail(err, VL_BAD_DATA, "%s: no list of datasets", mix->path);
    for (size_t i = 0; i < json_array_size(entries) && status == VL_OK; i++)
        if (add_entry(options, mix, json_array_get(entries, i), files, err) != VL_OK)
            status = vl_error_locate(err, "%s: dataset %zu", mix->path, i + 1);
    json_decref(file);
    return status;
}

static vl_status list_files(const vl_data_options *options, vl_data_files *files, vl_error *err)
{
    vl_data_files named = {0};
    vl_status status = vl_list_named_files(options, &named, err);
    for (size_t i = 0; i < named.count && status == VL_OK; i++) {
        const vl_data_file *file = &named.items[i];
        vl_data_file *copy = vl_data_files_add(files, file->path, file->media_folder, file->split);
        copy->selection = file->selection;
        copy->is_companion = vl_ends_with(file->path, ".yaml") || vl_ends_with(file->path, ".yml");
        if (copy->is_companion)
            status = add_mix(options, file, files, err);
    }
    vl_data_files_free(&named);
    return status;
}

/* Records */

static vl_status read_role(const json_t *message, vl_role *role, vl_error *err)
{
    static const char *const names[][2] = {[VL_SYSTEM] = {"system", "system"},
                                           [VL_USER] = {"human", "user"},
                                           [VL_ASSISTANT] = {"gpt", "assistant"}};
    const char *name = json_string_value(vl_either_member(message, "role", "from"));
    for (*role = 0; name && *role < VL_COUNT(names); (*role)++)
        if (strcmp(name, names[*role][0]) == 0 || strcmp(name, names[*role][1]) == 0)
            return VL_OK;
    return vl_fail(err, VL_BAD_DATA, "\"from\" must be system, human or gpt");
}

static vl_status read_message(json_t *message, vl_media_queue *images, vl_conversation *conversation,
                              vl_error *err)
{
    vl_role role;
    VL_TRY(read_role(message, &role, err));
    json_t *text = vl_either_member(message, "content", "value");
    if (!json_is_string(text))
        return vl_fail(err, VL_BAD_DATA, "\"value\" must be text");
    if (role != VL_USER && strstr(json_string_value(text), "<image>"))
        return vl_fail(err, VL_BAD_DATA, "only the user's turns may hold <image>");
    vl_conversation_add_turn(conversation, role)->message = message;
    return vl_add_marked_text(json_string_value(text), json_string_length(text), images, NULL, conversation,
                              err);
}

static vl_status read_record(const vl_reading *reading, vl_conversation *conversation, vl_error *err)
{
    (void)reading;
    json_t *messages = vl_member(conversation->record, "conversations");
    if (!json_array_size(messages))
        return vl_fail(err, VL_BAD_DATA, "the record has no \"conversations\"");
    vl_media_queue images = vl_media_queue_of(conversation->record, false);
    if (!images.count && vl_member(conversation->record, "video"))
        return vl_fail(err, VL_BAD_DATA, "the aguvis format takes no video");
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (read_message(json_array_get(messages, i), &images, conversation, err) != VL_OK)
            return vl_error_locate(err, "message %zu", i + 1);
    conversation->id = vl_member(conversation->record, "id");
    vl_add_other_keys(conversation->record, (const char *const[]){"conversations", images.name, "id", NULL},
                      "", &conversation->unused);
    bool has_surplus_images = images.marks && images.marks < images.count;
    return has_surplus_images ? VL_OK : vl_media_queue_finish(&images, err);
}

const vl_reader vl_aguvis_reader = {.name = "aguvis", .read = read_record, .list_files = list_files};
