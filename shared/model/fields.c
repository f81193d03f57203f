#include "shared/model/fields.h"

#include <inttypes.h>

const json_t *vl_field(vl_fields fields, const char *key)
{
    const json_t *value = json_object_get(fields.object, key);
    return json_is_null(value) ? NULL : value;
}

void vl_field_fault(vl_fields fields, const char *key, const char *format, ...)
{
    if (fields.err->status != VL_OK)
        return;
    vl_buffer cause = {0};
    va_list arguments;
    va_start(arguments, format);
    vl_buffer_vprintf(&cause, format, arguments);
    va_end(arguments);
    vl_error_set(fields.err, VL_BAD_DATA, "%s%s %s", fields.prefix, key, cause.data);
    vl_buffer_free(&cause);
}

static bool is_whole(const json_t *value, int64_t min, int64_t max)
{
    double number = json_number_value(value);
    return json_is_number(value) && number >= (double)min && number <= (double)max &&
           number == (double)(int64_t)number;
}

int64_t vl_field_integer(vl_fields fields, const char *key, int64_t fallback, int64_t min, int64_t max)
{
    const json_t *value = vl_field(fields, key);
    if (is_whole(value, min, max))
        return (int64_t)json_number_value(value);
    if (value)
        vl_field_fault(fields, key, "must be a whole number from %" PRId64 " to %" PRId64, min, max);
    return fallback;
}

int32_t vl_field_size(vl_fields fields, const char *key, int32_t fallback, int32_t max)
{
    if (fallback == VL_REQUIRED && !vl_field(fields, key))
        vl_field_fault(fields, key, "is missing");
    return (int32_t)vl_field_integer(fields, key, VL_MAX(fallback, 1), 1, max);
}

double vl_field_number(vl_fields fields, const char *key, double fallback)
{
    const json_t *value = vl_field(fields, key);
    if (json_is_number(value) && json_number_value(value) >= 0)
        return json_number_value(value);
    if (value)
        vl_field_fault(fields, key, "must be a number that is not negative");
    return fallback;
}

bool vl_field_flag(vl_fields fields, const char *key, bool fallback)
{
    const json_t *value = vl_field(fields, key);
    if (value && !json_is_boolean(value))
        vl_field_fault(fields, key, "must be true or false");
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

const char *vl_field_text(vl_fields fields, const char *key, const char *fallback)
{
    const json_t *value = vl_field(fields, key);
    if (value && !json_is_string(value))
        vl_field_fault(fields, key, "must be a text");
    return json_is_string(value) ? json_string_value(value) : fallback;
}

vl_layer_list vl_field_list(vl_fields fields, const char *key, vl_layer_list fallback)
{
    const json_t *value = vl_field(fields, key);
    if (!value)
        return fallback;
    vl_layer_list list = {0};
    for (size_t i = 0; i < (json_is_array(value) ? json_array_size(value) : 1); i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        if (i == VL_MAX_LISTED_LAYERS || !is_whole(item, 0, INT32_MAX)) {
            vl_field_fault(fields, key, "must be a list of at most %d whole numbers", VL_MAX_LISTED_LAYERS);
            return fallback;
        }
        list.items[list.count++] = (int32_t)json_number_value(item);
    }
    return list;
}
