/* A conversation as the variables of a Jinja chat template, in the shapes that transformers passes. */
#pragma once

#include "prep/chat/sequence/writing.h"
#include "shared/text/jinja/jinja.h"

/* A template, and the shapes that it takes. habits.c finds those out. */
typedef struct {
    vl_jinja *jinja;
    json_t *variables; /* for every chat: special tokens, and --chat_template_kwargs */
    struct tm today;
    const vl_media_form *media_form;

    struct {
        bool text, list;
    } takes[VL_TOOL + 1];     /* as a role's content */
    bool places_medium[2];    /* a picture's and a clip's part; if not, it gets their placeholders as text */
    bool takes_argument_text; /* a tool call's arguments need not be parsed */
    char *generation_prompt;
} vl_chat_template;

/* What an origin says about a record's text: its turn, which is -1 for the tools, and the field. */
typedef enum {
    VL_FROM_CONTENT,
    VL_FROM_REASONING,
    VL_FROM_CALLS,
    VL_FROM_OTHER_KEY,
    VL_TURN_FIELDS
} vl_turn_field;

static inline int32_t vl_origin(int64_t turn, vl_turn_field field)
{
    return (int32_t)(turn + 2) * VL_TURN_FIELDS + (int32_t)field;
}

static inline int64_t vl_origin_turn(int32_t origin)
{
    return origin / VL_TURN_FIELDS - 2;
}

typedef struct {
    const vl_chat_template *template;
    const vl_conversation *conversation;
    json_t *messages;
    vl_jinja_input input;
    bool has_placeholder_as_text; /* that a server's template would not write */
} vl_chat_context;

/* Of the first `turns` turns. The template and the conversation must outlast it. */
void vl_chat_context_open(vl_chat_context *context, const vl_chat_template *template,
                          const vl_conversation *conversation, size_t turns);
void vl_chat_context_close(vl_chat_context *context);

/* Renders the first `turns` of those. */
vl_status vl_chat_render(vl_chat_context *context, size_t turns, bool add_generation_prompt,
                         vl_rendering *out, vl_error *err);

const char *vl_role_name(vl_role role);

static inline const char *vl_placeholder(const vl_media_form *form, bool is_video)
{
    return is_video ? form->video_placeholder : form->image_placeholder;
}
