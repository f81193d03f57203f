/* Tool declarations and calls, as OpenAI's and ShareGPT's records hold them. */
#pragma once

#include "prep/records/conversation.h"

/* Each takes one object, a list of them, JSON text that holds either, or NULL. */
vl_status vl_tools_read(json_t *value, vl_strings *declarations, vl_error *err);
vl_status vl_tool_calls_read(json_t *value, vl_strings *calls, vl_error *err);
