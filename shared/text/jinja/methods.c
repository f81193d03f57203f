/* The methods of strings, lists, dicts and loops. The sandbox allows none that changes its object. */
#include "shared/text/jinja/builtins.h"
#include "shared/text/jinja/operators.h"
#include "shared/text/jinja/text.h"

#include <utf8proc.h>

static jinja_value string_argument(jinja_call *call, size_t place, const char *name)
{
    return jinja_need_string(call->run, jinja_required(call, place, name));
}

static jinja_value recase(jinja_call *call)
{
    return jinja_recase(call->run, call->self, (jinja_case)call->variant);
}

static jinja_value strip(jinja_call *call)
{
    return jinja_strip(call->run, call->self, jinja_optional(call, 0, "chars", JINJA_NULL), call->variant);
}

static bool has_affix(jinja_run *run, jinja_value string, jinja_value affix, int side)
{
    if (jinja_need_string(run, affix).size > string.size)
        return false;
    size_t first = side == JINJA_LEFT ? 0 : string.size - affix.size;
    return jinja_equal(run, jinja_part(string, first, first + affix.size), affix);
}

/* The part that the second and third arguments mark out. */
static jinja_value searched_part(jinja_call *call)
{
    if (call->positional.count < 2)
        return call->self;
    return jinja_slice(call->run, call->self, call->positional.items[1],
                       jinja_optional(call, 2, "end", JINJA_NULL), JINJA_NULL);
}

static jinja_value test_affix(jinja_call *call)
{
    jinja_value given = jinja_required(call, 0, "affix"), string = searched_part(call);
    jinja_list affixes = given.kind == JINJA_TUPLE ? jinja_items(call->run, given) : (jinja_list){&given, 1};
    for (size_t i = 0; i < affixes.count; i++)
        if (has_affix(call->run, string, affixes.items[i], call->variant))
            return jinja_boolean(true);
    return jinja_boolean(false);
}

static jinja_value remove_affix(jinja_call *call)
{
    jinja_value string = call->self, affix = jinja_required(call, 0, "affix");
    if (!has_affix(call->run, string, affix, call->variant))
        return string;
    return call->variant == JINJA_LEFT ? jinja_part(string, affix.size, string.size)
                                       : jinja_part(string, 0, string.size - affix.size);
}

static size_t find_from_side(jinja_run *run, jinja_value string, jinja_value part, int side)
{
    return side == JINJA_LEFT ? jinja_find(run, string, part, 0) : jinja_find_last(run, string, part);
}

static jinja_value find(jinja_call *call)
{
    jinja_value string = searched_part(call);
    size_t at = find_from_side(call->run, string, string_argument(call, 0, "sub"), call->variant);
    if (at == JINJA_ABSENT)
        return jinja_integer(-1);
    at += (size_t)(string.text - call->self.text);
    return jinja_integer((int64_t)jinja_length(call->run, jinja_part(call->self, 0, at)));
}

static jinja_value find_or_fail(jinja_call *call)
{
    jinja_value index = find(call);
    if (index.integer < 0)
        jinja_fail(call->run, "index found no such text");
    return index;
}

static jinja_value count_parts(jinja_call *call)
{
    jinja_value string = searched_part(call), part = string_argument(call, 0, "sub");
    if (!part.size)
        return jinja_integer((int64_t)jinja_length(call->run, string) + 1);
    int64_t count = 0;
    for (size_t at = 0; (at = jinja_find(call->run, string, part, at)) != JINJA_ABSENT; at += part.size) {
        jinja_spend_steps(call->run, 1);
        count++;
    }
    return jinja_integer(count);
}

/* Where the first or last white-space character is, and its size. */
static size_t find_space(jinja_run *run, jinja_value string, int side, size_t *size)
{
    for (size_t at = side == JINJA_LEFT ? 0 : string.size; side == JINJA_LEFT ? at < string.size : at > 0;) {
        size_t first = side == JINJA_LEFT ? at : jinja_previous(string, at), end = jinja_next(string, first);
        jinja_spend_bytes(run, 8);
        *size = end - first;
        if (vl_is_space(jinja_character(string, first)))
            return first;
        at = side == JINJA_LEFT ? end : first;
    }
    return JINJA_ABSENT;
}

/* Splits `rest` at the separator that is nearest to the side, and leaves it the far part. */
static bool cut(jinja_run *run, jinja_value *rest, jinja_value separator, int side, jinja_value *near)
{
    size_t size = separator.kind == JINJA_NONE ? 0 : jinja_need_string(run, separator).size;
    if (!size && separator.kind != JINJA_NONE)
        jinja_fail(run, "the separator is empty");
    size_t at = size ? find_from_side(run, *rest, separator, side) : find_space(run, *rest, side, &size);
    if (at == JINJA_ABSENT)
        return false;
    jinja_value before = jinja_part(*rest, 0, at), after = jinja_part(*rest, at + size, rest->size);
    *near = side == JINJA_LEFT ? before : after;
    *rest = side == JINJA_LEFT ? after : before;
    return true;
}

