#include "shared/text/jinja/text.h"

#include "shared/text/json_text.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

static void write_number(jinja_text *out, jinja_value number, const char *infinity, const char *not_a_number)
{
    enum { STEPS_FOR_DIGITS = 50 };
    char digits[VL_REAL_TEXT_BYTES];
    if (number.kind == JINJA_INTEGER) {
        snprintf(digits, sizeof digits, "%" PRId64, number.integer);
    } else if (isfinite(number.real)) {
        jinja_spend_steps(out->run, STEPS_FOR_DIGITS);
        vl_real_text(number.real, digits);
    } else {
        snprintf(digits, sizeof digits, "%s%s", number.real < 0 ? "-" : "",
                 isinf(number.real) ? infinity : not_a_number);
    }
    jinja_write_words(out, digits, number.origin);
}

/* Spells a character's escape, or leaves `escape` empty if it stands for itself. */
enum { ESCAPE_BYTES = 16 };
typedef void escaper(int32_t character, char escape[ESCAPE_BYTES]);

static void write_quoted(jinja_text *out, jinja_value string, char quote, escaper *spell)
{
    size_t done = 0;
    jinja_spend_bytes(out->run, 8 * string.size);
    jinja_write_bytes(out, &quote, 1, string.origin);
    for (size_t at = 0; at < string.size; at = jinja_next(string, at)) {
        char escape[ESCAPE_BYTES] = "", byte = string.text[at];
        if (byte == quote || byte == '\\')
            snprintf(escape, sizeof escape, "\\%c", byte);
        else if (byte == '\n' || byte == '\r' || byte == '\t')
            snprintf(escape, sizeof escape, "\\%c", byte == '\n' ? 'n' : byte == '\r' ? 'r' : 't');
        else
            spell(jinja_character(string, at), escape);
        if (escape[0]) {
            jinja_write(out, jinja_part(string, done, at));
            jinja_write_words(out, escape, jinja_origin(string, at));
            done = jinja_next(string, at);
        }
    }
    jinja_write(out, jinja_part(string, done, string.size));
    jinja_write_bytes(out, &quote, 1, string.origin);
}

/* Python's forms */

static void spell_unprintable(int32_t character, char escape[ESCAPE_BYTES])
{
    utf8proc_category_t category = utf8proc_category(character);
    if (character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS))
        return;
    if (character < 0x100)
        snprintf(escape, ESCAPE_BYTES, "\\x%02x", character);
    else if (character < 0x10000)
        snprintf(escape, ESCAPE_BYTES, "\\u%04x", character);
    else
        snprintf(escape, ESCAPE_BYTES, "\\U%08x", character);
}

static void write_repr(jinja_text *out, jinja_value value);

static void write_between(jinja_text *out, jinja_value value, const char *opening, const char *closing)
{
    jinja_write_words(out, opening, value.origin);
    for (size_t i = 0; i < value.list->count; i++) {
        if (i)
            jinja_write_words(out, value.kind == JINJA_DICT && i % 2 ? ": " : ", ", value.origin);
        write_repr(out, value.list->items[i]);
    }
    jinja_write_words(out, closing, value.origin);
}

static void write_string_repr(jinja_text *out, jinja_value string)
{
    bool doubles = memchr(string.text, '\'', string.size) && !memchr(string.text, '"', string.size);
    jinja_write_words(out, string.is_safe ? "Markup(" : "", string.origin);
    write_quoted(out, string, doubles ? '"' : '\'', spell_unprintable);
    jinja_write_words(out, string.is_safe ? ")" : "", string.origin);
}

static void write_repr(jinja_text *out, jinja_value value)
{
    jinja_enter(out->run);
    if (value.kind <= JINJA_NONE)
        jinja_write_words(out, value.kind == JINJA_NONE ? "None" : "Undefined", value.origin);
    else if (value.kind == JINJA_BOOLEAN)
        jinja_write_words(out, value.integer ? "True" : "False", value.origin);
    else if (jinja_is_number(value))
        write_number(out, value, "inf", "nan");
    else if (value.kind == JINJA_STRING)
        write_string_repr(out, value);
    else if (value.kind == JINJA_LIST)
        write_between(out, value, "[", "]");
    else if (value.kind == JINJA_TUPLE)
        write_between(out, value, "(", value.list->count == 1 ? ",)" : ")");
    else if (value.kind == JINJA_DICT)
        write_between(out, value, "{", "}");
    else
        jinja_fail(out->run, "printing %s is not supported", jinja_kind_name(value));
    jinja_leave(out->run);
}

