#include "prep/records/formats/chat.h"

#include "shared/data/listing.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define WRITTEN_OUT_MARK "<|vision_start|><|image_pad|><|vision_end|>"

typedef struct {
    vl_conversation *conversation;
    vl_media_queue *queues; /* of images, and of videos */
    bool lists_parts[2];    /* the queue also holds the media that parts name */
    bool has_marks;         /* or any other place for a medium */
} chat;

typedef struct {
    const char *name;
    vl_role role;
    bool is_call; /* the content is a tool call */
} role_name;

static const role_name roles[] = {
    {"user", VL_USER},
    {"human", VL_USER},
    {"assistant", VL_ASSISTANT},
    {"gpt", VL_ASSISTANT},
    {"model", VL_ASSISTANT},
    {"system", VL_SYSTEM},
    {"developer", VL_SYSTEM},
    {"tool", VL_TOOL},
    {"observation", VL_TOOL},
    {"function", VL_TOOL},
    {"tool_response", VL_TOOL},
    {"function_call", VL_ASSISTANT, true},
    {"tool_call", VL_ASSISTANT, true},
};

static const role_name *role_of(const json_t *message)
{
    const char *name = json_string_value(vl_either_member(message, "role", "from"));
    for (size_t i = 0; name && i < VL_COUNT(roles); i++)
        if (strcasecmp(name, roles[i].name) == 0)
            return &roles[i];
    return NULL;
}

bool vl_message_is_question(const json_t *message)
{
    const role_name *role = role_of(message);
    return role && role->role == VL_USER;
}

bool vl_message_is_answer(const json_t *message)
{
    const role_name *role = role_of(message);
    return role && role->role == VL_ASSISTANT;
}

bool vl_messages_open_with_system(const json_t *messages)
{
    const role_name *first = role_of(json_array_get(messages, 0));
    return first && first->role == VL_SYSTEM;
}

static vl_turn *last_turn(const chat *reader)
{
    return &reader->conversation->turns.items[reader->conversation->turns.count - 1];
}

/* Parts */

/* A part's type, which may go unsaid where its keys tell it. */
static const char *part_type(const json_t *part)
{
    static const char *const keys[] = {"type", "image", "image_url", "video", "video_url", "text"};
    for (size_t i = 0; i < VL_COUNT(keys); i++)
        if (vl_member(part, keys[i]))
            return i ? keys[i] : json_string_value(vl_member(part, "type"));
    return json_is_string(part) ? "text" : NULL;
}

static bool is_media_part(const json_t *part, bool is_video)
{
    static const char *const types[][3] = {{"image", "image_url", NULL}, {"video", "video_url", NULL}};
    const char *type = part_type(part);
    return type && vl_is_one_of(type, types[is_video]);
}

static vl_status read_media_part(chat *reader, json_t *part, bool is_video, vl_error *err)
{
    if (last_turn(reader)->role == VL_ASSISTANT)
        return vl_fail(err, VL_BAD_DATA, "an answer holds an image or video, but the model writes only text");
    vl_media_queue *queue = &reader->queues[is_video];
    json_t *named = vl_media_reference(part, is_video);
    if (named && !reader->lists_parts[is_video])
        return vl_media_read(part, vl_conversation_add_medium(reader->conversation, is_video), err);
    if (named && !vl_media_queue_may_hold(queue, named))
        return vl_fail(err, VL_BAD_DATA, "a part names another file than \"%s\" has in its place",
                       queue->name);
    return vl_media_queue_take(queue, part, reader->conversation, err);
}

static vl_status read_reasoning(chat *reader, json_t *text, vl_error *err)
{
    vl_turn *turn = last_turn(reader);
    if (vl_is_empty(text))
        return VL_OK;
    if (!json_is_string(text) || turn->role != VL_ASSISTANT || turn->reasoning)
        return vl_fail(err, VL_BAD_DATA, "reasoning must be one text, and belong to an answer");
    turn->reasoning = text;
    return VL_OK;
}

static vl_status read_part(chat *reader, json_t *part, vl_error *err)
{
    const char *type = part_type(part);
    if (!type)
        return vl_fail(err, VL_BAD_DATA, "a part of the content has no \"type\"");
    if (is_media_part(part, false) || is_media_part(part, true))
        return read_media_part(reader, part, is_media_part(part, true), err);
    if (strcmp(type, "thinking") == 0 || strcmp(type, "reasoning") == 0)
        return read_reasoning(reader, vl_either_member(part, type, "text"), err);
    if (strcmp(type, "text") != 0)
        return vl_fail(err, VL_BAD_DATA,
                       "a part has the type \"%.40s\"; the types are text, image, video and thinking", type);
    json_t *text = json_is_string(part) ? part : vl_member(part, "text");
    if (!json_is_string(text))
        return vl_fail(err, VL_BAD_DATA, "a text part has no \"text\"");
    vl_conversation_add_text(reader->conversation, json_string_value(text), json_string_length(text));
    return VL_OK;
}