static jinja_value in_reading_order(jinja_run *run, jinja_value parts, int side)
{
    return side == JINJA_LEFT ? parts : jinja_slice(run, parts, JINJA_NULL, JINJA_NULL, jinja_integer(-1));
}

static jinja_value split(jinja_call *call)
{
    jinja_run *run = call->run;
    jinja_value separator = jinja_optional(call, 0, "sep", JINJA_NULL), rest = call->self, near;
    jinja_value parts = jinja_collection(run, JINJA_LIST);
    bool at_spaces = separator.kind == JINJA_NONE;
    for (int64_t limit = jinja_count(call, 1, "maxsplit", -1);; limit -= limit > 0) {
        if (at_spaces)
            rest = jinja_strip(run, rest, separator, call->variant);
        if (!limit || !cut(run, &rest, separator, call->variant, &near))
            break;
        jinja_append(run, parts, near);
    }
    if (rest.size || !at_spaces)
        jinja_append(run, parts, rest);
    return in_reading_order(run, parts, call->variant);
}

static jinja_value partition(jinja_call *call)
{
    jinja_value separator = string_argument(call, 0, "sep"), rest = call->self, near = rest;
    if (cut(call->run, &rest, separator, call->variant, &near)) {
        size_t at = call->variant == JINJA_LEFT ? near.size : rest.size;
        separator = jinja_part(call->self, at, at + separator.size);
    } else {
        separator = rest = jinja_string("");
    }
    jinja_value parts = jinja_collection(call->run, JINJA_TUPLE);
    jinja_append(call->run, parts, near);
    jinja_append(call->run, parts, separator);
    jinja_append(call->run, parts, rest);
    return in_reading_order(call->run, parts, call->variant);
}

static jinja_value split_lines(jinja_call *call)
{
    return jinja_lines(call->run, call->self, jinja_switch(call, 0, "keepends"));
}

static jinja_value replace(jinja_call *call)
{
    jinja_value old = string_argument(call, 0, "old"), new = string_argument(call, 1, "new");
    return jinja_replace(call->run, call->self, old, new, jinja_count(call, 2, "count", -1));
}

static jinja_value join(jinja_call *call)
{
    jinja_list items = jinja_items(call->run, jinja_required(call, 0, "iterable"));
    for (size_t i = 0; i < items.count; i++)
        jinja_need_string(call->run, items.items[i]);
    return jinja_join(call->run, items, call->self);
}

static jinja_value format(jinja_call *call)
{
    return jinja_format(call->run, call->self, call->positional, call->named);
}

static int64_t room_in(jinja_call *call, int64_t width)
{
    return VL_MAX(VL_MAX(width, 0) - (int64_t)jinja_length(call->run, call->self), 0);
}

static jinja_value justify(jinja_call *call)
{
    int64_t width = jinja_count(call, 0, "width", 80), room = room_in(call, width);
    int64_t before =
        call->variant == JINJA_BOTH ? room / 2 + (room & width & 1) : room * (call->variant == JINJA_RIGHT);
    jinja_value fill = jinja_need_string(call->run, jinja_optional(call, 1, "fillchar", jinja_string(" ")));
    return jinja_pad(call->run, call->self, before, room - before, fill);
}

static jinja_value fill_with_zeros(jinja_call *call)
{
    jinja_value string = call->self;
    size_t sign = string.size && (string.text[0] == '-' || string.text[0] == '+');
    jinja_text out = {call->run};
    jinja_write(&out, jinja_part(string, 0, sign));
    jinja_write_repeated(&out, jinja_string("0"), room_in(call, jinja_count(call, 0, "width", 0)));
    jinja_write(&out, jinja_part(string, sign, string.size));
    return jinja_finish(&out);
}

enum { SMALL = 1, CAPITAL = 2, OTHER_LETTER = 4, DIGIT = 8, NUMERAL = 16, SPACE = 32, OTHER = 64 };
enum { LETTER = SMALL | CAPITAL | OTHER_LETTER };

/* The kinds of character that the string has. */
static int kinds_in(jinja_call *call)
{
    int kinds = 0;
    jinja_spend_bytes(call->run, 8 * call->self.size);
    for (size_t at = 0; at < call->self.size; at = jinja_next(call->self, at)) {
        int32_t character = jinja_character(call->self, at);
        utf8proc_category_t category = utf8proc_category(character);
        if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO)
            kinds |= category == UTF8PROC_CATEGORY_LL   ? SMALL
                     : category <= UTF8PROC_CATEGORY_LT ? CAPITAL
                                                        : OTHER_LETTER;
        else if (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO)
            kinds |= category == UTF8PROC_CATEGORY_ND ? DIGIT : NUMERAL;
        else
            kinds |= vl_is_space(character) ? SPACE : OTHER;
    }
    return kinds;
}

static jinja_value has_only(jinja_call *call)
{
    int kinds = kinds_in(call);
    return jinja_boolean(kinds && !(kinds & ~call->variant));
}

