/* From a decoded row group, in the layout of Arrow's C data interface, to a row's fields. */
#include "prep/records/containers/parquet/reader.h"
#include "prep/records/fields.h"

#include <float.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_VALUES_IN_ROW = 1 << 22, VALUE_BYTES = 8 };

typedef struct {
    const struct ArrowSchema *schema;
    const struct ArrowArray *array;
} column;

typedef struct {
    int64_t first, end;
} stretch;

static column child(column parent, int64_t number)
{
    return (column){parent.schema->children[number], parent.array->children[number]};
}

static bool has_format(column values, const char *prefix)
{
    return strncmp(values.schema->format, prefix, strlen(prefix)) == 0;
}

/* In the functions below, `at` includes the array's own offset. */

static bool bit_at(const void *bits, int64_t at)
{
    return ((const uint8_t *)bits)[at / 8] >> at % 8 & 1;
}

static bool is_null(column values, int64_t at)
{
    return has_format(values, "n") ||
           (values.array->n_buffers && values.array->buffers[0] && !bit_at(values.array->buffers[0], at));
}

/* Of a list's items or a text's bytes. The capital letter of a format stands for wide offsets. */
static stretch stretch_at(column values, int64_t at)
{
    const char *format = values.schema->format, *size = strchr(format, ':');
    const void *offsets = size ? NULL : values.array->buffers[1];
    if (size)
        return (stretch){at * strtoll(size + 1, NULL, 10), (at + 1) * strtoll(size + 1, NULL, 10)};
    if (strpbrk(format, "LUZ"))
        return (stretch){((const int64_t *)offsets)[at], ((const int64_t *)offsets)[at + 1]};
    return (stretch){((const int32_t *)offsets)[at], ((const int32_t *)offsets)[at + 1]};
}

static bool holds_bytes(column values)
{
    return strchr("uUzZvw", values.schema->format[0]);
}

static const char *bytes_at(column values, int64_t at, size_t *size)
{
    const void *const *buffers = values.array->buffers;
    if (has_format(values, "v")) {
        enum { INLINE_BYTES = 12 };
        const int32_t *view = (const int32_t *)buffers[1] + 4 * at; /* size, prefix, buffer, offset */
        *size = (size_t)view[0];
        return *size <= INLINE_BYTES ? (const char *)(view + 1)
                                     : (const char *)buffers[2 + view[2]] + view[3];
    }
    stretch bytes = stretch_at(values, at);
    *size = (size_t)(bytes.end - bytes.first);
    return *size ? (const char *)buffers[has_format(values, "w") ? 1 : 2] + bytes.first : "";
}

static bool integer_at(column values, int64_t at, json_int_t *number)
{
    const void *data = values.array->n_buffers > 1 ? values.array->buffers[1] : NULL;
    char format = values.schema->format[0];
    if (!data || !strchr("cCsSiIlL", format))
        return false;
    *number = format == 'c'   ? ((const int8_t *)data)[at]
              : format == 'C' ? ((const uint8_t *)data)[at]
              : format == 's' ? ((const int16_t *)data)[at]
              : format == 'S' ? ((const uint16_t *)data)[at]
              : format == 'i' ? ((const int32_t *)data)[at]
              : format == 'I' ? (json_int_t)((const uint32_t *)data)[at]
                              : ((const int64_t *)data)[at];
    return true;
}

/* The metadata is a count, and then keys and values, each after its size. */
static bool holds_json(column values)
{
    const char *at = values.schema->metadata;
    int32_t count = 0, size;
    if (at) {
        memcpy(&count, at, sizeof count);
        at += sizeof count;
    }
    for (int32_t i = 0; i < 2 * count; i++, at += size) {
        memcpy(&size, at, sizeof size);
        at += sizeof size;
        if (size == strlen("arrow.json") && memcmp(at, "arrow.json", (size_t)size) == 0)
            return true;
    }
    return false;
}

/* Values. Each takes one from `room`. NULL stands for null. */

static json_t *value_of(column values, int64_t row, int64_t *room);

/* Text that is not UTF-8 stays bytes, which no reader takes for text. */
static json_t *text_at(column values, int64_t at)
{
    size_t size;
    const char *bytes = bytes_at(values, at, &size);
    json_t *value =
        holds_json(values) ? json_loadb(bytes, size, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL) : NULL;
    if (!value && strpbrk(values.schema->format, "uU"))
        value = json_stringn(bytes, size);
    return value ? value : vl_blob(bytes, size);
}

/* As its writer typed it: 0.1, and not 0.10000000149011612. */
static json_t *float_at(column values, int64_t at)
{
    float number = ((const float *)values.array->buffers[1])[at];
    char digits[32];
    snprintf(digits, sizeof digits, "%.*g", FLT_DIG, number);
    return json_real(strtof(digits, NULL) == number ? strtod(digits, NULL) : number);
}

