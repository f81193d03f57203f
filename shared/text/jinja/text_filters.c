/* Filters of one value: text, numbers, defaults and JSON. */
#include "shared/text/jinja/builtins.h"
#include "shared/text/jinja/operators.h"
#include "shared/text/jinja/text.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

static jinja_value as_text(jinja_call *call)
{
    return jinja_str(call->run, call->self);
}

static jinja_value recase(jinja_call *call)
{
    return jinja_recase(call->run, as_text(call), (jinja_case)call->variant);
}

static jinja_value trim(jinja_call *call)
{
    return jinja_strip(call->run, as_text(call), jinja_optional(call, 0, "chars", JINJA_NULL), JINJA_BOTH);
}

static jinja_value replace(jinja_call *call)
{
    jinja_value old = jinja_str(call->run, jinja_required(call, 0, "old"));
    jinja_value new = jinja_str(call->run, jinja_required(call, 1, "new"));
    return jinja_replace(call->run, as_text(call), old, new, jinja_count(call, 2, "count", -1));
}

static jinja_value center(jinja_call *call)
{
    call->self = as_text(call);
    call->named_used = call->named.list->count / 2;
    return jinja_apply(jinja_find_method(call->self, jinja_string("center")), *call);
}

static jinja_value mark_safe(jinja_call *call)
{
    jinja_value text = as_text(call);
    text.is_safe = true;
    return text;
}

static jinja_value escape(jinja_call *call)
{
    return jinja_escape_html(call->run, as_text(call));
}

static jinja_value format(jinja_call *call)
{
    jinja_value values = jinja_collection(call->run, JINJA_TUPLE);
    *values.list = call->positional;
    return jinja_percent(call->run, as_text(call), call->named.list->count ? call->named : values);
}

/* A string, or that many spaces. */
static jinja_value indentation(jinja_run *run, jinja_value given)
{
    return given.kind == JINJA_STRING ? given : jinja_operate(run, JINJA_MULTIPLY, jinja_string(" "), given);
}

static jinja_value indent(jinja_call *call)
{
    jinja_run *run = call->run;
    jinja_value spaces = indentation(run, jinja_optional(call, 0, "width", jinja_integer(4)));
    bool also_first = jinja_switch(call, 1, "first"), also_blank = jinja_switch(call, 2, "blank");
    jinja_value ended = jinja_operate(run, JINJA_ADD, call->self, jinja_string("\n"));
    jinja_list lines = jinja_items(run, jinja_lines(run, ended, false));
    jinja_text out = {run};
    for (size_t i = 0; i < lines.count; i++) {
        if (i)
            jinja_write_words(&out, "\n", call->self.origin);
        if (i ? lines.items[i].size || also_blank : also_first)
            jinja_write(&out, spaces);
        jinja_write(&out, lines.items[i]);
    }
    return jinja_finish(&out);
}

static jinja_value truncate_text(jinja_call *call)
{
    jinja_run *run = call->run;
    int64_t length = jinja_count(call, 0, "length", 255);
    bool cuts_words = jinja_switch(call, 1, "killwords");
    jinja_value ending = jinja_need_string(run, jinja_optional(call, 2, "end", jinja_string("...")));
    int64_t leeway = jinja_count(call, 3, "leeway", 5), reserved = (int64_t)jinja_length(run, ending);
    if (length < reserved || leeway < 0)
        jinja_fail(run, "truncate needs a length that holds its ending, and no negative leeway");
    if ((int64_t)jinja_length(run, call->self) - leeway <= length)
        return call->self;
    jinja_value kept = jinja_need_string(run, call->self);
    kept.size = jinja_place(run, kept, length - reserved);
    size_t space = cuts_words ? JINJA_ABSENT : jinja_find_last(run, kept, jinja_string(" "));
    return jinja_operate(run, JINJA_ADD, jinja_part(kept, 0, VL_MIN(space, kept.size)), ending);
}

static jinja_value count_words(jinja_call *call)
{
    jinja_value text = as_text(call);
    int64_t words = 0;
    bool in_word = false;
    jinja_spend_bytes(call->run, 8 * text.size);
    for (size_t at = 0; at < text.size; at = jinja_next(text, at)) {
        char kind = utf8proc_category_string(jinja_character(text, at))[0];
        bool is_letter = kind == 'L' || kind == 'N' || text.text[at] == '_';
        words += is_letter && !in_word;
        in_word = is_letter;
    }
    return jinja_integer(words);
}

static jinja_value or_default(jinja_call *call)
{
    jinja_value fallback = jinja_optional(call, 0, "default_value", jinja_string(""));
    bool is_lacking =
        jinja_switch(call, 1, "boolean") ? !jinja_truth(call->self) : call->self.kind == JINJA_UNDEFINED;
    return is_lacking ? fallback : call->self;
}

