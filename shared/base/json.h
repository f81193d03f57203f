/* JSON files, through jansson. */
#pragma once

#include "shared/base/error.h"

#include <jansson.h>

vl_status vl_json_read(const char *path, json_t **out, vl_error *err);         /* must hold an object */
vl_status vl_json_write(const char *path, const json_t *value, vl_error *err); /* whole or not at all */
