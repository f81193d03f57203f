#include "prep/records/formats/chat.h"

#include "prep/records/fields.h"
#include "prep/records/formats/media.h"
#include "shared/data/task.h"
#include "shared/text/json_text.h"

#include <string.h>

static const char *const list_names[] = {"messages", "conversations", "conversation", "texts", NULL};

/* A question goes best with the answer of its own row, but any may meet any. */
static const struct {
    const char *question, *answer;
} exchanges[] = {{"question", "answer"},
                 {"question", "answers"},
                 {"prompt", "completion"},
                 {"query", "response"},
                 {"instruction", "output"}};

json_t *vl_take_field(vl_shaping *shaping, const char *name)
{
    json_object_del(shaping->unread, name);
    return vl_member(shaping->conversation->record, name);
}

static bool is_message(const json_t *value)
{
    return vl_either_member(value, "role", "from");
}

static bool is_message_list(const json_t *value)
{
    return is_message(json_array_get(value, 0));
}

void vl_parse_nested_fields(json_t *record)
{
    static const char *const always[] = {"history", "images",  "image",   "videos",
                                         "video",   "objects", "answers", NULL};
    static const char *const if_messages[] = {
        "prompt", "completion", "chosen", "rejected", "rejected_response", "rejected_messages", NULL};
    for (void *at = json_object_iter(record); at; at = json_object_iter_next(record, at)) {
        const char *name = json_object_iter_key(at), *text = json_string_value(json_object_iter_value(at));
        if (!text || (*text != '[' && *text != '{'))
            continue;
        bool needs_structure = vl_is_one_of(name, list_names) || vl_is_one_of(name, always);
        json_t *value = NULL;
        vl_error ignored; /* text that stays is refused where it is read */
        if ((needs_structure || vl_is_one_of(name, if_messages)) &&
            vl_record_parse(text, json_string_length(json_object_iter_value(at)), 1, &value, &ignored) ==
                VL_OK &&
            (needs_structure || is_message_list(value)))
            json_object_iter_set(record, at, value);
        json_decref(value);
    }
}

static void add_message(json_t *messages, const char *role, json_t *content)
{
    json_array_append_new(messages, json_pack("{s:s, s:O?}", "role", role, "content", content));
}

/* Lists of messages, or of pairs of them */

/* the_cauldron's {"user", "assistant"}, ShareGPT's {"human", "assistant"}, or a history's [question, answer].
 */
static bool add_pair(json_t *messages, const json_t *pair)
{
    bool is_list = json_array_size(pair) == 2;
    json_t *question = is_list ? json_array_get(pair, 0) : vl_either_member(pair, "user", "human");
    json_t *answer = is_list ? json_array_get(pair, 1) : vl_member(pair, "assistant");
    if (!question || is_message(pair))
        return false;
    add_message(messages, "user", question);
    if (!answer)
        return true;
    add_message(messages, "assistant", answer);
    for (const char *const *key = (const char *const[]){VL_LOSS_KEYS, NULL}; *key; key++)
        if (vl_member(pair, *key))
            json_object_set(json_array_get(messages, json_array_size(messages) - 1), *key,
                            vl_member(pair, *key));
    return true;
}

static void add_item(vl_shaping *shaping, json_t *messages, json_t *item)
{
    if (add_pair(messages, item))
        vl_add_other_keys(item, (const char *const[]){"user", "human", "assistant", VL_LOSS_KEYS, NULL},
                          "a turn's ", &shaping->conversation->unused);
    else
        json_array_append(messages, item);
}

/* Older versions of `datasets` store a list of objects as an object of lists. */
static json_t *as_rows(json_t *columns)
{
    json_t *rows = json_array(), *column;
    const char *key;
    json_object_foreach (columns, key, column)
        for (size_t i = 0; i < json_array_size(column); i++) {
            if (i == json_array_size(rows))
                json_array_append_new(rows, json_object());
            json_object_set(json_array_get(rows, i), key, json_array_get(column, i));
        }
    return rows;
}

