#include "prep/records/formats/chat.h"

static json_t *role_in(const json_t *message)
{
    return vl_either_member(message, "role", "from");
}

/* An answer may be text, a list of parts, a message, or a list of messages. */
static vl_status take_answer(vl_shaping *shaping, const char *name, json_t **messages, vl_error *err)
{
    json_t *value = vl_take_field(shaping, name);
    if (!json_is_string(value) && vl_is_empty(value))
        return VL_OK;
    if (*messages)
        return vl_fail(err, VL_BAD_DATA, "\"%s\" is a second rejected answer; a pair has one", name);
    if (role_in(json_array_get(value, 0)))
        *messages = json_copy(value);
    else if (role_in(value))
        *messages = json_pack("[O]", value);
    else if (json_is_string(value) || vl_member(json_array_get(value, 0), "type"))
        *messages = json_pack("[{s:s, s:O}]", "role", "assistant", "content", value);
    else
        return vl_fail(err, VL_BAD_DATA, "\"%s\" must be text, a message or a list of messages, but is %s",
                       name, json_is_array(value) ? "a list of other things" : vl_kind_of(value));
    vl_conversation_hold(shaping->conversation, *messages);
    return VL_OK;
}

vl_status vl_pair_take_answers(vl_shaping *shaping, vl_pair_messages *pair, vl_error *err)
{
    *pair = (vl_pair_messages){0};
    VL_TRY(take_answer(shaping, "chosen", &pair->chosen, err));
    VL_TRY(take_answer(shaping, "rejected", &pair->rejected, err));
    VL_TRY(take_answer(shaping, "rejected_response", &pair->rejected, err));
    VL_TRY(take_answer(shaping, "rejected_messages", &pair->rejected, err));
    json_t *pictures = vl_take_field(shaping, "rejected_images");
    if (!vl_is_empty(pictures) && !json_equal(pictures, vl_member(shaping->conversation->record, "images")))
        return vl_fail(
            err, VL_BAD_DATA,
            "\"rejected_images\" gives the rejected answer other pictures, but a pair shares its prompt");
    if (pair->rejected && shaping->conversation->objects)
        return vl_fail(err, VL_BAD_DATA,
                       "\"objects\" cannot be filled into a pair; write the boxes into both answers");
    shaping->is_pair = pair->rejected;
    if (pair->rejected || shaping->options->answers_optional)
        return VL_OK;
    return vl_fail(err, VL_BAD_DATA,
                   "the record is no pair, since it has no \"rejected\" or \"rejected_response\"; "
                   "--columns '{\"worse\": \"rejected\"}' would rename a field");
}

/* Moves the messages from `first` on to a new list. */
static json_t *cut_off(vl_conversation *conversation, json_t *messages, size_t first)
{
    json_t *tail = vl_conversation_hold(conversation, json_array());
    while (json_array_size(messages) > first) {
        json_array_append(tail, json_array_get(messages, first));
        json_array_remove(messages, first);
    }
    return tail;
}

/* Where the answers that end a chat begin. */
static size_t last_answer_in(const json_t *messages)
{
    size_t first = json_array_size(messages);
    while (first && vl_message_is_answer(json_array_get(messages, first - 1)))
        first--;
    return first;
}

static bool is_whole_chat(const json_t *messages)
{
    return messages && !vl_message_is_answer(json_array_get(messages, 0));
}

/* The prompt of two whole chats is what they share, up to an answer. */
static vl_status split_chats(vl_conversation *conversation, vl_pair_messages *pair, vl_error *err)
{
    size_t shared = 0, most = VL_MIN(last_answer_in(pair->chosen), last_answer_in(pair->rejected));
    while (shared < most &&
           json_equal(json_array_get(pair->chosen, shared), json_array_get(pair->rejected, shared)))
        shared++;
    pair->prompt = pair->chosen;
    pair->chosen = cut_off(conversation, pair->chosen, shared);
    pair->rejected = cut_off(conversation, pair->rejected, shared);
    if (is_whole_chat(pair->chosen) || is_whole_chat(pair->rejected))
        return vl_fail(err, VL_BAD_DATA,
                       "the chosen and the rejected chat must share a prompt and then answer it, but message "
                       "%zu is neither shared nor an answer in both",
                       shared + 1);
    return VL_OK;
}

vl_status vl_pair_find_prompt(vl_shaping *shaping, vl_pair_messages *pair, vl_error *err)
{
    vl_conversation *conversation = shaping->conversation;
    if (is_whole_chat(pair->chosen)) {
        /* Such data sets repeat the question and the chosen chat under these names. */
        vl_take_field(shaping, "prompt");
        vl_take_field(shaping, "messages");
    } else {
        VL_TRY(vl_shape_messages(shaping, &pair->prompt, err));
        json_t *answer = cut_off(conversation, pair->prompt, last_answer_in(pair->prompt));
        if (!pair->chosen && !json_array_size(answer))
            return vl_fail(err, VL_BAD_DATA, "the record has a rejected answer, but no \"chosen\" one");
        pair->chosen = pair->chosen ? pair->chosen : answer;
        if (!is_whole_chat(pair->rejected))
            return VL_OK;
        json_array_extend(pair->prompt, pair->chosen);
        pair->chosen = pair->prompt;
    }
    if (is_whole_chat(pair->rejected))
        return split_chats(conversation, pair, err);
    pair->prompt = pair->chosen;
    pair->chosen = cut_off(conversation, pair->prompt, last_answer_in(pair->prompt));
    return VL_OK;
}

static vl_status read_answer(json_t *messages, const char *which, vl_conversation *conversation,
                             vl_error *err)
{
    vl_media_queue none[2] = {{.is_video = false}, {.is_video = true}};
    size_t media = conversation->media.count;
    if (vl_messages_read(messages, none, conversation, err) != VL_OK)
        return vl_error_locate(err, "the %s answer", which);
    if (conversation->media.count > media || none[0].marks || none[1].marks)
        return vl_fail(err, VL_BAD_DATA, "the %s answer holds media, which only the prompt may", which);
    if (!vl_message_is_answer(json_array_get(messages, json_array_size(messages) - 1)))
        return vl_fail(err, VL_BAD_DATA, "the %s chat does not end in an answer", which);
    return VL_OK;
}

vl_status vl_pair_read_answers(const vl_pair_messages *pair, vl_conversation *conversation, vl_error *err)
{
    if (!json_array_size(pair->prompt))
        return vl_fail(err, VL_BAD_DATA, "the pair has no prompt");
    vl_turns prompt = conversation->turns;
    for (size_t i = 0; i < prompt.count; i++)
        prompt.items[i].untrained |= prompt.items[i].role == VL_ASSISTANT;
    conversation->turns = (vl_turns){0};
    vl_status status = read_answer(pair->rejected, "rejected", conversation, err);
    conversation->rejected = conversation->turns;
    conversation->turns = prompt;
    conversation->prompt_turns = prompt.count;
    return status == VL_OK ? read_answer(pair->chosen, "chosen", conversation, err) : status;
}
