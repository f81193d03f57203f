/* JSON files, through jansson. */
#pragma once

#include "shared/base/error.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

/* Also takes what Python writes beyond JSON: NaN and Infinity become null, and an integer too large for 64
 * bits becomes a real. Returns NULL for malformed text. */
json_t *vl_json_parse(const char *text, size_t size, json_error_t *fault);
int64_t vl_json_depth(const char *text, size_t size); /* of its deepest nesting, without parsing it */

bool vl_json_has_text(const json_t *object, const char *key, const char *text);
json_t *vl_json_number(double value); /* null unless it is finite */

vl_status vl_json_read(const char *path, json_t **out, vl_error *err);         /* must hold an object */
vl_status vl_json_write(const char *path, const json_t *value, vl_error *err); /* whole or not at all */
/* The same for a file in a folder. Reading gives NULL if the file is absent. */
vl_status vl_json_read_in(const char *folder, const char *name, json_t **out, vl_error *err);
vl_status vl_json_write_in(const char *folder, const char *name, const json_t *value, vl_error *err);