static vl_status add_list(vl_shaping *shaping, const char *name, json_t *messages, vl_error *err)
{
    json_t *value = vl_take_field(shaping, name);
    json_t *list =
        json_is_object(value) ? vl_conversation_hold(shaping->conversation, as_rows(value)) : value;
    if (!json_array_size(list))
        return vl_fail(err, VL_BAD_DATA, "\"%s\" must be a list with a message in it, but is %s", name,
                       vl_is_empty(value)      ? "empty"
                       : json_is_string(value) ? "text that is no JSON list"
                                               : vl_kind_of(value));
    for (size_t i = 0; i < json_array_size(list); i++)
        add_item(shaping, messages, json_array_get(list, i));
    return VL_OK;
}

/* Answers */

/* A reference as text, which the caller releases; NULL if the value cannot be one. */
static json_t *as_reference(json_t *value)
{
    if (json_is_object(value))
        value = vl_either_member(value, "answer", "text");
    if (!json_is_number(value))
        return json_is_string(value) ? json_incref(value) : NULL;
    vl_buffer digits = {0};
    vl_json_append(&digits, value);
    json_t *text = json_string(digits.data);
    vl_buffer_free(&digits);
    return text;
}

/* Of one answer or a list of them; NULL if any is no text. */
static json_t *references_in(vl_conversation *conversation, json_t *answer)
{
    json_t *references = vl_conversation_hold(conversation, json_array());
    if (json_is_string(answer) || json_is_number(answer))
        json_array_append_new(references, as_reference(answer));
    for (size_t i = 0; i < json_array_size(answer); i++)
        if (json_array_append_new(references, as_reference(json_array_get(answer, i))) != 0)
            return NULL;
    return json_array_size(references) ? references : NULL;
}

static bool is_part_list(const json_t *value)
{
    return vl_member(json_array_get(value, 0), "type");
}

/* pandas writes a list into a CSV cell as Python prints it. */
static bool is_printed_list(const char *name, const json_t *value)
{
    const char *text = json_string_value(value);
    return strcmp(name, "answers") == 0 && text &&
           (vl_starts_with(text, "['") || vl_starts_with(text, "[\"")) && vl_ends_with(text, "]");
}

/* In a table's cells, both are text. */
static bool is_number_of_choice(const json_t *answer, const json_t *choices)
{
    size_t size = json_string_length(answer);
    bool is_digits = size && strspn(json_string_value(answer), "0123456789") == size;
    return json_string_length(choices) ? is_digits || json_is_integer(answer)
                                       : json_array_size(choices) && json_is_integer(answer);
}

/* The number of a choice means nothing in a prompt without the choices. */
static vl_status check_choices(const vl_shaping *shaping, const char *answer, vl_error *err)
{
    for (const char *const *name = (const char *const[]){"choices", "options", NULL}; *name; name++)
        if (is_number_of_choice(vl_member(shaping->unread, answer), vl_member(shaping->unread, *name)))
            return vl_fail(
                err, VL_BAD_DATA,
                "\"%s\" is a number beside \"%s\", which the prompt would lack; write them into the "
                "question, and pass --columns '{\"%s\": null}'",
                answer, *name, *name);
    return VL_OK;
}

static vl_status add_answer(vl_shaping *shaping, const char *name, json_t *messages, vl_error *err)
{
    vl_conversation *conversation = shaping->conversation;
    json_t *answer = vl_member(conversation->record, name);
    if (is_message_list(answer))
        return add_list(shaping, name, messages, err);
    if (is_part_list(answer)) {
        add_message(messages, "assistant", vl_take_field(shaping, name));
        return VL_OK;
    }
    if (is_printed_list(name, answer))
        return vl_fail(err, VL_BAD_DATA, "\"%s\" is a list as Python prints it; write it with json.dumps()",
                       name);
    conversation->references = references_in(conversation, vl_take_field(shaping, name));
    if (!conversation->references)
        return vl_fail(err, VL_BAD_DATA, "\"%s\" must be text, a number, or a list of those, but is %s", name,
                       json_is_array(answer) ? "a list of other things" : vl_kind_of(answer));
    add_message(messages, "assistant", json_array_get(conversation->references, 0));
    return VL_OK;
}

