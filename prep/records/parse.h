/* One record's text as a JSON value. */
#pragma once

#include "shared/base/memory.h"

#include <jansson.h>

enum { VL_RECORD_MAX_BYTES = 256 * VL_MIB, VL_RECORD_MAX_DEPTH = 100 };

/* As vl_json_parse(), within the limits. `first_line` is the text's line in its file, for the message. */
vl_status vl_record_parse(const char *text, size_t size, int64_t first_line, json_t **out, vl_error *err);

/* The object's member, or NULL if it is absent or null: tables exported as JSON fill their gaps with null. */
json_t *vl_member(const json_t *object, const char *key);
json_t *vl_either_member(const json_t *object, const char *key, const char *other_key);
