/* Tool declarations and calls, as OpenAI's and ShareGPT's records hold them. */
#pragma once

#include "prep/records/conversation.h"

/* Each takes one object, a list of them, JSON text that holds either, or NULL. They append to the array, and
 * make it if it is NULL and there is something to append. */
vl_status vl_tools_read(json_t *value, json_t **declarations, vl_error *err);
vl_status vl_tool_calls_read(json_t *value, json_t **calls, vl_error *err);
