/* StreamingVLM's format: each line is a list of messages, and a file beside it lists the lines' offsets. An
 * answer with a "text_stream" is a timed transcript, which the template deals to the clip's frames. */
#include "prep/records/fields.h"
#include "prep/records/formats/media.h"
#include "prep/records/reader.h"
#include "shared/base/log.h"
#include "shared/files/files.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Seek files. Each is the companion just before its data file. */

typedef struct {
    int64_t *offsets; /* sorted; NULL takes every line */
    size_t count;
} seek_list;

typedef struct {
    const vl_data_files *files;
    seek_list *lists; /* one for each of them */
} seek_lists;

/* X_seeks.jsonl, for X.jsonl or X_with_seeks.jsonl. */
static char *seek_path(const char *path)
{
    size_t size = strlen(path);
    if (vl_ends_with(path, "_with_seeks.jsonl"))
        size -= strlen("_with_seeks.jsonl");
    else if (vl_ends_with(path, ".jsonl"))
        size -= strlen(".jsonl");
    return vl_format("%.*s_seeks.jsonl", (int)size, path);
}

static vl_status list_files(const vl_data_options *options, vl_data_files *files, vl_error *err)
{
    vl_data_files named = {0};
    vl_status status = vl_list_named_files(options, &named, err);
    for (size_t i = 0; i < named.count && status == VL_OK; i++) {
        const vl_data_file *file = &named.items[i];
        char *seeks = seek_path(file->path);
        if (vl_is_file(seeks))
            vl_data_files_add(files, seeks, file->media_folder, file->split)->is_companion = true;
        else
            vl_warn("%s is missing, so every line of %s is a record", seeks, file->path);
        vl_data_files_add(files, file->path, file->media_folder, file->split)->selection = file->selection;
        free(seeks);
    }
    vl_data_files_free(&named);
    return status;
}

static int ascending(const void *first, const void *second)
{
    int64_t a = *(const int64_t *)first, b = *(const int64_t *)second;
    return (a > b) - (a < b);
}

static vl_status read_seeks(const char *path, seek_list *list, vl_error *err)
{
    vl_buffer text = {0};
    vl_status status = vl_file_read(path, VL_GIB, &text, err);
    json_t *offsets = status == VL_OK && text.size ? json_loadb(text.data, text.size, 0, NULL) : NULL;
    vl_buffer_free(&text);
    *list =
        (seek_list){vl_allocate(json_array_size(offsets), sizeof *list->offsets), json_array_size(offsets)};
    bool sound = json_is_array(offsets);
    for (size_t i = 0; i < list->count; i++) {
        sound &= json_is_integer(json_array_get(offsets, i));
        list->offsets[i] = json_integer_value(json_array_get(offsets, i));
    }
    json_decref(offsets);
    qsort(list->offsets, list->count, sizeof *list->offsets, ascending);
    if (status == VL_OK && !sound)
        return vl_fail(err, VL_BAD_DATA, "%s: expected one JSON array of byte offsets", path);
    return status;
}

/* Moves past the first offset if the line starts there. */
static void meet_line(void *context, vl_record_span span)
{
    seek_list *left = context;
    if (left->count && left->offsets[0] == span.offset)
        *left = (seek_list){left->offsets + 1, left->count - 1};
}

static vl_status check_seeks(const char *path, const vl_data_file *file, seek_list list, vl_error *err)
{
    VL_TRY(file->container->scan(file, meet_line, &list, err));
    if (list.count)
        return vl_fail(err, VL_BAD_DATA,
                       "%s: the offset %" PRId64 " is listed twice, or no line of %s starts there; make the "
                       "seek file anew, or remove it to take every line",
                       path, list.offsets[0], file->path);
    return VL_OK;
}

static vl_status open_seeks(const vl_data_options *options, vl_data_files *files, void **state, vl_error *err)
{
    (void)options;
    seek_lists *seeks = *state = vl_allocate(1, sizeof *seeks);
    *seeks = (seek_lists){files, vl_allocate(files->count, sizeof *seeks->lists)};
    for (size_t i = 1; i < files->count; i++) {
        const vl_data_file *companion = &files->items[i - 1];
        if (!companion->is_companion)
            continue;
        VL_TRY(read_seeks(companion->path, &seeks->lists[i], err));
        VL_TRY(check_seeks(companion->path, &files->items[i], seeks->lists[i], err));
    }
    return VL_OK;
}

static void close_seeks(void *state)
{
    seek_lists *seeks = state;
    for (size_t i = 0; i < seeks->files->count; i++)
        free(seeks->lists[i].offsets);
    free(seeks->lists);
    free(seeks);
}

static bool is_listed(const vl_reading *reading, vl_record_span span)
{
    const seek_lists *seeks = reading->state;
    const seek_list *list = &seeks->lists[reading->file - seeks->files->items];
    return !list->offsets || bsearch(&span.offset, list->offsets, list->count, sizeof span.offset, ascending);
}

/* Records */

static json_t *first_part(const json_t *message)
{
    return json_array_get(vl_member(message, "content"), 0);
}

/* The question beside the video is left out, as in the project's own training. */
static vl_status read_stream(const vl_data_options *options, json_t *messages, vl_conversation *conversation,
                             vl_error *err)
{
    json_t *prompt = json_array_get(messages, 0), *answer = json_array_get(messages, 1);
    if (!options->template || strcmp(options->template, "streaming-vlm") != 0)
        return vl_fail(err, VL_BAD_DATA, "a \"text_stream\" needs --template streaming-vlm");
    if (json_array_size(messages) != 2 || !json_is_string(vl_member(first_part(prompt), "video")))
        return vl_fail(
            err, VL_BAD_DATA,
            "a record with a \"text_stream\" has two messages, and the first starts with a video file");
    vl_conversation_add_turn(conversation, VL_USER)->message = prompt;
    vl_media_request *video = vl_conversation_add_medium(conversation, true);
    VL_TRY(vl_media_read(first_part(prompt), video, err));
    video->wishes = (vl_video_rule){.start_seconds = video->wishes.start_seconds,
                                    .end_seconds = video->wishes.end_seconds,
                                    .is_paced = true};
    vl_conversation_add_turn(conversation, VL_ASSISTANT)->message = answer;
    return VL_OK;
}

static vl_status read_record(const vl_reading *reading, vl_conversation *conversation, vl_error *err)
{
    json_t *messages = conversation->record;
    if (!json_is_object(json_array_get(messages, 0)))
        return vl_fail(err, VL_BAD_DATA, "a record must be a list of messages");
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (vl_member(first_part(json_array_get(messages, i)), "text_stream"))
            return read_stream(reading->options, messages, conversation, err);
    conversation->record = json_pack("{s:o}", "messages", messages);
    return vl_chat_reader.read(reading, conversation, err);
}

const vl_reader vl_streaming_vlm_reader = {
    .name = "streaming-vlm",
    .read = read_record,
    .container = &vl_json_lines_container,
    .list_files = list_files,
    .open = open_seeks,
    .close = close_seeks,
    .is_record = is_listed,
    .tries_paths_as_given = true,
};
