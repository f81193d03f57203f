#include "shared/options/merged.h"

#include "shared/options/catalog.h"
#include "shared/text/json_text.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_REFERENCES = 100, MAX_WORD_BYTES = VL_MIB };

static bool is_secret(const char *name)
{
    const vl_option *row = vl_catalog_find(name).row;
    return (row && row->secret) || strstr(name, "secret") || strstr(name, "access_key") ||
           strstr(name, "api_key") || strstr(name, "password") || vl_ends_with(name, "hub_token");
}

/* References */

static vl_status find_value(const vl_assignments *list, const char *name, const char **value, vl_error *err)
{
    const vl_assignment *target = vl_assignments_last(list, name);
    if (!target || target->words.count != 1)
        return vl_fail(err, VL_USAGE, "${%s} names no key with a value", name);
    if (is_secret(name))
        return vl_fail(err, VL_USAGE, "${%s} would copy a secret to where it is shown", name);
    *value = target->words.items[0];
    return VL_OK;
}

static vl_status resolve_word(const vl_assignments *list, char **word, vl_error *err)
{
    for (int replaced = 0;; replaced++) {
        const char *start = strstr(*word, "${"), *end = start ? strchr(start, '}') : NULL, *value = NULL;
        if (!end)
            return VL_OK;
        if (replaced == MAX_REFERENCES || strlen(*word) > MAX_WORD_BYTES)
            return vl_fail(err, VL_USAGE, "its ${...} references never end");
        char *name = vl_duplicate(start + 2, (size_t)(end - start) - 2);
        vl_status status = find_value(list, name, &value, err);
        free(name);
        VL_TRY(status);
        char *longer = vl_format("%.*s%s%s", (int)(start - *word), *word, value, end + 1);
        free(*word);
        *word = longer;
    }
}

vl_status vl_merged_resolve(vl_assignments *list, size_t count, vl_error *err)
{
    for (vl_assignment *at = list->items; at < list->items + count; at++)
        if (!is_secret(at->name) && resolve_word(list, &at->words.items[0], err) != VL_OK)
            return vl_error_locate(err, "%s", at->place);
    return VL_OK;
}

/* Writing */

/* A list, and a map inside a list, stand in a word as their JSON. */
static json_t *unpack(const char *word, bool is_item)
{
    json_t *value = *word == (is_item ? '{' : '[') ? json_loads(word, 0, NULL) : NULL;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_is_string(json_array_get(value, i)))
            json_array_set_new(value, i, unpack(json_string_value(json_array_get(value, i)), true));
    return value ? value : vl_json_text(word);
}

static json_t *value_of(const vl_assignment *assignment, bool negated)
{
    const vl_strings *words = &assignment->words;
    if (is_secret(assignment->name))
        return json_null();
    if (words->count < 2)
        return words->count ? unpack(words->items[0], false) : json_boolean(!negated);
    json_t *items = json_array();
    for (size_t i = 0; i < words->count; i++)
        json_array_append_new(items, vl_json_text(words->items[i]));
    return items;
}

/* A key that is set again moves to the end, so that it still overrides its other names. */
static void insert(json_t *map, const char *name, json_t *value)
{
    for (const char *dot; (dot = strchr(name, '.')); name = dot + 1) {
        size_t size = (size_t)(dot - name);
        if (!json_is_object(json_object_getn(map, name, size)))
            json_object_setn_new_nocheck(map, name, size, json_object());
        map = json_object_getn(map, name, size);
    }
    json_object_del(map, name);
    json_object_set_new_nocheck(map, name, value);
}

static bool needs_no_quotes(const char *text)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./-+";
    return text && *text && !text[strspn(text, plain)] && strcmp(text, "-") != 0 &&
           strcasecmp(text, "null") != 0;
}

static void append_map(vl_buffer *out, json_t *map, int depth)
{
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at)) {
        json_t *value = json_object_iter_value(at);
        vl_buffer_printf(out, "%*s%s:%s", 2 * depth, "", json_object_iter_key(at),
                         json_is_object(value) ? "\n" : " ");
        if (json_is_object(value)) {
            append_map(out, value, depth + 1);
            continue;
        }
        if (needs_no_quotes(json_string_value(value)))
            vl_buffer_append_text(out, json_string_value(value));
        else
            vl_json_append(out, value);
        vl_buffer_append_text(out, "\n");
    }
}

char *vl_merged_yaml(const vl_assignments *list)
{
    json_t *map = json_object();
    for (const vl_assignment *at = list->items; at < list->items + list->count; at++) {
        bool negated = !at->words.count && vl_starts_with(at->name, "no_") && !vl_catalog_find(at->name).row;
        if (vl_alternative_index("config|c|print_config|dryrun|d", at->name) < 0)
            insert(map, at->name + (negated ? strlen("no_") : 0), value_of(at, negated));
    }
    vl_buffer text = {0};
    vl_buffer_append_text(&text, json_object_size(map) ? "" : "{}\n");
    append_map(&text, map, 0);
    json_decref(map);
    return text.data;
}