static json_t *struct_at(column values, int64_t at, int64_t *room)
{
    json_t *object = json_object();
    for (int64_t i = 0; i < values.schema->n_children; i++)
        json_object_set_new(object, values.schema->children[i]->name, value_of(child(values, i), at, room));
    return object;
}

static json_t *list_at(column values, int64_t at, int64_t *room)
{
    json_t *list = json_array();
    stretch items = stretch_at(values, at);
    for (int64_t i = items.first; i<items.end && * room> 0; i++) {
        json_t *item = value_of(child(values, 0), i, room);
        json_array_append_new(list, item ? item : json_null());
    }
    return list;
}

static json_t *map_at(column values, int64_t at, int64_t *room)
{
    json_t *object = json_object();
    column pairs = child(values, 0);
    stretch items = stretch_at(values, at);
    for (int64_t i = items.first; i<items.end && * room> 0; i++) {
        json_t *key = value_of(child(pairs, 0), pairs.array->offset + i, room);
        json_object_set_new(object, json_string_value(key),
                            value_of(child(pairs, 1), pairs.array->offset + i, room));
        json_decref(key);
    }
    return object;
}

static json_t *value_of(column values, int64_t row, int64_t *room)
{
    int64_t at = values.array->offset + row;
    json_int_t number;
    if (--*room <= 0 || is_null(values, at))
        return NULL;
    if (integer_at(values, at, &number)) {
        column words = {values.schema->dictionary, values.array->dictionary};
        if (!words.schema)
            return number < 0 && has_format(values, "L") ? json_real((double)(uint64_t)number)
                                                         : json_integer(number);
        return number >= 0 && number < words.array->length ? value_of(words, number, room) : vl_blob("", 0);
    }
    if (holds_bytes(values))
        return text_at(values, at);
    if (has_format(values, "+s"))
        return struct_at(values, at, room);
    if (has_format(values, "+l") || has_format(values, "+L") || has_format(values, "+w"))
        return list_at(values, at, room);
    if (has_format(values, "+m"))
        return map_at(values, at, room);
    if (has_format(values, "b"))
        return json_boolean(bit_at(values.array->buffers[1], at));
    if (has_format(values, "f"))
        return float_at(values, at);
    if (has_format(values, "g"))
        return json_real(((const double *)values.array->buffers[1])[at]);
    return vl_blob("", 0); /* a decimal, a date or the like, which only harms where it is used */
}

static vl_status read_row(const vl_row_group *group, int64_t row, json_t **fields, vl_error *err)
{
    const struct ArrowArray *batch = group->batches;
    for (; row >= batch->length; batch++)
        row -= batch->length;
    int64_t room = MAX_VALUES_IN_ROW;
    *fields = value_of((column){&group->schema, batch}, row, &room);
    return room > 0 ? VL_OK
                    : vl_fail(err, VL_BAD_DATA, "the row is over the limit of %d values", MAX_VALUES_IN_ROW);
}

/* Sizes */

static int64_t bytes_in(column values, stretch rows)
{
    stretch own = {values.array->offset + rows.first, values.array->offset + rows.end};
    int64_t bytes = (own.end - own.first) * VALUE_BYTES;
    for (int64_t at = own.first; holds_bytes(values) && at < own.end; at++) {
        size_t size = 0;
        if (!is_null(values, at))
            bytes_at(values, at, &size);
        bytes += (int64_t)size;
    }
    bool is_list = has_format(values, "+") && strchr("lLwm", values.schema->format[1]);
    if (is_list && own.end > own.first)
        bytes += bytes_in(child(values, 0), (stretch){stretch_at(values, own.first).first,
                                                      stretch_at(values, own.end - 1).end});
    for (int64_t i = 0; has_format(values, "+s") && i < values.schema->n_children; i++)
        bytes += bytes_in(child(values, i), own);
    return bytes;
}

static int64_t group_bytes(const vl_row_group *group)
{
    enum { COLUMN_BYTES = 2048 }; /* what Arrow keeps about one, which counts in groups of few rows */
    int64_t bytes = group->schema.n_children * COLUMN_BYTES;
    for (const struct ArrowArray *batch = group->batches; batch < group->batches + group->batch_count;
         batch++)
        bytes += bytes_in((column){&group->schema, batch}, (stretch){0, batch->length});
    return bytes;
}

const vl_parquet_module *vl_parquet_module_start(void)
{
    static const vl_parquet_module entries = {VL_PARQUET_MODULE_VERSION,
                                              vl_arrow_read_footer,
                                              vl_arrow_free_footer,
                                              vl_arrow_read_group,
                                              vl_arrow_free_group,
                                              group_bytes,
                                              read_row};
    return &entries;
}
