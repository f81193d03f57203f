#include "shared/options/value.h"

#include "shared/files/files.h"
#include "shared/options/catalog.h"
#include "shared/text/json_text.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool parse_switch(const char *word, bool *value)
{
    *value = vl_alternative_index("true|yes|on|1|t|y", word) >= 0;
    return *value || vl_alternative_index("false|no|off|0|f|n", word) >= 0;
}

/* Takes Python's spellings too: 100_000, 3e-4, "0.". `whole` is exact where the word is an integer. */
static bool parse_number(const char *word, double *value, int64_t *whole, bool *is_whole)
{
    char digits[64], *end = NULL;
    size_t size = 0;
    for (; *word && size + 1 < sizeof digits; word++)
        if (*word != '_')
            digits[size++] = *word;
    digits[size] = '\0';
    *value = strtod(digits, &end);
    if (*word || size == 0 || *end || !isfinite(*value))
        return false;
    errno = 0;
    *whole = strtoll(digits, &end, 10);
    *is_whole = !*end && errno == 0;
    if (!*is_whole && *value == floor(*value) && fabs(*value) < 0x1p53) {
        *whole = (int64_t)*value;
        *is_whole = true;
    }
    return true;
}

static vl_status set_number(const vl_option *row, void *field, const char *word, vl_error *err)
{
    double value = 0;
    int64_t whole = 0;
    bool is_whole = false;
    if (!parse_number(word, &value, &whole, &is_whole) || (row->type == VL_INT && !is_whole))
        return vl_fail(err, VL_USAGE, "'%s' is not a %s", word,
                       row->type == VL_INT ? "whole number" : "number");
    if (value == -1 && row->minus_one_is_zero) {
        value = 0;
        whole = 0;
    }
    if (value < row->min)
        return vl_fail(err, VL_USAGE, "%s is below the least value, %.15g", word, row->min);
    if (row->max != 0 && value > row->max)
        return vl_fail(err, VL_USAGE, "%s is above the greatest value, %.15g", word, row->max);
    if (row->type == VL_INT)
        *(int64_t *)field = whole;
    else
        *(double *)field = value;
    return VL_OK;
}

/* A choice among "true|false", or "no|steps", takes any spelling of a switch. */
static int find_choice(const char *choices, const char *word)
{
    int index = vl_alternative_index(choices, word);
    bool value = false;
    if (index < 0 && parse_switch(word, &value))
        index = vl_alternative_index(choices, value ? "true" : "false");
    if (index < 0 && vl_alternative_index("false", word) == 0)
        index = vl_alternative_index(choices, "no");
    return index;
}

/* Reads the item of a list literal that starts at `at`, and returns where it ends, or NULL. */
static const char *read_item(const char *at, vl_buffer *item)
{
    char quote = *at;
    if (quote != '"' && quote != '\'') {
        size_t size = strcspn(at, ",] ");
        vl_buffer_append(item, at, size);
        return size ? at + size : NULL;
    }
    vl_buffer_append(item, "", 0);
    for (at++; *at && *at != quote; at++) {
        if (at[0] == '\\' && (at[1] == quote || at[1] == '\\'))
            at++;
        vl_buffer_append(item, at, 1);
    }
    return *at ? at + 1 : NULL;
}

/* Adds the items of ['a', "b", c]. False, with nothing added, if the word is no such literal. */
static bool parse_list_literal(const char *word, vl_strings *list)
{
    vl_strings items = {0};
    const char *at = *word == '[' ? word + 1 + strspn(word + 1, " ") : NULL;
    while (at && *at != ']') {
        vl_buffer item = {0};
        at = read_item(at, &item);
        vl_strings_take(&items, item.data);
        at = at ? at + strspn(at, " ") : NULL;
        if (at && *at != ']')
            at = *at == ',' ? at + 1 + strspn(at + 1, " ") : NULL;
    }
    bool whole = at && !at[1];
    for (size_t i = 0; whole && i < items.count; i++)
        vl_strings_add(list, items.items[i]);
    vl_strings_free(&items);
    return whole;
}

