#include "prep/samples/annotation.h"

#include "prep/records/fields.h"
#include "shared/text/html.h"
#include "shared/text/json_text.h"

#include <stdlib.h>
#include <unistd.h>

static void set_if_any(json_t *object, const char *key, json_t *value)
{
    if (value)
        json_object_set(object, key, value);
}

/* The prompt */

static json_t *media_part(const vl_media_request *request)
{
    const vl_video_rule *wishes = &request->wishes;
    const struct {
        const char *key;
        double value;
    } numbers[] = {
        {"min_pixels", wishes->min_pixels},
        {"max_pixels", wishes->max_pixels},
        {"total_pixels", wishes->total_pixels},
        {"resized_height", wishes->resized.height},
        {"resized_width", wishes->resized.width},
        {"fps", wishes->fps},
        {"nframes", wishes->frames},
        {"min_frames", wishes->min_frames},
        {"max_frames", wishes->max_frames},
        {"video_start", wishes->start_seconds},
        {"video_end", wishes->end_seconds},
    };
    json_t *part = json_pack("{s:s}", "type", request->is_video ? "video" : "image");
    for (size_t i = 0; i < VL_COUNT(numbers); i++)
        if (numbers[i].value != 0)
            json_object_set_new(part, numbers[i].key, json_real(numbers[i].value));
    return part;
}

static json_t *message_of(const vl_conversation *conversation, const vl_turn *turn)
{
    json_t *content = json_array(),
           *message = json_pack("{s:s, s:o}", "role", vl_role_name(turn->role), "content", content);
    for (size_t i = 0; i < turn->parts.count; i++) {
        const vl_part *part = &turn->parts.items[i];
        json_array_append_new(
            content, part->text ? json_pack("{s:s, s:s%}", "type", "text", "text", part->text, part->size)
                                : media_part(&conversation->media.items[part->medium]));
    }
    set_if_any(message, "tool_calls", turn->calls);
    set_if_any(message, "reasoning_content", turn->reasoning);
    set_if_any(message, "name", json_object_get(turn->message, "name"));
    set_if_any(message, "tool_call_id", json_object_get(turn->message, "tool_call_id"));
    if (turn->untrained)
        json_object_set_new(message, "weight", json_integer(0));
    return message;
}

static const vl_turn *last_answer(const vl_conversation *conversation)
{
    size_t count = conversation->turns.count;
    return count && conversation->turns.items[count - 1].role == VL_ASSISTANT
               ? &conversation->turns.items[count - 1]
               : NULL;
}

static json_t *prompt_of(const vl_conversation *conversation)
{
    json_t *messages = json_array();
    for (size_t i = 0; i < conversation->turns.count - (last_answer(conversation) != NULL); i++)
        json_array_append_new(messages, message_of(conversation, &conversation->turns.items[i]));
    return messages;
}

/* The references */

static json_t *references_of(const vl_draft *draft)
{
    const vl_turn *answer = last_answer(&draft->conversation);
    bool tokens_hold_it =
        !draft->was_truncated && (size_t)draft->sequence.prompt_tokens < draft->sequence.ids.count;
    if (draft->conversation.references || !answer || tokens_hold_it)
        return json_incref(draft->conversation.references);
    vl_buffer text = {0};
    for (size_t i = 0; i < answer->parts.count; i++)
        if (answer->parts.items[i].text)
            vl_buffer_append(&text, answer->parts.items[i].text, answer->parts.items[i].size);
    json_t *references = json_pack("[s%]", text.data ? text.data : "", text.size);
    vl_buffer_free(&text);
    return references;
}

/* The other fields */

static bool holds_data_uri(json_t *value)
{
    const char *text = json_string_value(value);
    bool found = text && (vl_starts_with(text, "data:image/") || vl_starts_with(text, "data:video/"));
    for (size_t i = 0; !found && i < json_array_size(value); i++)
        found = holds_data_uri(json_array_get(value, i));
    for (void *at = json_object_iter(value); !found && at; at = json_object_iter_next(value, at))
        found = holds_data_uri(json_object_iter_value(at));
    return found;
}