/* Beside an answer that is trained, "answers" or "answer" holds those that a metric accepts. */
static void take_references(vl_shaping *shaping)
{
    for (const char *const *name = (const char *const[]){"answers", "answer", NULL}; *name; name++) {
        json_t *answer = vl_member(shaping->unread, *name);
        json_t *references =
            answer && !is_printed_list(*name, answer) ? references_in(shaping->conversation, answer) : NULL;
        if (references) {
            vl_take_field(shaping, *name);
            shaping->conversation->references = references;
            return;
        }
    }
}

/* Questions */

/* Alpaca's "input" follows its "instruction" on a new line. */
static json_t *with_input(vl_shaping *shaping, json_t *instruction)
{
    json_t *input = vl_member(shaping->unread, "input");
    if (!json_is_string(input) || !json_is_string(instruction))
        return instruction;
    vl_take_field(shaping, "input");
    if (vl_is_empty(input) || vl_is_empty(instruction))
        return vl_is_empty(input) ? instruction : input;
    vl_buffer text = {0};
    vl_buffer_append(&text, json_string_value(instruction), json_string_length(instruction));
    vl_buffer_append_text(&text, "\n");
    vl_buffer_append(&text, json_string_value(input), json_string_length(input));
    json_t *joined = json_stringn(text.data, text.size);
    vl_buffer_free(&text);
    return vl_conversation_hold(shaping->conversation, joined);
}

/* A prompt's earlier answers are context: only the completion is trained. */
static vl_status add_prompt_messages(vl_shaping *shaping, const char *name, json_t *messages, vl_error *err)
{
    VL_TRY(add_list(shaping, name, messages, err));
    if ((shaping->is_pair || vl_tasks[shaping->options->task].rolls_out) &&
        vl_message_is_answer(json_array_get(messages, json_array_size(messages) - 1)))
        return vl_fail(err, VL_BAD_DATA,
                       "\"%s\" ends in an assistant's message, but an answer starts a turn of its own and "
                       "cannot continue one; remove that message",
                       name);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *context = json_copy(json_array_get(messages, i));
        json_object_set_new(context, "loss", json_false());
        json_array_set_new(messages, i, context);
    }
    return VL_OK;
}

static vl_status add_question(vl_shaping *shaping, const char *name, json_t *messages, vl_error *err)
{
    json_t *question = vl_member(shaping->conversation->record, name);
    if (is_message_list(question))
        return add_prompt_messages(shaping, name, messages, err);
    if (!json_is_string(question) && !is_part_list(question))
        return vl_fail(err, VL_BAD_DATA, "\"%s\" must be text or a list of messages, but is %s", name,
                       vl_kind_of(question));
    vl_take_field(shaping, name);
    add_message(messages, "user",
                strcmp(name, "instruction") == 0 ? with_input(shaping, question) : question);
    return VL_OK;
}

static const char *question_name(const json_t *record, const char *preferred)
{
    if (vl_member(record, preferred))
        return preferred;
    for (size_t i = 0; i < VL_COUNT(exchanges); i++)
        if (vl_member(record, exchanges[i].question))
            return exchanges[i].question;
    return NULL;
}

/* The row of the record's answer, or -1. An empty list is none, and what only a reward can read is left to
 * it. */
static int answer_row(const vl_shaping *shaping, const json_t *record)
{
    bool has_rewards = vl_tasks[shaping->options->task].rolls_out;
    for (int i = 0; i < (int)VL_COUNT(exchanges); i++) {
        json_t *answer = vl_member(record, exchanges[i].answer);
        if (has_rewards && !is_message_list(answer) && !is_part_list(answer) &&
            !references_in(shaping->conversation, answer))
            continue;
        if (json_is_string(answer) || !vl_is_empty(answer))
            return i;
    }
    return -1;
}

/* The whole */