jinja_value jinja_repr(jinja_run *run, jinja_value value)
{
    jinja_text out = {run};
    write_repr(&out, value);
    return jinja_finish(&out);
}

jinja_value jinja_str(jinja_run *run, jinja_value value)
{
    if (value.kind == JINJA_STRING)
        return value;
    return value.kind == JINJA_UNDEFINED ? jinja_string("") : jinja_repr(run, value);
}

/* JSON */

static void spell_control(int32_t character, char escape[ESCAPE_BYTES])
{
    if (character == '\b' || character == '\f')
        snprintf(escape, ESCAPE_BYTES, "\\%c", character == '\b' ? 'b' : 'f');
    else if (character < ' ')
        snprintf(escape, ESCAPE_BYTES, "\\u%04x", (uint16_t)character);
}

static void spell_as_ascii(int32_t character, char escape[ESCAPE_BYTES])
{
    int32_t beyond = character - 0x10000;
    if (beyond >= 0)
        snprintf(escape, ESCAPE_BYTES, "\\u%04x\\u%04x", 0xd800 + (beyond >> 10 & 0x3ff),
                 0xdc00 + (beyond & 0x3ff));
    else if (character > '~')
        snprintf(escape, ESCAPE_BYTES, "\\u%04x", (uint16_t)character);
    else
        spell_control(character, escape);
}

static void write_json(jinja_text *out, jinja_value value, const jinja_json_style *style, int level);

static void start_line(jinja_text *out, const jinja_json_style *style, int level, int32_t origin)
{
    if (style->indent.kind == JINJA_NONE)
        return;
    jinja_write_words(out, "\n", origin);
    jinja_write_repeated(out, style->indent, level);
}

static void write_member(jinja_text *out, jinja_value pair, const jinja_json_style *style, int level)
{
    jinja_value key = pair.list->items[0];
    if (key.kind > JINJA_STRING)
        jinja_refuse(out->run, "make a JSON key of", key);
    write_json(out, key.kind == JINJA_STRING ? key : jinja_json(out->run, key, style), style, level);
    jinja_write(out, style->after_key);
    write_json(out, pair.list->items[1], style, level);
}

static void write_json_items(jinja_text *out, jinja_value value, const jinja_json_style *style, int level)
{
    jinja_run *run = out->run;
    bool is_dict = value.kind == JINJA_DICT;
    jinja_list items = is_dict ? *jinja_pairs(run, value, JINJA_LIST).list : *value.list;
    if (is_dict && style->sorts_keys)
        items = *jinja_sorted(run, items, jinja_items(run, value), false).list;
    jinja_write_words(out, is_dict ? "{" : "[", value.origin);
    for (size_t i = 0; i < items.count; i++) {
        if (i)
            jinja_write(out, style->after_item);
        start_line(out, style, level + 1, value.origin);
        (is_dict ? write_member : write_json)(out, items.items[i], style, level + 1);
    }
    if (items.count)
        start_line(out, style, level, value.origin);
    jinja_write_words(out, is_dict ? "}" : "]", value.origin);
}

static void write_json(jinja_text *out, jinja_value value, const jinja_json_style *style, int level)
{
    jinja_enter(out->run);
    if (value.kind == JINJA_NONE)
        jinja_write_words(out, "null", value.origin);
    else if (value.kind == JINJA_BOOLEAN)
        jinja_write_words(out, value.integer ? "true" : "false", value.origin);
    else if (jinja_is_number(value))
        write_number(out, value, "Infinity", "NaN");
    else if (value.kind == JINJA_STRING)
        write_quoted(out, value, '"', style->ascii_only ? spell_as_ascii : spell_control);
    else if (value.kind == JINJA_LIST || value.kind == JINJA_TUPLE || value.kind == JINJA_DICT)
        write_json_items(out, value, style, level);
    else
        jinja_refuse(out->run, "make JSON of", value);
    jinja_leave(out->run);
}

jinja_value jinja_json(jinja_run *run, jinja_value value, const jinja_json_style *style)
{
    jinja_text out = {run};
    write_json(&out, value, style, 0);
    return jinja_finish(&out);
}
