/* The default format: a chat in any of the shapes of shapes.c, with its media beside it or within it. */
#include "prep/records/formats/chat.h"
#include "shared/data/task.h"

static bool is_filled(const json_t *value)
{
    return !vl_is_empty(value);
}

static bool is_false(const json_t *value)
{
    return json_is_false(value);
}

#define PREFERENCE "belongs to a preference pair, which --task dpo learns from"
#define UNWANTED "is false, which marks an answer that must not be learned"

/* Fields that change what a record means, and that nothing here honours. */
static const struct {
    const char *name;
    bool (*applies)(const json_t *value);
    bool concerns_answers; /* and so does not matter where none is learned */
    const char *meaning;
} refused_fields[] = {
    {"rejected", is_filled, true, PREFERENCE},
    {"rejected_response", is_filled, true, PREFERENCE},
    {"rejected_messages", is_filled, true, PREFERENCE},
    {"rejected_images", is_filled, true, PREFERENCE},
    {"chosen", is_filled, true, PREFERENCE},
    {"label", is_false, true, UNWANTED},
    {"kto_tag", is_false, true, UNWANTED},
    {"loss", is_false, true, UNWANTED},
    {"audios", is_filled, false, "holds sound, which no model here hears"},
    {"audio", is_filled, false, "holds sound, which no model here hears"},
    {"chat_template_kwargs", is_filled, false, "would change the template for this record alone"},
};

static vl_status refuse_fields(const vl_shaping *shaping, vl_error *err)
{
    bool learns_answers =
        vl_tasks[shaping->options->task].learns_answers && !vl_answers_are_optional(shaping->options);
    for (size_t i = 0; i < VL_COUNT(refused_fields); i++) {
        const char *name = refused_fields[i].name;
        if ((learns_answers || !refused_fields[i].concerns_answers) &&
            refused_fields[i].applies(vl_member(shaping->unread, name)))
            return vl_fail(err, VL_BAD_DATA, "\"%s\" %s; --columns '{\"%s\": null}' would ignore it", name,
                           refused_fields[i].meaning, name);
    }
    return VL_OK;
}

static vl_media_queue take_media(vl_shaping *shaping, bool is_video)
{
    vl_media_queue queue = vl_media_queue_of(shaping->conversation->record, is_video);
    if (queue.count)
        vl_take_field(shaping, queue.name);
    if (queue.count && is_video) {
        vl_take_field(shaping, "video_start");
        vl_take_field(shaping, "video_end");
    }
    return queue;
}

/* A "system" field yields to a system message, and is then listed as unused. */
static vl_status read_system(vl_shaping *shaping, json_t *system, const json_t *messages, vl_error *err)
{
    if (vl_is_empty(system))
        return VL_OK;
    if (vl_messages_open_with_system(messages)) {
        vl_strings_add(&shaping->conversation->unused, "system");
        return VL_OK;
    }
    if (!json_is_string(system))
        return vl_fail(err, VL_BAD_DATA, "\"system\" must be text, but is %s", vl_kind_of(system));
    vl_conversation_add_turn(shaping->conversation, VL_SYSTEM);
    vl_conversation_add_text(shaping->conversation, json_string_value(system), json_string_length(system));
    return VL_OK;
}

/* Training without its pictures is never meant. A chat that marks none may well name its source's file. */
static bool has_stray_media(const vl_shaping *shaping, bool has_marks)
{
    const char *name;
    json_t *value;
    json_object_foreach (shaping->unread, name, value)
        if (vl_looks_like_media(value) && (has_marks || shaping->is_exchange || vl_holds_blob(value)))
            return true;
    return false;
}

static vl_status read_fields(vl_shaping *shaping, vl_error *err)
{
    vl_conversation *conversation = shaping->conversation;
    conversation->id = vl_take_field(shaping, "id");
    conversation->label = vl_member(conversation->record, "label");
    if (vl_tasks[shaping->options->task].has_targets)
        vl_take_field(shaping, "label");
    if (shaping->options->answers_optional)
        vl_take_field(shaping, "max_new_tokens");
    json_t *objects = vl_member(conversation->record, "objects");
    if (vl_either_member(objects, "ref", "bbox"))
        conversation->objects = vl_take_field(shaping, "objects");
    json_t *system = vl_take_field(shaping, "system");
    vl_media_queue queues[2];
    queues[0] = take_media(shaping, false);
    queues[1] = take_media(shaping, true);
    VL_TRY(vl_tools_read(vl_take_field(shaping, "tools"), &conversation->tools, err));
    vl_pair_messages pair = {0};
    if (vl_tasks[shaping->options->task].has_pairs)
        VL_TRY(vl_pair_take_answers(shaping, &pair, err));
    VL_TRY(refuse_fields(shaping, err));
    VL_TRY(shaping->is_pair ? vl_pair_find_prompt(shaping, &pair, err)
                            : vl_shape_messages(shaping, &pair.prompt, err));
    json_t *messages = pair.prompt;
    VL_TRY(read_system(shaping, system, messages, err));
    VL_TRY(vl_messages_read(messages, queues, conversation, err));
    if (shaping->is_pair)
        VL_TRY(vl_pair_read_answers(&pair, conversation, err));
    if (!conversation->media.count && has_stray_media(shaping, queues[0].marks || queues[1].marks))
        return vl_propose_media_columns(shaping, err);
    VL_TRY(vl_media_queue_finish(&queues[0], err));
    return vl_media_queue_finish(&queues[1], err);
}

static vl_status read_chat(const vl_reading *reading, vl_conversation *conversation, vl_error *err)
{
    if (!json_is_object(conversation->record))
        return vl_fail(err, VL_BAD_DATA, "a record must be a JSON object");
    vl_parse_nested_fields(conversation->record);
    vl_shaping shaping = {reading->options, conversation, json_copy(conversation->record)};
    vl_status status = read_fields(&shaping, err);
    if (!vl_tasks[reading->options->task].rolls_out) /* rewards get them all */
        vl_add_other_keys(shaping.unread, (const char *const[]){NULL}, "", &conversation->unused);
    json_decref(shaping.unread);
    return status;
}

const vl_reader vl_chat_reader = {.name = "chat", .read = read_chat};
