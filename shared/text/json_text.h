/* Text into JSON, and JSON into text. */
#pragma once

#include "shared/base/memory.h"

#include <jansson.h>

/* A JSON string for any bytes, such as a file's name: what is not UTF-8 becomes U+FFFD. */
json_t *vl_json_text(const char *text);

/* Appends what Python's json.dumps(value, ensure_ascii=False) gives, as chat templates' `tojson` does. */
void vl_json_append(vl_buffer *out, json_t *value);
