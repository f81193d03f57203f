#include "shared/files/json.h"

#include "shared/files/files.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { PARSE_FLAGS = JSON_DECODE_ANY | JSON_ALLOW_NUL };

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
        while (at < size && (isalnum((unsigned char)text[at]) || (text[at] && strchr("+-.", text[at]))))
            at++;
    return at;
}

static bool is_word(const char *token, size_t size, const char *word)
{
    return size == strlen(word) && memcmp(token, word, size) == 0;
}

static bool is_long_integer(const char *token, size_t size)
{
    static const char largest[] = "9223372036854775807";
    size_t sign = token[0] == '-', digits = size - sign;
    for (size_t i = sign; i < size; i++)
        if (!isdigit((unsigned char)token[i]))
            return false;
    return digits > strlen(largest) ||
           (digits == strlen(largest) && memcmp(token + sign, largest, digits) > 0);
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

json_t *vl_json_parse(const char *text, size_t size, json_error_t *fault)
{
    json_t *value = json_loadb(text, size, PARSE_FLAGS, fault);
    return value ? value : parse_python_json(text, size, fault);
}

int64_t vl_json_depth(const char *text, size_t size)
{
    int64_t depth = 0, deepest = 0;
    for (size_t at = 0; at < size; at += token_size(text + at, size - at)) {
        depth += (text[at] == '{' || text[at] == '[') - (text[at] == '}' || text[at] == ']');
        deepest = VL_MAX(deepest, depth);
    }
    return deepest;
}

bool vl_json_has_text(const json_t *object, const char *key, const char *text)
{
    const char *value = json_string_value(json_object_get(object, key));
    return value && strcmp(value, text) == 0;
}

vl_status vl_json_read(const char *path, json_t **out, vl_error *err)
{
    vl_buffer text = {0};
    *out = NULL;
    vl_status status = vl_file_read(path, VL_GIB, &text, err);
    if (status == VL_OK) {
        size_t mark = vl_starts_with(text.data, "\xef\xbb\xbf") ? 3 : 0;
        json_error_t problem;
        json_t *value = vl_json_parse(text.data + mark, text.size - mark, &problem);
        if (!value)
            status = vl_fail(err, VL_BAD_DATA, "%s:%d: malformed JSON: %s", path, problem.line, problem.text);
        else if (!json_is_object(value))
            status = vl_fail(err, VL_BAD_DATA, "%s: expected a JSON object", path);
        else
            *out = json_incref(value);
        json_decref(value);
    }
    vl_buffer_free(&text);
    return status;
}

vl_status vl_json_write(const char *path, const json_t *value, vl_error *err)
{
    char *dumped = json_dumps(value, JSON_INDENT(2));
    if (!dumped)
        return vl_fail(err, VL_FAILED, "%s: the content cannot be written as JSON", path);
    vl_buffer text = {0};
    vl_buffer_printf(&text, "%s\n", dumped);
    vl_status status = vl_file_write(path, text.data, text.size, err);
    vl_buffer_free(&text);
    free(dumped);
    return status;
}

vl_status vl_json_read_in(const char *folder, const char *name, json_t **out, vl_error *err)
{
    char *path = vl_path_join(folder, name);
    *out = NULL;
    vl_status status = vl_is_file(path) ? vl_json_read(path, out, err) : VL_OK;
    free(path);
    return status;
}

vl_status vl_json_write_in(const char *folder, const char *name, const json_t *value, vl_error *err)
{
    char *path = vl_path_join(folder, name);
    vl_status status = vl_json_write(path, value, err);
    free(path);
    return status;
}

json_t *vl_json_number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}
