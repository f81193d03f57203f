#include "prep/records/fields.h"

#include "shared/base/random.h"
#include "shared/files/json.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

json_t *vl_member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

json_t *vl_either_member(const json_t *object, const char *key, const char *other_key)
{
    json_t *value = vl_member(object, key);
    return value ? value : vl_member(object, other_key);
}

bool vl_is_empty(const json_t *value)
{
    return !json_is_number(value) && !json_is_boolean(value) && !json_string_length(value) &&
           !json_array_size(value) && !json_object_size(value);
}

bool vl_holds_blob(json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        if (vl_holds_blob(json_array_get(value, i)))
            return true;
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        if (vl_holds_blob(json_object_iter_value(at)))
            return true;
    return vl_blob_bytes(value);
}

const char *vl_kind_of(json_t *value)
{
    static const char *const kinds[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "a list",  [JSON_STRING] = "text",
        [JSON_INTEGER] = "a number", [JSON_REAL] = "a number", [JSON_TRUE] = "a boolean",
        [JSON_FALSE] = "a boolean",  [JSON_NULL] = "nothing"};
    if (json_is_object(value) && vl_holds_blob(value))
        return "bytes";
    return kinds[value ? json_typeof(value) : JSON_NULL];
}

void vl_add_other_keys(json_t *object, const char *const *known, const char *prefix, vl_strings *keys)
{
    enum { MAX_KEYS = 256 };
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        if (keys->count >= MAX_KEYS || vl_is_empty(value) || vl_is_one_of(key, known))
            continue;
        char *name = vl_format("%s%s", prefix, key);
        if (vl_strings_find(keys, name) < 0)
            vl_strings_add(keys, name);
        free(name);
    }
}

uint64_t vl_fields_hash(json_t *value, uint64_t seed)
{
    uint64_t hash = vl_random(seed, json_typeof(value));
    if (json_is_string(value))
        return XXH3_64bits_withSeed(json_string_value(value), json_string_length(value), hash);
    if (json_is_number(value))
        return XXH3_64bits_withSeed(&(double){json_number_value(value)}, sizeof(double), hash);
    for (size_t i = 0; i < json_array_size(value); i++)
        hash = vl_fields_hash(json_array_get(value, i), hash);
    const char *key;
    json_t *member;
    json_object_foreach (value, key, member)
        hash = vl_fields_hash(member, XXH3_64bits_withSeed(key, strlen(key), hash));
    return hash;
}

/* Parsing */

vl_status vl_record_parse(const char *text, size_t size, int64_t first_line, json_t **out, vl_error *err)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf"; /* joining files leaves one on a later line */
    if (size >= strlen(byte_order_mark) && memcmp(text, byte_order_mark, strlen(byte_order_mark)) == 0) {
        text += strlen(byte_order_mark);
        size -= strlen(byte_order_mark);
    }
    if (vl_json_depth(text, size) > VL_RECORD_MAX_DEPTH)
        return vl_fail(err, VL_BAD_DATA, "the JSON is nested deeper than the limit of %d",
                       VL_RECORD_MAX_DEPTH);

    json_error_t fault;
    *out = vl_json_parse(text, size, &fault);
    if (*out)
        return VL_OK;
    if (fault.line > 1)
        return vl_fail(err, VL_BAD_DATA, "malformed JSON on line %" PRId64 ": %s",
                       first_line + fault.line - 1, fault.text);
    return vl_fail(err, VL_BAD_DATA, "malformed JSON at the record's character %d: %s", fault.column,
                   fault.text);
}

/* The code unit that an escape such as \ud83d at the start of `text` stands for, or 0. */
static unsigned long escaped_unit(const char *text, size_t size)
{
    if (size < 6 || text[0] != '\\' || text[1] != 'u')
        return 0;
    return strtoul((char[]){text[2], text[3], text[4], text[5], 0}, NULL, 16);
}

bool vl_mend_surrogates(char *text, size_t size)
{
    enum { ESCAPE_SIZE = 6, HALF_BITS = 10, FIRST_HALF = 0xd800 >> HALF_BITS, SECOND_HALF };
    bool mended = false;
    for (size_t at = 0; at < size; at += text[at] == '\\' ? 2 : 1) {
        unsigned long half = escaped_unit(text + at, size - at) >> HALF_BITS;
        if (half == FIRST_HALF &&
            escaped_unit(text + at + ESCAPE_SIZE, size - at - ESCAPE_SIZE) >> HALF_BITS == SECOND_HALF) {
            at += ESCAPE_SIZE;
        } else if (half == FIRST_HALF || half == SECOND_HALF) {
            memcpy(text + at + 2, (char[]){'f', 'f', 'f', 'd'}, 4);
            mended = true;
        }
    }
    return mended;
}