static void split_patterns(vl_strings *list, const char *text)
{
    int depth = 0;
    for (const char *start = text, *at = text;; at++) {
        if (*at == '\\' && at[1]) {
            at++;
        } else if (*at && (*at != ',' || depth > 0)) {
            depth += (strchr("([{", *at) != NULL) - (strchr(")]}", *at) != NULL);
        } else {
            if (at > start)
                vl_strings_take(list, vl_duplicate(start, (size_t)(at - start)));
            if (!*at)
                return;
            start = at + 1;
        }
    }
}

static void read_list(const vl_option *row, vl_strings *list, const vl_strings *words)
{
    const char *only = words->count == 1 ? words->items[0] : NULL;
    if (only && parse_list_literal(only, list))
        return;
    if (only && row->type == VL_LIST)
        vl_strings_split(list, only, ",");
    else if (only && row->type == VL_PATTERNS)
        split_patterns(list, only);
    else
        for (size_t i = 0; i < words->count; i++)
            vl_strings_add(list, words->items[i]);
}

static void set_list(const vl_option *row, vl_strings *list, const vl_strings *words)
{
    vl_strings items = {0};
    read_list(row, &items, words);
    vl_strings_free(list);
    for (size_t i = 0; i < items.count; i++)
        vl_strings_take(list, (row->type == VL_PATHS ? vl_path_expand_home : vl_copy_text)(items.items[i]));
    vl_strings_free(&items);
}

static vl_status set_scalar(const vl_option *row, void *field, const char *word, vl_error *err)
{
    switch (row->type) {
    case VL_SWITCH:
        return parse_switch(word, field) ? VL_OK
                                         : vl_fail(err, VL_USAGE, "'%s' is neither true nor false", word);
    case VL_TEXT:
    case VL_PATH:
    case VL_JSON:
        free(*(char **)field);
        *(char **)field = row->type == VL_TEXT ? vl_copy_text(word) : vl_path_expand_home(word);
        return VL_OK;
    case VL_CHOICE:
        if (find_choice(row->choices, word) < 0)
            return vl_fail(err, VL_USAGE, "'%s' is not one of %s", word, row->choices);
        *(int *)field = find_choice(row->choices, word);
        return VL_OK;
    default:
        return set_number(row, field, word, err);
    }
}

vl_status vl_value_set(const vl_option *row, void *field, const vl_strings *words, vl_error *err)
{
    const char *word = words->count ? words->items[0] : "true";
    if (row->type == VL_UNUSED) {
        if (row->choices && find_choice(row->choices, word) < 0)
            return vl_fail(err, VL_USAGE, "'%s' is not supported, only %s%s%s", word, row->choices,
                           row->help ? ". " : "", row->help ? row->help : "");
        return VL_OK;
    }
    if (words->count == 0 && row->type != VL_SWITCH)
        return vl_fail(err, VL_USAGE, "needs a value");
    if (vl_option_is_list(row)) {
        set_list(row, field, words);
        return VL_OK;
    }
    if (words->count > 1)
        return vl_fail(err, VL_USAGE, "takes one value, but got %zu", words->count);
    return set_scalar(row, field, word, err);
}

static json_t *list_to_json(const vl_strings *list)
{
    json_t *array = json_array();
    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(array, vl_json_text(list->items[i]));
    return array;
}

static json_t *choice_to_json(const char *choices, int index)
{
    while (index-- > 0 && strchr(choices, '|'))
        choices = strchr(choices, '|') + 1;
    return json_stringn(choices, strcspn(choices, "|"));
}

json_t *vl_value_to_json(const vl_option *row, const void *field)
{
    switch (row->type) {
    case VL_SWITCH:
        return json_boolean(*(const bool *)field);
    case VL_INT:
        return json_integer(*(const int64_t *)field);
    case VL_FLOAT:
        return json_real(*(const double *)field);
    case VL_TEXT:
    case VL_PATH:
    case VL_JSON:
        return *(char *const *)field ? vl_json_text(*(char *const *)field) : json_null();
    case VL_LIST:
    case VL_PATTERNS:
    case VL_PATHS:
        return list_to_json(field);
    case VL_CHOICE:
        return choice_to_json(row->choices, *(const int *)field);
    default:
        return json_null();
    }
}

void vl_value_free(const vl_option *row, void *field)
{
    if (vl_option_is_text(row)) {
        free(*(char **)field);
        *(char **)field = NULL;
    } else if (vl_option_is_list(row)) {
        vl_strings_free(field);
    }
}
