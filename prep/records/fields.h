/* A record's fields, whichever container they came from: parsing them, and questions about them. */
#pragma once

#include "shared/base/memory.h"

#include <jansson.h>

/* A blob: bytes among a record's fields, such as a picture in a Parquet cell or a member of a tar file. It is
 * an object whose only key is not UTF-8, so no JSON text can pose as one, and no reader takes it for text. */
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

/* The object's member, or NULL if it is absent or null: tables fill their gaps with null. */
json_t *vl_member(const json_t *object, const char *key);
json_t *vl_either_member(const json_t *object, const char *key, const char *other_key);

bool vl_is_empty(const json_t *value); /* absent, null, or text, a list or an object with nothing in it */
bool vl_holds_blob(json_t *value);
const char *vl_kind_of(json_t *value); /* for messages: "text", "a number", "a list" and so on */

/* Adds the keys of the object's members that are neither empty nor `known`, each after `prefix` and once. */
void vl_add_other_keys(json_t *object, const char *const *known, const char *prefix, vl_strings *keys);

uint64_t vl_fields_hash(json_t *value, uint64_t seed);

enum { VL_RECORD_MAX_BYTES = 256 * VL_MIB, VL_RECORD_MAX_DEPTH = 100 };

/* Reads one record's text as vl_json_parse() does, within the limits. `first_line` is the text's line in its
 * file, for the message. */
vl_status vl_record_parse(const char *text, size_t size, int64_t first_line, json_t **out, vl_error *err);

/* Text that was cut within an emoji holds half of a surrogate pair, which Python writes and reads. This puts
 * U+FFFD for each such escape, and returns whether there was any. */
bool vl_mend_surrogates(char *text, size_t size);
