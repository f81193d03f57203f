/* Writes a conversation's tokens and labels through a Jinja template. */
#pragma once

#include "prep/chat/jinja/context.h"

/* Keeps the contract of a built-in template's `write`. Safe from any thread. */
vl_status vl_jinja_write(const vl_chat_template *template, const vl_writing *writing, vl_sequence *sequence,
                         vl_error *err);
