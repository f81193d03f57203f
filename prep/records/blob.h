/* A blob: bytes among a record's fields, such as a picture in a Parquet cell or a member of a tar file. It is
 * an object whose only key is not UTF-8, so no JSON text can pose as one, and no reader takes it for text. */
#pragma once

#include <jansson.h>

#define VL_BLOB_KEY "\xff"

static inline json_t *vl_blob(const char *bytes, size_t size)
{
    json_t *blob = json_object();
    json_object_set_new_nocheck(blob, VL_BLOB_KEY, json_stringn_nocheck(size ? bytes : "", size));
    return blob;
}

/* NULL if the value is no blob. */
static inline const char *vl_blob_bytes(const json_t *value)
{
    return json_string_value(json_object_get(value, VL_BLOB_KEY));
}

static inline size_t vl_blob_size(const json_t *value)
{
    return json_string_length(json_object_get(value, VL_BLOB_KEY));
}
