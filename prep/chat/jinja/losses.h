/* What a template has left out of a record. */
#pragma once

#include "prep/chat/jinja/context.h"

/* `chat` renders all of the context's turns. A turn, a call or tools that are missing altogether are an
 * error. Reasoning and parts of a text only give the sequence a notice, since thinking models are served that
 * way. */
vl_status vl_check_losses(const vl_chat_context *context, const vl_rendering *chat, vl_sequence *sequence,
                          vl_error *err);
