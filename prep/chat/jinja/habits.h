/* Learns how a template wants its chats, and what it does with them, by rendering small ones. */
#pragma once

#include "prep/chat/jinja/context.h"

/* Small made-up chats, to see what a template does. Each letter adds something. s, u, a and t start a system,
 * user, assistant or tool turn, and give it a text; S, U and A give it none. To the last turn, i and v add a
 * picture or a clip, x more text, w text with white space around it, k a <think> block, r reasoning, c a tool
 * call, and q one whose arguments are text. T declares a tool. */
vl_conversation vl_probe_chat(const char *letters);

#define VL_PROBE_ARGUMENTS "{\"city\":  \"Oslo\"}"

typedef struct {
    bool writes_chats; /* a base model's template may not */
    bool writes_tools, writes_later_system;
    bool writes_date;
} vl_chat_habits;

/* Fills the template's fields from `takes` on. Fails if it cannot run at all. */
vl_status vl_learn_habits(vl_chat_template *template, vl_chat_habits *habits, vl_error *err);

/* Adds the tokens that the template frames turns with. Returns whether one follows a chat's last answer. */
bool vl_learn_framing(const vl_chat_template *template, const vl_tokenizer *tokenizer, vl_framing *framing);