/* Rewards also get the media's names as the record has them. What is longer is bare base64. */
static void add_media_names(const json_t *record, json_t *fields)
{
    enum { LONGEST_NAMES = 64 * VL_KIB };
    static const char *const names[] = {"image", "images", "video", "videos"};
    for (size_t i = 0; i < VL_COUNT(names); i++) {
        json_t *value = vl_member(record, names[i]);
        if (value && !vl_holds_blob(value) && json_dumpb(value, NULL, 0, JSON_ENCODE_ANY) <= LONGEST_NAMES)
            json_object_set(fields, names[i], value);
    }
}

static json_t *fields_of(const vl_data_options *options, const vl_conversation *conversation)
{
    json_t *fields = vl_conversation_fields(conversation), *value;
    if (vl_tasks[options->task].rolls_out)
        add_media_names(conversation->record, fields);
    const char *name;
    void *following;
    json_object_foreach_safe(fields, following, name, value) if (holds_data_uri(value))
        json_object_del(fields, name);
    return fields;
}

/* The media */

static json_t *sizes_of(const vl_draft *draft)
{
    json_t *sizes = json_array();
    for (size_t i = 0; i < draft->sequence.media.count; i++) {
        const vl_fitted_medium *fitted = &draft->media[draft->sequence.media.items[i].source];
        json_array_append_new(sizes, json_pack("[iiii]", fitted->source.width, fitted->source.height,
                                               fitted->size.width, fitted->size.height));
    }
    return sizes;
}

/* One that a record in any folder can give. */
static json_t *reference_to(vl_source source, bool is_video)
{
    vl_buffer text = {0};
    if (source.bytes) {
        vl_append_data_uri(&text, is_video ? "video/*" : "image/*", source.bytes, source.size);
    } else if (vl_source_kind_of(source) == VL_SOURCE_FILE && source.location[0] != '/') {
        char *here = getcwd(NULL, 0);
        vl_buffer_printf(&text, "%s/%s", here ? here : ".", source.location);
        free(here);
    } else {
        vl_buffer_append_text(&text, source.location);
    }
    if (source.page)
        vl_buffer_printf(&text, "#page=%d", source.page);
    json_t *reference = vl_json_text(text.data);
    vl_buffer_free(&text);
    return reference;
}

static json_t *list_media(const vl_draft *draft, bool videos)
{
    json_t *list = json_array();
    for (size_t i = 0; i < draft->conversation.media.count; i++) {
        const vl_media_request *request = &draft->conversation.media.items[i];
        const vl_sources *sources = &draft->origins[i].sources;
        if (request->is_video != videos)
            continue;
        json_t *entry = request->is_frame_list ? json_array() : reference_to(sources->items[0], videos);
        for (size_t k = 0; request->is_frame_list && k < sources->count; k++)
            json_array_append_new(entry, reference_to(sources->items[k], false));
        json_array_append_new(list, entry);
    }
    return list;
}

char *vl_draft_annotate(const vl_data_options *options, const vl_draft *draft, bool whole)
{
    const vl_conversation *conversation = &draft->conversation;
    json_t *annotation = whole
                             ? json_pack("{s:o*, s:o, s:O*, s:o, s:o}", "references", references_of(draft),
                                         "prompt", prompt_of(conversation), "tools", conversation->tools,
                                         "fields", fields_of(options, conversation), "sizes", sizes_of(draft))
                             : json_object();
    set_if_any(annotation, "id", conversation->id);
    if (conversation->objects)
        json_object_set_new(annotation, "has_objects", json_true());
    json_t *prompt = json_object_get(conversation->record, "prompt");
    if (vl_tasks[options->task].rolls_out && json_is_string(prompt) && !conversation->media.count)
        json_object_set(annotation, "plain_prompt", prompt);
    if (whole && options->keep_media_paths) {
        json_object_set_new(annotation, "images", list_media(draft, false));
        json_object_set_new(annotation, "videos", list_media(draft, true));
    }
    char *text = json_dumps(annotation, JSON_COMPACT);
    json_decref(annotation);
    return text;
}
