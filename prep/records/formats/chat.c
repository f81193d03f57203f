/* The default format: "messages" or "conversations", with marks or typed parts; or a prompt and a label. */
#include "prep/records/formats/media.h"
#include "prep/records/formats/tools.h"
#include "prep/records/parse.h"
#include "prep/records/reader.h"
#include "shared/data/task.h"

#include <string.h>
#include <strings.h>

typedef struct {
    vl_conversation *conversation;
    vl_media_queue images, videos;
    const char *default_prompt; /* or NULL */
} chat;

static const struct {
    const char *name;
    vl_role role;
    bool is_call; /* the content is a tool call */
} roles[] = {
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

static void add_plain_text(chat *reader, const json_t *text)
{
    vl_conversation_add_text(reader->conversation, json_string_value(text), json_string_length(text));
}

static vl_status add_marked_text(chat *reader, const json_t *text, vl_error *err)
{
    return vl_add_marked_text(json_string_value(text), json_string_length(text), &reader->images,
                              &reader->videos, reader->conversation, err);
}

/* A part's type, which may go unsaid where its keys tell it. */
static const char *part_type(const json_t *part)
{
    static const char *const keys[] = {"type", "image", "image_url", "video", "video_url", "text"};
    for (size_t i = 0; i < VL_COUNT(keys); i++)
        if (vl_member(part, keys[i]))
            return i ? keys[i] : json_string_value(vl_member(part, "type"));
    return NULL;
}

static vl_status read_part(chat *reader, vl_role role, json_t *part, vl_error *err)
{
    const char *type = json_is_string(part) ? "text" : part_type(part);
    if (!type)
        return vl_fail(err, VL_BAD_DATA, "a part of the content has no \"type\"");
    if (strcmp(type, "text") == 0) {
        json_t *text = json_is_string(part) ? part : vl_member(part, "text");
        if (!json_is_string(text))
            return vl_fail(err, VL_BAD_DATA, "a text part has no \"text\"");
        add_plain_text(reader, text);
        return VL_OK;
    }

    bool is_video = strcmp(type, "video") == 0 || strcmp(type, "video_url") == 0;
    if (!is_video && strcmp(type, "image") != 0 && strcmp(type, "image_url") != 0)
        return vl_fail(err, VL_BAD_DATA, "a part has the type \"%.40s\"; the types are text, image and video",
                       type);
    if (role == VL_ASSISTANT)
        return vl_fail(err, VL_BAD_DATA, "an answer holds an image or video, but the model writes only text");
    if (!vl_media_reference(part, is_video))
        return vl_media_queue_take(is_video ? &reader->videos : &reader->images, part, reader->conversation,
                                   err);
    return vl_media_read(part, vl_conversation_add_medium(reader->conversation, is_video), err);
}

static vl_status read_content(chat *reader, vl_role role, json_t *content, vl_error *err)
{
    if (json_is_string(content) && role != VL_ASSISTANT)
        return add_marked_text(reader, content, err);
    if (json_is_string(content))
        return read_part(reader, role, content, err);
    if (!json_is_array(content))
        return vl_fail(err, VL_BAD_DATA, "\"content\" or \"value\" must be text or a list of parts");
    for (size_t i = 0; i < json_array_size(content); i++)
        VL_TRY(read_part(reader, role, json_array_get(content, i), err));
    return VL_OK;
}

static vl_status read_message(chat *reader, json_t *message, vl_error *err)
{
    const char *name = json_string_value(vl_either_member(message, "role", "from"));
    if (!name)
        return vl_fail(err, VL_BAD_DATA, "no \"role\" or \"from\"");
    size_t row = 0;
    while (row < VL_COUNT(roles) && strcasecmp(name, roles[row].name) != 0)
        row++;
    if (row == VL_COUNT(roles))
        return vl_fail(err, VL_BAD_DATA, "the role \"%.40s\" is none of system, user, assistant and tool",
                       name);

    vl_turn *turn = vl_conversation_add_turn(reader->conversation, roles[row].role);
    json_t *content = vl_either_member(message, "content", "value"), *weight = vl_member(message, "weight");
    if (weight &&
        (!json_is_number(weight) || (json_number_value(weight) != 0 && json_number_value(weight) != 1)))
        return vl_fail(err, VL_BAD_DATA, "\"weight\" must be 0 or 1");
    turn->message = message;
    turn->untrained = weight && json_number_value(weight) == 0;
    if (turn->role == VL_ASSISTANT) {
        json_t *calls =
            roles[row].is_call ? content : vl_either_member(message, "tool_calls", "function_call");
        VL_TRY(vl_tool_calls_read(calls, &turn->calls, err));
        if (turn->calls.count && (!content || roles[row].is_call))
            return VL_OK;
    }
    return read_content(reader, turn->role, content, err);
}

static vl_status read_messages(chat *reader, json_t *messages, vl_error *err)
{
    if (!json_array_size(messages))
        return vl_fail(err, VL_BAD_DATA,
                       "\"messages\" or \"conversations\" must be a list with a message in it");
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (read_message(reader, json_array_get(messages, i), err) != VL_OK)
            return vl_error_locate(err, "message %zu", i + 1);
    return VL_OK;
}

static bool has_mark(const json_t *prompt)
{
    const char *text = json_string_value(prompt);
    return text && (strstr(text, "<image>") || strstr(text, "<video>"));
}

/* The media stand where the prompt marks them, or else before it. */
static vl_status read_prompt(chat *reader, json_t *prompt, vl_error *err)
{
    if (prompt && !json_is_string(prompt))
        return vl_fail(err, VL_BAD_DATA, "\"prompt\" must be text");
    if (!json_string_length(prompt) && !reader->images.count && !reader->videos.count)
        return vl_fail(err, VL_BAD_DATA,
                       "the record has no \"image\", \"video\", \"prompt\" or \"messages\"");
    vl_conversation_add_turn(reader->conversation, VL_USER);
    if (has_mark(prompt))
        return add_marked_text(reader, prompt, err);
    while (reader->images.marks < reader->images.count)
        VL_TRY(vl_media_queue_take(&reader->images, NULL, reader->conversation, err));
    while (reader->videos.marks < reader->videos.count)
        VL_TRY(vl_media_queue_take(&reader->videos, NULL, reader->conversation, err));
    add_plain_text(reader, prompt);
    if (!prompt && reader->default_prompt)
        vl_conversation_add_text(reader->conversation, reader->default_prompt,
                                 strlen(reader->default_prompt));
    return VL_OK;
}

/* A "system" key yields to a system message. */
static void read_system_key(chat *reader, const json_t *system, const json_t *first_message)
{
    const char *first_role = json_string_value(vl_either_member(first_message, "role", "from"));
    if (json_string_length(system) && !(first_role && strcasecmp(first_role, "system") == 0)) {
        vl_conversation_add_turn(reader->conversation, VL_SYSTEM);
        add_plain_text(reader, system);
    }
}

static vl_status read_chat(const vl_reading *reading, vl_conversation *conversation, vl_error *err)
{
    json_t *record = conversation->record, *messages = vl_either_member(record, "messages", "conversations");
    if (!json_is_object(record))
        return vl_fail(err, VL_BAD_DATA, "a record must be a JSON object");
    conversation->label = vl_member(record, "label");
    if (!messages && vl_tasks[reading->options->task].learns_answers) {
        vl_error_set(err, VL_BAD_DATA, "the record has no \"messages\" or \"conversations\"");
        return conversation->label
                   ? vl_error_advise(err, "to learn its \"label\", pass --task %s", vl_task_with_targets())
                   : VL_BAD_DATA;
    }

    chat reader = {conversation, vl_media_queue_of(record, false), vl_media_queue_of(record, true),
                   reading->options->default_prompt};
    read_system_key(&reader, vl_member(record, "system"), json_array_get(messages, 0));
    VL_TRY(vl_tools_read(vl_member(record, "tools"), &conversation->tools, err));
    VL_TRY(messages ? read_messages(&reader, messages, err)
                    : read_prompt(&reader, vl_member(record, "prompt"), err));
    VL_TRY(vl_media_queue_finish(&reader.images, err));
    return vl_media_queue_finish(&reader.videos, err);
}

const vl_reader vl_chat_reader = {.name = "chat", .read = read_chat};
