/* Small made-up chats, to see what a template does. */
#pragma once

#include "prep/records/conversation.h"

/* Each letter adds something. s, u, a and t start a system, user, assistant or tool turn, and give it a text;
 * S, U and A give it none. To the last turn, i and v add a picture or a clip, x more text, w text with white
 * space around it, k a <think> block, r reasoning, c a tool call, and q one whose arguments are text. T
 * declares a tool. */
vl_conversation vl_probe_chat(const char *letters);

#define VL_PROBE_ARGUMENTS "{\"city\":  \"Oslo\"}"
