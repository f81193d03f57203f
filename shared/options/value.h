/* An option's field: filled from the words that the user wrote, shown as JSON, and released. */
#pragma once

#include "shared/options/groups/option.h"

#include <jansson.h>

/* The error says what is wrong with the value; the caller adds which option it was. */
vl_status vl_value_set(const vl_option *row, void *field, const vl_strings *words, vl_error *err);
json_t *vl_value_to_json(const vl_option *row, const void *field);
void vl_value_free(const vl_option *row, void *field);