/* Pictures that a prompt's text names, as Qwen-VL's first data did */

typedef struct {
    const char *start, *end; /* of the tags and all between them */
    char *reference;         /* NULL where the tags stand for the next listed picture */
} tagged_picture;

static bool find_between(const char *text, const char *opening, const char *closing, tagged_picture *found)
{
    for (const char *start = text; (start = strstr(start, opening)); start++) {
        const char *inside = start + strlen(opening), *end = inside + strcspn(inside, "<\n");
        if (!vl_starts_with(end, closing))
            continue;
        char *reference = vl_duplicate(inside, (size_t)(end - inside));
        if ((strchr(reference, '.') && vl_names_a_picture(reference)) ||
            vl_source_kind_of((vl_source){reference}) != VL_SOURCE_FILE) {
            *found = (tagged_picture){start, end + strlen(closing), reference};
            return true;
        }
        free(reference);
    }
    return false;
}

/* Only a record that places no medium otherwise has them. One with listed pictures names no others. */
static bool find_tagged(const chat *reader, const char *text, tagged_picture *found)
{
    if (reader->has_marks)
        return false;
    if (reader->queues[false].count) {
        const char *start = strstr(text, WRITTEN_OUT_MARK);
        *found = (tagged_picture){start, start ? start + strlen(WRITTEN_OUT_MARK) : NULL};
        return start;
    }
    return find_between(text, "<img>", "</img>", found) ||
           find_between(text, "<|vision_start|>", "<|vision_end|>", found);
}

static vl_status read_prompt_text(chat *reader, const json_t *content, vl_error *err)
{
    vl_conversation *conversation = reader->conversation;
    const char *text = json_string_value(content), *end = text + json_string_length(content);
    for (tagged_picture found; find_tagged(reader, text, &found); text = found.end) {
        vl_conversation_add_text(conversation, text, (size_t)(found.start - text));
        if (found.reference) {
            vl_media_request *request = vl_conversation_add_medium(conversation, false);
            VL_PUSH(&request->references, (vl_source){found.reference});
        } else {
            VL_TRY(vl_media_queue_take(&reader->queues[false], NULL, conversation, err));
        }
    }
    return vl_add_marked_text(text, (size_t)(end - text), &reader->queues[false], &reader->queues[true],
                              conversation, err);
}

static vl_status read_content(chat *reader, json_t *content, vl_error *err)
{
    if (json_is_string(content))
        return last_turn(reader)->role == VL_ASSISTANT ? read_part(reader, content, err)
                                                       : read_prompt_text(reader, content, err);
    if (!json_is_array(content))
        return vl_fail(err, VL_BAD_DATA,
                       "\"content\" or \"value\" must be text or a list of parts, but is %s",
                       vl_kind_of(content));
    for (size_t i = 0; i < json_array_size(content); i++)
        VL_TRY(read_part(reader, json_array_get(content, i), err));
    return VL_OK;
}

/* Messages */

#define REASONING_KEYS "reasoning_content", "reasoning", "thinking"

typedef enum { UNSAID, TRAINED, UNTRAINED } training;

static vl_status read_training(const json_t *message, training *said, vl_error *err)
{
    *said = UNSAID;
    for (const char *const *key = (const char *const[]){VL_LOSS_KEYS, NULL}; *key; key++) {
        json_t *value = vl_member(message, *key);
        double weight = json_is_number(value) ? json_number_value(value) : json_is_true(value);
        if (value && ((!json_is_number(value) && !json_is_boolean(value)) || (weight != 0 && weight != 1)))
            return vl_fail(err, VL_BAD_DATA, "\"%s\" must be 0 or 1, or false or true", *key);
        if (value && *said != UNTRAINED)
            *said = weight == 0 ? UNTRAINED : TRAINED;
    }
    return VL_OK;
}

/* A tool call that follows an answer, or another call, is part of that turn. */
static vl_status begin_turn(chat *reader, const role_name *role, json_t *message, vl_error *err)
{
    training said;
    VL_TRY(read_training(message, &said, err));
    if (!role->is_call || !reader->conversation->turns.count || last_turn(reader)->role != VL_ASSISTANT) {
        vl_turn *turn = vl_conversation_add_turn(reader->conversation, role->role);
        turn->message = message;
        turn->untrained = said == UNTRAINED;
        return VL_OK;
    }
    vl_turn *turn = last_turn(reader);
    if (!turn->parts.count && !turn->calls && !turn->reasoning && said != UNSAID)
        turn->untrained = said == UNTRAINED;
    bool inherits = said == UNSAID && turn->calls;
    if (!inherits && turn->untrained != (said == UNTRAINED))
        return vl_fail(
            err, VL_BAD_DATA,
            "this call and the message before it make one turn, but only one of them is to be trained");
    return VL_OK;
}

