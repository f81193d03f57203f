#include "prep/records/conversation.h"

#include "prep/records/fields.h"

#include <stdlib.h>
#include <string.h>

static vl_turn *last_turn(vl_conversation *conversation)
{
    VL_ASSERT(conversation->turns.count > 0);
    return &conversation->turns.items[conversation->turns.count - 1];
}

vl_turn *vl_conversation_add_turn(vl_conversation *conversation, vl_role role)
{
    VL_PUSH(&conversation->turns, (vl_turn){.role = role});
    return last_turn(conversation);
}

vl_media_request *vl_conversation_add_medium(vl_conversation *conversation, bool is_video)
{
    vl_turn *turn = last_turn(conversation);
    VL_PUSH(&turn->parts, (vl_part){.medium = (int32_t)conversation->media.count});
    VL_PUSH(&conversation->media, (vl_media_request){.is_video = is_video});
    return &conversation->media.items[conversation->media.count - 1];
}

void vl_conversation_add_text(vl_conversation *conversation, const char *text, size_t size)
{
    vl_turn *turn = last_turn(conversation);
    if (size)
        VL_PUSH(&turn->parts, (vl_part){text, size, -1});
}

void vl_conversation_take_text(vl_conversation *conversation, char *text)
{
    vl_conversation_add_text(conversation, text, strlen(text));
    vl_strings_take(&conversation->texts, text);
}

json_t *vl_conversation_hold(vl_conversation *conversation, json_t *value)
{
    if (!conversation->held)
        conversation->held = json_array();
    json_array_append_new(conversation->held, value);
    return value;
}

json_t *vl_conversation_fields(const vl_conversation *conversation)
{
    static const char *const left_out[] = {
        "messages", "conversations", "conversation", "texts", "prompt", "completion", "history",
        "tools",    "image",         "images",       "video", "videos", NULL};
    json_t *fields = json_object(), *value;
    const char *name;
    json_object_foreach (conversation->record, name, value)
        if (!vl_is_one_of(name, left_out) && !vl_holds_blob(value))
            json_object_set(fields, name, value);
    return fields;
}

static void free_turns(vl_turns *turns)
{
    for (size_t i = 0; i < turns->count; i++) {
        free(turns->items[i].parts.items);
        json_decref(turns->items[i].calls);
    }
    free(turns->items);
}

void vl_conversation_free(vl_conversation *conversation)
{
    free_turns(&conversation->turns);
    free_turns(&conversation->rejected);
    for (size_t i = 0; i < conversation->media.count; i++)
        vl_sources_free(&conversation->media.items[i].references);
    free(conversation->media.items);
    json_decref(conversation->tools);
    json_decref(conversation->held);
    vl_strings_free(&conversation->unused);
    vl_strings_free(&conversation->texts);
    json_decref(conversation->record);
    *conversation = (vl_conversation){0};
}
