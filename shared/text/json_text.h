/* Text into JSON, and JSON into text. */
#pragma once

#include "shared/base/memory.h"

#include <jansson.h>

/* A JSON string for any bytes, such as a file's name: what is not UTF-8 becomes U+FFFD. */
json_t *vl_json_text(const char *text);

/* Appends what Python's json.dumps(value, ensure_ascii=False) gives, as chat templates' `tojson` does. */
void vl_json_append(vl_buffer *out, json_t *value);

/* The fewest digits that read back as a finite `value`, as Python prints it. */
enum { VL_REAL_TEXT_BYTES = 32 };
void vl_real_text(double value, char text[VL_REAL_TEXT_BYTES]);