static vl_status read_message(chat *reader, json_t *message, vl_error *err)
{
    static const char *const known[] = {"role",       "from",          "content", "value",
                                        "tool_calls", "function_call", "name",    "tool_call_id",
                                        VL_LOSS_KEYS, REASONING_KEYS,  NULL};
    const role_name *role = role_of(message);
    const char *name = json_string_value(vl_either_member(message, "role", "from"));
    if (!name)
        return vl_fail(err, VL_BAD_DATA, "no \"role\" or \"from\"");
    if (!role)
        return vl_fail(err, VL_BAD_DATA, "the role \"%.40s\" is none of system, user, assistant and tool",
                       name);
    VL_TRY(begin_turn(reader, role, message, err));
    vl_add_other_keys(message, known, "a turn's ", &reader->conversation->unused);

    vl_turn *turn = last_turn(reader);
    json_t *content = vl_either_member(message, "content", "value");
    if (turn->role != VL_ASSISTANT)
        return read_content(reader, content, err);
    for (const char *const *key = (const char *const[]){REASONING_KEYS, NULL}; *key; key++)
        if (!json_equal(vl_member(message, *key), turn->reasoning)) /* some servers write it under two keys */
            VL_TRY(read_reasoning(reader, vl_member(message, *key), err));
    json_t *calls = role->is_call ? content : vl_either_member(message, "tool_calls", "function_call");
    VL_TRY(vl_tool_calls_read(calls, &turn->calls, err));
    return turn->calls && (!content || role->is_call) ? VL_OK : read_content(reader, content, err);
}

/* Where the media stand */

static size_t count_text(const json_t *content, const char *wanted)
{
    size_t count = 0;
    const char *at = json_string_value(content), *end = at ? at + json_string_length(content) : NULL;
    for (; at && (at = memmem(at, (size_t)(end - at), wanted, strlen(wanted))); at++)
        count++;
    return count;
}

static void survey(chat *reader, const json_t *messages, bool is_video)
{
    size_t places = 0, named = 0;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const role_name *role = role_of(json_array_get(messages, i));
        json_t *content = vl_either_member(json_array_get(messages, i), "content", "value");
        if (!role || role->role == VL_ASSISTANT)
            continue;
        places += count_text(content, is_video ? "<video>" : "<image>");
        for (size_t k = 0; k < json_array_size(content); k++) {
            bool is_place = is_media_part(json_array_get(content, k), is_video);
            places += is_place;
            named += is_place && vl_media_reference(json_array_get(content, k), is_video);
        }
    }
    reader->has_marks |= places > 0;
    reader->lists_parts[is_video] = named && places == reader->queues[is_video].count;
}

/* Moves the last turn's last `count` parts to its start. */
static void move_to_front(vl_turn *turn, size_t count)
{
    size_t others = turn->parts.count - count;
    vl_part *moved = vl_duplicate(turn->parts.items + others, count * sizeof *moved);
    memmove(turn->parts.items + count, turn->parts.items, others * sizeof *moved);
    memcpy(turn->parts.items, moved, count * sizeof *moved);
    free(moved);
}

/* Media that nothing places stand at the start of the user's first turn, which is the last one so far. */
static vl_status place_unmarked(chat *reader, vl_error *err)
{
    for (vl_media_queue *queue = reader->queues; queue < reader->queues + 2; queue++)
        while (queue->marks < queue->count)
            VL_TRY(vl_media_queue_take(queue, NULL, reader->conversation, err));
    move_to_front(last_turn(reader), reader->conversation->media.count);
    return VL_OK;
}

static bool has_written_out_mark(const json_t *messages)
{
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (count_text(vl_either_member(json_array_get(messages, i), "content", "value"), WRITTEN_OUT_MARK))
            return true;
    return false;
}

vl_status vl_messages_read(json_t *messages, vl_media_queue queues[2], vl_conversation *conversation,
                           vl_error *err)
{
    chat reader = {conversation, queues};
    survey(&reader, messages, false);
    survey(&reader, messages, true);
    bool is_unplaced =
        !reader.has_marks && queues[0].count + queues[1].count > 0 && !has_written_out_mark(messages);
    reader.has_marks |= is_unplaced;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        if (read_message(&reader, json_array_get(messages, i), err) != VL_OK)
            return vl_error_locate(err, "message %zu", i + 1);
        if (is_unplaced && last_turn(&reader)->role == VL_USER) {
            VL_TRY(place_unmarked(&reader, err));
            is_unplaced = false;
        }
    }
    return VL_OK;
}
