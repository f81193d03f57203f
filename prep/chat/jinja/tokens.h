/* Writes a conversation's tokens and labels through a Jinja template. */
#pragma once

#include "prep/chat/jinja/context.h"

/* Keeps the contract of a built-in template's `write`. Safe from any thread. */
vl_status vl_jinja_write(const vl_chat_template *template, const vl_writing *writing, vl_sequence *sequence,
                         vl_error *err);

/* What a template has left out of a record. `chat` renders all of the context's turns. A turn, a call or
 * tools that are missing altogether are an error. Reasoning and parts of a text only give the sequence a
 * notice, since thinking models are served that way. */
vl_status vl_check_losses(const vl_chat_context *context, const vl_rendering *chat, vl_sequence *sequence,
                          vl_error *err);

/* Finds each answer in a rendered chat: all that the template writes for its turn after the generation
 * prompt. Rendering the chat up to the answer, and then with it, shows which of the template's own text that
 * is. The origins show where that text stands in the whole chat, even if earlier turns read differently
 * there. */
typedef struct {
    size_t turn;
    size_t first, end;   /* in the chat's text */
    bool follows_prompt; /* the whole generation prompt stands before it */
} vl_answer_span;

/* Start from {0}; free `items`. */
typedef VL_LIST(vl_answer_span) vl_answer_spans;

/* `chat` renders all of the context's turns. The answers come in order, and do not overlap. */
void vl_find_answers(vl_chat_context *context, const vl_rendering *chat, bool has_open_prompt,
                     const vl_framing *framing, vl_answer_spans *answers);

size_t vl_record_text_end(const vl_rendering *rendering); /* 0 if it holds none */
