#include "prep/chat/jinja/context.h"

#include "shared/files/json.h"

#include <stdlib.h>
#include <string.h>

const char *vl_role_name(vl_role role)
{
    static const char *const names[] = {
        [VL_SYSTEM] = "system", [VL_USER] = "user", [VL_ASSISTANT] = "assistant", [VL_TOOL] = "tool"};
    return names[role];
}

/* Returns the value. */
static json_t *from_record(vl_chat_context *context, json_t *value, int32_t origin)
{
    VL_PUSH(&context->input.sources, (vl_jinja_source){value, origin});
    return value;
}

static const char *placeholder_as_text(vl_chat_context *context, const vl_part *part)
{
    const vl_media_form *form = context->template->media_form;
    bool is_video = context->conversation->media.items[part->medium].is_video;
    context->has_placeholder_as_text |= !(is_video && form->video_is_text);
    return vl_placeholder(form, is_video);
}

static json_t *content_as_text(vl_chat_context *context, const vl_turn *turn, int32_t origin)
{
    vl_text_origin *spans = vl_allocate(turn->parts.count + 1, sizeof *spans);
    vl_buffer text = {0};
    vl_buffer_append_text(&text, "");
    for (size_t i = 0; i < turn->parts.count; i++) {
        const vl_part *part = &turn->parts.items[i];
        size_t first = text.size;
        if (part->text)
            vl_buffer_append(&text, part->text, part->size);
        else
            vl_buffer_append_text(&text, placeholder_as_text(context, part));
        spans[i] = (vl_text_origin){first, text.size, part->text ? origin : VL_OWN_TEXT};
    }
    json_t *content = json_stringn_nocheck(text.data, text.size);
    VL_PUSH(&context->input.sources, (vl_jinja_source){content, origin, spans});
    vl_buffer_free(&text);
    return content;
}

static json_t *text_part(json_t *text)
{
    return json_pack("{s:s, s:o}", "type", "text", "text", text);
}

static json_t *content_part(vl_chat_context *context, const vl_part *part, int32_t origin)
{
    if (part->text)
        return text_part(from_record(context, json_stringn_nocheck(part->text, part->size), origin));
    bool is_video = context->conversation->media.items[part->medium].is_video;
    if (!context->template->places_medium[is_video])
        return text_part(json_string(placeholder_as_text(context, part)));
    const char *type = is_video ? "video" : "image";
    return json_pack("{s:s, s:s}", "type", type, type, type); /* some templates look for the key */
}

/* Where the template takes both shapes or neither, it gets the record's. */
static bool is_given_as_list(const vl_chat_template *template, const vl_turn *turn)
{
    if (template->takes[turn->role].text != template->takes[turn->role].list)
        return template->takes[turn->role].list;
    if (turn->parts.count != 1)
        return turn->parts.count > 1;
    return !turn->parts.items[0].text || json_is_array(json_object_get(turn->message, "content"));
}

static json_t *content(vl_chat_context *context, const vl_turn *turn, int32_t origin)
{
    if (!is_given_as_list(context->template, turn))
        return content_as_text(context, turn, origin);
    json_t *parts = json_array();
    for (size_t i = 0; i < turn->parts.count; i++)
        json_array_append_new(parts, content_part(context, &turn->parts.items[i], origin));
    if (!turn->parts.count)
        json_array_append_new(parts, text_part(json_string("")));
    return parts;
}

static json_t *calls(const vl_chat_template *template, const vl_turn *turn)
{
    json_t *copy = json_deep_copy(turn->calls);
    for (size_t i = 0; i < json_array_size(copy) && !template->takes_argument_text; i++) {
        json_t *function = json_object_get(json_array_get(copy, i), "function");
        const json_t *text = json_object_get(function, "arguments");
        json_t *parsed = json_is_string(text) ? vl_json_parse(json_string_value(text),
                                                              json_string_length(text), &(json_error_t){0})
                                              : NULL;
        if (parsed)
            json_object_set_new(function, "arguments", parsed);
    }
    return copy;
}

/* A template may print a key, which counts as its own text. So a key must be a word. */
static bool is_passed_on(const char *key, const json_t *value)
{
    static const char *const read[] = {"role",          "from",   "content", "value", "tool_calls",
                                       "function_call", "weight", "loss",    "train", NULL};
    return !vl_is_one_of(key, read) && !json_is_null(value) &&
           !key[strspn(key, "abcdefghijklmnopqrstuvwxyz_0123456789")];
}

static json_t *message(vl_chat_context *context, int64_t number)
{
    const vl_turn *turn = &context->conversation->turns.items[number];
    json_t *made = json_pack("{s:s, s:o}", "role", vl_role_name(turn->role), "content",
                             content(context, turn, vl_origin(number, VL_FROM_CONTENT)));
    const char *key;
    json_t *value;
    json_object_foreach (turn->message, key, value) {
        if (!is_passed_on(key, value) || (turn->reasoning && strcmp(key, "reasoning_content") == 0))
            continue;
        vl_turn_field field = json_equal(value, turn->reasoning) ? VL_FROM_REASONING : VL_FROM_OTHER_KEY;
        if (!json_is_boolean(value)) /* there is only one true and one false */
            value = from_record(context, json_copy(value), vl_origin(number, field));
        json_object_set_new(made, key, value);
    }
    if (turn->reasoning)
        json_object_set_new(
            made, "reasoning_content",
            from_record(context, json_copy(turn->reasoning), vl_origin(number, VL_FROM_REASONING)));
    if (turn->calls)
        json_object_set_new(
            made, "tool_calls",
            from_record(context, calls(context->template, turn), vl_origin(number, VL_FROM_CALLS)));
    return made;
}

void vl_chat_context_open(vl_chat_context *context, const vl_chat_template *template,
                          const vl_conversation *conversation, size_t turns)
{
    *context = (vl_chat_context){template, conversation, json_array(), {.now = template->today}};
    json_t *variables = context->input.variables = json_pack("{s:n, s:n}", "tools", "documents");
    json_object_update(variables, template->variables);
    if (conversation->tools)
        json_object_set(variables, "tools",
                        from_record(context, conversation->tools, vl_origin(-1, VL_FROM_CONTENT)));
    for (size_t i = 0; i < turns; i++)
        json_array_append_new(context->messages, message(context, (int64_t)i));
}

void vl_chat_context_close(vl_chat_context *context)
{
    for (size_t i = 0; i < context->input.sources.count; i++)
        free(context->input.sources.items[i].spans);
    free(context->input.sources.items);
    json_decref(context->input.variables);
    json_decref(context->messages);
}

vl_status vl_chat_render(vl_chat_context *context, size_t turns, bool add_generation_prompt,
                         vl_rendering *out, vl_error *err)
{
    json_t *messages = json_array(), *variables = context->input.variables;
    for (size_t i = 0; i < turns; i++)
        json_array_append(messages, json_array_get(context->messages, i));
    json_object_set_new(variables, "messages", messages);
    json_object_set_new(variables, "add_generation_prompt", json_boolean(add_generation_prompt));
    return vl_jinja_render(context->template->jinja, &context->input, out, err);
}