static jinja_value has_one_case(jinja_call *call)
{
    return jinja_boolean((kinds_in(call) & (SMALL | CAPITAL)) == call->variant);
}

const jinja_builtin jinja_string_methods[] = {
    {"capitalize", recase, 0, JINJA_CAPITALIZED},
    {"center", justify, 2, JINJA_BOTH},
    {"count", count_parts, 3},
    {"endswith", test_affix, 3, JINJA_RIGHT},
    {"find", find, 3, JINJA_LEFT},
    {"format", format, JINJA_ANY_ARGUMENTS},
    {"index", find_or_fail, 3, JINJA_LEFT},
    {"isalnum", has_only, 0, LETTER | DIGIT | NUMERAL},
    {"isalpha", has_only, 0, LETTER},
    {"isdecimal", has_only, 0, DIGIT},
    {"isdigit", has_only, 0, DIGIT},
    {"islower", has_one_case, 0, SMALL},
    {"isnumeric", has_only, 0, DIGIT | NUMERAL},
    {"isspace", has_only, 0, SPACE},
    {"isupper", has_one_case, 0, CAPITAL},
    {"join", join, 1},
    {"ljust", justify, 2, JINJA_LEFT},
    {"lower", recase, 0, JINJA_LOWER},
    {"lstrip", strip, 1, JINJA_LEFT},
    {"partition", partition, 1, JINJA_LEFT},
    {"removeprefix", remove_affix, 1, JINJA_LEFT},
    {"removesuffix", remove_affix, 1, JINJA_RIGHT},
    {"replace", replace, 3},
    {"rfind", find, 3, JINJA_RIGHT},
    {"rindex", find_or_fail, 3, JINJA_RIGHT},
    {"rjust", justify, 2, JINJA_RIGHT},
    {"rpartition", partition, 1, JINJA_RIGHT},
    {"rsplit", split, 2, JINJA_RIGHT},
    {"rstrip", strip, 1, JINJA_RIGHT},
    {"split", split, 2, JINJA_LEFT},
    {"splitlines", split_lines, 1},
    {"startswith", test_affix, 3, JINJA_LEFT},
    {"strip", strip, 1, JINJA_BOTH},
    {"title", recase, 0, JINJA_TITLE_METHOD},
    {"upper", recase, 0, JINJA_UPPER},
    {"zfill", fill_with_zeros, 1},
    {0},
};

/* Lists, dicts and loops */

enum { COUNTS, FINDS };

static jinja_value search_list(jinja_call *call)
{
    jinja_value wanted = jinja_required(call, 0, "value");
    jinja_list items = jinja_items(call->run, call->self);
    int64_t count = 0;
    for (size_t i = 0; i < items.count; i++) {
        count += jinja_equal(call->run, items.items[i], wanted);
        if (count && call->variant == FINDS)
            return jinja_integer((int64_t)i);
    }
    if (call->variant == FINDS)
        jinja_fail(call->run, "index found no such item");
    return jinja_integer(count);
}

static jinja_value itself(jinja_call *call)
{
    return call->self;
}

const jinja_builtin jinja_list_methods[] = {
    {"copy", itself},
    {"count", search_list, 1, COUNTS},
    {"index", search_list, 1, FINDS},
    {0},
};

static jinja_value get(jinja_call *call)
{
    const jinja_value *found = jinja_lookup(call->run, call->self, jinja_required(call, 0, "key"));
    jinja_value fallback = jinja_optional(call, 1, "default", JINJA_NULL);
    return found ? *found : fallback;
}

static jinja_value view_pairs(jinja_call *call)
{
    return jinja_pairs(call->run, call->self, JINJA_VIEW);
}

enum { KEYS, VALUES };

static jinja_value view_halves(jinja_call *call)
{
    jinja_value view = jinja_collection(call->run, JINJA_VIEW);
    for (size_t i = (size_t)call->variant; i < call->self.list->count; i += 2)
        jinja_append(call->run, view, call->self.list->items[i]);
    return view;
}

const jinja_builtin jinja_dict_methods[] = {
    {"copy", itself},
    {"get", get, 2},
    {"items", view_pairs},
    {"keys", view_halves, 0, KEYS},
    {"values", view_halves, 0, VALUES},
    {0},
};

static jinja_value cycle(jinja_call *call)
{
    return jinja_required(call, call->self.loop->index % VL_MAX(call->positional.count, 1), "item");
}

static jinja_value changed(jinja_call *call)
{
    jinja_loop *loop = call->self.loop;
    jinja_value *seen = jinja_allocate(call->run, 1, sizeof *seen);
    *seen = jinja_collection(call->run, JINJA_TUPLE);
    *seen->list = call->positional;
    bool differs = !loop->last_seen || !jinja_equal(call->run, *loop->last_seen, *seen);
    loop->last_seen = seen;
    return jinja_boolean(differs);
}

const jinja_builtin jinja_loop_methods[] = {
    {"changed", changed, JINJA_ANY_ARGUMENTS},
    {"cycle", cycle, JINJA_ANY_ARGUMENTS},
    {0},
};
