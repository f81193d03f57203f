/* Learns how a template wants its chats, and what it does with them, by rendering small ones. */
#pragma once

#include "prep/chat/jinja/context.h"

typedef struct {
    bool writes_chats; /* a base model's template may not */
    bool writes_tools, writes_later_system;
    bool writes_date;
} vl_chat_habits;

/* Fills the template's fields from `takes` on. Fails if it cannot run at all. */
vl_status vl_learn_habits(vl_chat_template *template, vl_chat_habits *habits, vl_error *err);

/* Adds the tokens that the template frames turns with. */
void vl_learn_framing(const vl_chat_template *template, const vl_tokenizer *tokenizer, vl_framing *framing);
