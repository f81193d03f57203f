/* A judge: a program that stays running, and answers each line of JSON on its input with one on its output.
 * Its standard error is the trainer's. Messages do not name it. */
#pragma once

#include "shared/base/memory.h"

#include <jansson.h>
#include <stdatomic.h>

typedef struct vl_judge vl_judge;

/* `words` end in NULL. A wait fails after `timeout_seconds` without a line, and with VL_STOPPED once `stop`
 * is set. */
vl_status vl_judge_start(char *const *words, double timeout_seconds, const atomic_bool *stop, vl_judge **out,
                         vl_error *err);
/* Sends `lines`, and appends `count` replies to the array. A reply with an "error" is a failure. */
vl_status vl_judge_ask(vl_judge *judge, const vl_buffer *lines, size_t count, json_t *replies, vl_error *err);
/* Closes its input, and soon ends it and all that it has started. NULL is fine. */
void vl_judge_end(vl_judge *judge);
