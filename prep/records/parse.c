#include "prep/records/parse.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

enum { PARSE_FLAGS = JSON_DECODE_ANY | JSON_ALLOW_NUL };

static bool has_prefix(const char *text, size_t size, const char *prefix)
{
    return size >= strlen(prefix) && memcmp(text, prefix, strlen(prefix)) == 0;
}

/* The length of the string, word or single byte at the start of `text`. */
static size_t token_size(const char *text, size_t size)
{
    size_t at = 1;
    if (text[0] == '"') {
        while (at < size && text[at] != '"')
            at += text[at] == '\\' ? 2 : 1;
        return VL_MIN(at + 1, size);
    }
    if (isalnum((unsigned char)text[0]) || text[0] == '-')
        while (at < size && (isalnum((unsigned char)text[at]) || memchr("+-.", text[at], 3)))
            at++;
    return at;
}

static bool is_too_deep(const char *text, size_t size)
{
    int64_t depth = 0;
    for (size_t at = 0; at < size && depth <= VL_RECORD_MAX_DEPTH; at += token_size(text + at, size - at))
        depth += (text[at] == '{' || text[at] == '[') - (text[at] == '}' || text[at] == ']');
    return depth > VL_RECORD_MAX_DEPTH;
}

static bool is_word(const char *token, size_t size, const char *word)
{
    return size == strlen(word) && has_prefix(token, size, word);
}

static bool is_long_integer(const char *token, size_t size)
{
    enum { SAFE_DIGITS = 18 };
    for (size_t i = token[0] == '-'; i < size; i++)
        if (!isdigit((unsigned char)token[i]))
            return false;
    return size > SAFE_DIGITS;
}

static json_t *parse_python_json(const char *text, size_t size, json_error_t *fault)
{
    vl_buffer strict = {0};
    vl_buffer_extend(&strict, 0);
    for (size_t at = 0, length; at < size; at += length) {
        const char *token = text + at;
        length = token_size(token, size - at);
        if (is_word(token, length, "NaN") || is_word(token, length, "Infinity") ||
            is_word(token, length, "-Infinity"))
            vl_buffer_append_text(&strict, "null");
        else
            vl_buffer_append(&strict, token, length);
        if (is_long_integer(token, length))
            vl_buffer_append_text(&strict, ".0");
    }
    json_t *value = json_loadb(strict.data, strict.size, PARSE_FLAGS, fault);
    vl_buffer_free(&strict);
    return value;
}

vl_status vl_record_parse(const char *text, size_t size, int64_t first_line, json_t **out, vl_error *err)
{
    static const char byte_order_mark[] = "\xef\xbb\xbf"; /* joining files leaves one on a later line */
    if (has_prefix(text, size, byte_order_mark)) {
        text += strlen(byte_order_mark);
        size -= strlen(byte_order_mark);
    }
    if (is_too_deep(text, size))
        return vl_fail(err, VL_BAD_DATA, "the JSON is nested deeper than the limit of %d",
                       VL_RECORD_MAX_DEPTH);

    json_error_t fault;
    *out = json_loadb(text, size, PARSE_FLAGS, &fault);
    if (!*out)
        *out = parse_python_json(text, size, &fault);
    if (*out)
        return VL_OK;
    if (fault.line > 1)
        return vl_fail(err, VL_BAD_DATA, "malformed JSON on line %" PRId64 ": %s",
                       first_line + fault.line - 1, fault.text);
    return vl_fail(err, VL_BAD_DATA, "malformed JSON at the record's character %d: %s", fault.column,
                   fault.text);
}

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
