#include "shared/text/json_text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

json_t *vl_json_text(const char *text)
{
    vl_buffer valid = {0};
    vl_buffer_append_text(&valid, "");
    for (size_t at = 0, size = strlen(text); at < size;) {
        utf8proc_int32_t character;
        utf8proc_ssize_t length =
            utf8proc_iterate((const utf8proc_uint8_t *)text + at, (utf8proc_ssize_t)(size - at), &character);
        if (length > 0)
            vl_buffer_append(&valid, text + at, (size_t)length);
        else
            vl_buffer_append_text(&valid, "\xef\xbf\xbd");
        at += (size_t)VL_MAX(length, 1);
    }
    json_t *value = json_stringn(valid.data, valid.size);
    vl_buffer_free(&valid);
    return value;
}

static void append_string(vl_buffer *out, const char *text, size_t size)
{
    static const char escaped[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    vl_buffer_append_text(out, "\"");
    for (size_t i = 0; i < size; i++) {
        const char *special = text[i] ? strchr(escaped, text[i]) : NULL;
        if (special)
            vl_buffer_printf(out, "\\%c", letters[special - escaped]);
        else if ((unsigned char)text[i] < ' ')
            vl_buffer_printf(out, "\\u%04x", text[i]);
        else
            vl_buffer_append(out, &text[i], 1);
    }
    vl_buffer_append_text(out, "\"");
}

/* An exponent stands only below 1e-4 and from 1e16 on. */
void vl_real_text(double value, char text[VL_REAL_TEXT_BYTES])
{
    int decimals = -1;
    do
        snprintf(text, VL_REAL_TEXT_BYTES, "%.*e", ++decimals, value);
    while (strtod(text, NULL) != value);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, VL_REAL_TEXT_BYTES, "%.*f", VL_MAX(decimals - exponent, 1), value);
}

static void append_real(vl_buffer *out, double value)
{
    char text[VL_REAL_TEXT_BYTES];
    vl_real_text(value, text);
    vl_buffer_append_text(out, text);
}

static void append_object(vl_buffer *out, json_t *object)
{
    const char *key, *separator = "";
    json_t *value;
    vl_buffer_append_text(out, "{");
    json_object_foreach (object, key, value) {
        vl_buffer_append_text(out, separator);
        append_string(out, key, strlen(key));
        vl_buffer_append_text(out, ": ");
        vl_json_append(out, value);
        separator = ", ";
    }
    vl_buffer_append_text(out, "}");
}

static void append_array(vl_buffer *out, json_t *array)
{
    vl_buffer_append_text(out, "[");
    for (size_t i = 0; i < json_array_size(array); i++) {
        vl_buffer_append_text(out, i ? ", " : "");
        vl_json_append(out, json_array_get(array, i));
    }
    vl_buffer_append_text(out, "]");
}

void vl_json_append(vl_buffer *out, json_t *value)
{
    if (json_is_object(value))
        append_object(out, value);
    else if (json_is_array(value))
        append_array(out, value);
    else if (json_is_string(value))
        append_string(out, json_string_value(value), json_string_length(value));
    else if (json_is_integer(value))
        vl_buffer_printf(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    else if (json_is_real(value))
        append_real(out, json_real_value(value));
    else if (json_is_boolean(value))
        vl_buffer_append_text(out, json_is_true(value) ? "true" : "false");
    else
        vl_buffer_append_text(out, "null");
}