static bool has_unread_text(const vl_shaping *shaping, const char *answer)
{
    const char *name;
    json_t *value;
    json_object_foreach (shaping->unread, name, value)
        if (json_string_length(value) && !vl_looks_like_media(value) &&
            (!answer || strcmp(name, answer) != 0))
            return true;
    return false;
}

static vl_status add_exchange(vl_shaping *shaping, bool has_media, json_t *messages, vl_error *err)
{
    const vl_data_options *options = shaping->options;
    json_t *record = shaping->conversation->record;
    bool learns_answers = vl_tasks[options->task].learns_answers;
    int row = learns_answers ? answer_row(shaping, record) : -1;
    const char *question =
        question_name(record, !learns_answers                            ? "prompt"
                              : row < 0 || vl_member(record, "question") ? "question"
                                                                         : exchanges[row].question);
    const char *answer = row < 0 ? NULL : exchanges[row].answer;
    bool lacks_answer = learns_answers && !answer && !shaping->is_pair && !vl_answers_are_optional(options);
    /* Media alone are a prompt, unless another field may be the question. */
    bool lacks_question =
        !question &&
        (!has_media || (!options->default_prompt && learns_answers && has_unread_text(shaping, answer)));
    if (lacks_answer || lacks_question)
        return vl_propose_columns(shaping, question, answer, err);
    if (!has_media && vl_is_empty(vl_member(record, question)) && vl_is_empty(vl_member(record, "input")))
        return vl_fail(err, VL_BAD_DATA, "\"%s\" is empty, and the record has no media", question);
    if (answer && !vl_answers_are_optional(options))
        VL_TRY(check_choices(shaping, answer, err));

    if (json_array_size(vl_member(record, "history")) && learns_answers)
        VL_TRY(add_list(shaping, "history", messages, err));
    if (question)
        VL_TRY(add_question(shaping, question, messages, err));
    else
        add_message(
            messages, "user",
            vl_conversation_hold(shaping->conversation,
                                 vl_json_text(options->default_prompt ? options->default_prompt : "")));
    return answer ? add_answer(shaping, answer, messages, err) : VL_OK;
}

static vl_status add_chat(vl_shaping *shaping, const char *name, json_t *messages, vl_error *err)
{
    VL_TRY(add_list(shaping, name, messages, err));
    int row = answer_row(shaping, shaping->unread);
    bool ends_in_question = vl_message_is_question(json_array_get(messages, json_array_size(messages) - 1));
    if (row >= 0 && ends_in_question && vl_tasks[shaping->options->task].learns_answers)
        return add_answer(shaping, exchanges[row].answer, messages, err);
    return VL_OK;
}

static const char *list_name(const json_t *record)
{
    for (const char *const *name = (const char *const[]){"messages", "conversations", NULL}; *name; name++)
        if (!vl_is_empty(vl_member(record, *name)))
            return *name;
    /* These two names have other uses. */
    for (const char *const *name = (const char *const[]){"conversation", "texts", NULL}; *name; name++)
        if (json_is_object(json_array_get(vl_member(record, *name), 0)) ||
            vl_member(vl_member(record, *name), "user"))
            return *name;
    /* An empty list is at fault only if nothing stands in for it. */
    for (const char *const *name = list_names; *name && !question_name(record, "question"); name++)
        if (json_is_array(vl_member(record, *name)) && vl_is_empty(vl_member(record, *name)))
            return *name;
    return NULL;
}

vl_status vl_shape_messages(vl_shaping *shaping, json_t **messages, vl_error *err)
{
    json_t *record = shaping->conversation->record;
    const char *list = list_name(record);
    bool has_media = vl_media_queue_of(record, false).count || vl_media_queue_of(record, true).count;
    *messages = vl_conversation_hold(shaping->conversation, json_array());
    shaping->is_exchange = !list;
    VL_TRY(list ? add_chat(shaping, list, *messages, err) : add_exchange(shaping, has_media, *messages, err));
    if (vl_tasks[shaping->options->task].learns_answers)
        take_references(shaping);
    return VL_OK;
}