static jinja_value to_json(jinja_call *call)
{
    jinja_run *run = call->run;
    jinja_json_style style = {.ascii_only = jinja_switch(call, 0, "ensure_ascii"),
                              .sorts_keys = jinja_switch(call, 3, "sort_keys"),
                              .indent = jinja_optional(call, 1, "indent", JINJA_NULL),
                              .after_item = jinja_string(", "),
                              .after_key = jinja_string(": ")};
    if (style.indent.kind != JINJA_NONE) {
        style.indent = indentation(run, style.indent);
        style.after_item = jinja_string(",");
    }
    style.after_item.origin = style.after_key.origin = call->self.origin;
    jinja_value separators = jinja_optional(call, 2, "separators", JINJA_NULL);
    if (separators.kind != JINJA_NONE) {
        style.after_item = jinja_need_string(run, jinja_subscript(run, separators, jinja_integer(0)));
        style.after_key = jinja_need_string(run, jinja_subscript(run, separators, jinja_integer(1)));
    }
    return jinja_json(run, call->self, &style);
}

/* Numbers */

/* The number that the value is or spells, or none. */
static jinja_value read_number(jinja_run *run, jinja_value value, int64_t base)
{
    if (value.kind == JINJA_UNDEFINED)
        jinja_refuse(run, "convert", value);
    if (value.kind != JINJA_STRING)
        return jinja_is_number(value) ? value : JINJA_NULL;
    value = jinja_strip(run, value, JINJA_NULL, JINJA_BOTH);
    char digits[400] = "", *end;
    if (!value.size || value.size >= sizeof digits || base < 2 || base > 36)
        return JINJA_NULL;
    memcpy(digits, value.text, value.size);
    jinja_spend_bytes(run, sizeof digits);
    errno = 0;
    int64_t integer = strtoll(digits, &end, (int)base);
    if (end == digits + value.size && !errno)
        return jinja_integer(integer);
    double real = strtod(digits, &end);
    return end == digits + value.size && !strpbrk(digits, "xX") ? jinja_real(real) : JINJA_NULL;
}

static jinja_value to_integer(jinja_call *call)
{
    jinja_value fallback = jinja_optional(call, 0, "default", jinja_integer(0));
    jinja_value number = read_number(call->run, call->self, jinja_count(call, 1, "base", 10));
    if (number.kind == JINJA_NONE || isnan(jinja_as_real(number)))
        return fallback;
    if (number.kind == JINJA_REAL && fabs(number.real) >= 0x1p63)
        jinja_fail(call->run, "integers beyond 64 bits are not supported");
    return jinja_integer(number.kind == JINJA_REAL ? (int64_t)number.real : number.integer);
}

static jinja_value to_real(jinja_call *call)
{
    jinja_value fallback = jinja_optional(call, 0, "default", jinja_real(0));
    jinja_value number = read_number(call->run, call->self, 10);
    return number.kind == JINJA_NONE ? fallback : jinja_real(jinja_as_real(number));
}

static jinja_value absolute(jinja_call *call)
{
    if (call->self.kind == JINJA_REAL)
        return jinja_real(fabs(call->self.real));
    int64_t sign = jinja_need_integer(call->run, call->self) < 0 ? -1 : 1;
    return jinja_operate(call->run, JINJA_MULTIPLY, call->self, jinja_integer(sign));
}

static jinja_value round_number(jinja_call *call)
{
    enum { MOST_DECIMALS = 20, STEPS = 20 };
    int64_t decimals = jinja_count(call, 0, "precision", 0);
    jinja_value method = jinja_optional(call, 1, "method", jinja_string("common"));
    if (!jinja_is_number(call->self))
        jinja_refuse(call->run, "round", call->self);
    if (decimals < 0 || decimals > MOST_DECIMALS)
        jinja_fail(call->run, "rounding to %lld decimals is not supported", (long long)decimals);
    double number = jinja_as_real(call->self), scale = pow(10, (double)decimals);
    if (!jinja_is_word(method, "common")) /* adding zero takes the sign from -0 */
        return jinja_real((jinja_is_word(method, "ceil") ? ceil : floor)(number * scale) / scale + 0.0);
    if (jinja_is_integer(call->self))
        return jinja_integer(call->self.integer);
    char digits[320 + MOST_DECIMALS];
    jinja_spend_steps(call->run, STEPS);
    snprintf(digits, sizeof digits, "%.*f", (int)decimals, number);
    return jinja_real(strtod(digits, NULL));
}

const jinja_builtin jinja_text_filters[] = {
    {"abs", absolute},
    {"capitalize", recase, 0, JINJA_CAPITALIZED},
    {"center", center, 1},
    {"d", or_default, 2},
    {"default", or_default, 2},
    {"e", escape},
    {"escape", escape},
    {"float", to_real, 1},
    {"format", format, JINJA_ANY_ARGUMENTS},
    {"indent", indent, 3},
    {"int", to_integer, 2},
    {"lower", recase, 0, JINJA_LOWER},
    {"replace", replace, 3},
    {"round", round_number, 2},
    {"safe", mark_safe},
    {"string", as_text},
    {"title", recase, 0, JINJA_TITLE_FILTER},
    {"tojson", to_json, 4},
    {"trim", trim, 1},
    {"truncate", truncate_text, 4},
    {"upper", recase, 0, JINJA_UPPER},
    {"wordcount", count_words},
    {0},
};
