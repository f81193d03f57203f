/* Typed values from a JSON object, for the readers of configuration files. The first fault is kept in `err`
 * and its field gives the fallback, so that a reader checks once, at its end. */
#pragma once

#include "shared/model/config.h"

#include <jansson.h>

typedef struct {
    const json_t *object; /* NULL has no fields */
    const char *prefix;   /* for messages: "text_config." */
    vl_error *err;        /* its status starts as VL_OK */
} vl_fields;

enum { VL_REQUIRED = -1 }; /* as a fallback */

const json_t *vl_field(vl_fields fields, const char *key); /* NULL if absent or null */
void vl_field_fault(vl_fields fields, const char *key, const char *format, ...) VL_PRINTF(3);

int64_t vl_field_integer(vl_fields fields, const char *key, int64_t fallback, int64_t min, int64_t max);
int32_t vl_field_size(vl_fields fields, const char *key, int32_t fallback, int32_t max); /* from 1 */
double vl_field_number(vl_fields fields, const char *key, double fallback);              /* from 0 */
bool vl_field_flag(vl_fields fields, const char *key, bool fallback);
const char *vl_field_text(vl_fields fields, const char *key, const char *fallback);
/* Whole numbers from 0. A lone number is a list of one. */
vl_layer_list vl_field_list(vl_fields fields, const char *key, vl_layer_list fallback);
