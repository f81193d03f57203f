#include "shared/options/assignments.h"

#include "shared/files/files.h"
#include "shared/files/yaml.h"
#include "shared/options/catalog.h"
#include "shared/text/json_text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static char *with_underscores(char *name)
{
    for (char *dash = strchr(name, '-'); dash; dash = strchr(dash, '-'))
        *dash = '_';
    return name;
}

vl_assignment *vl_assignments_add(vl_assignments *list, char *name, char *place)
{
    VL_PUSH(list, (vl_assignment){.name = with_underscores(name), .place = place});
    return &list->items[list->count - 1];
}

vl_status vl_assignments_from_flags(vl_assignments *list, int count, char *const *arguments, vl_error *err)
{
    vl_assignment *open = NULL;
    for (int i = 0; i < count; i++) {
        const char *word = arguments[i];
        if (vl_starts_with(word, "--")) {
            size_t size = strcspn(word, "=");
            open = vl_assignments_add(list, vl_duplicate(word + 2, size - 2), vl_duplicate(word, size));
            if (word[size])
                vl_strings_add(&open->words, word + size + 1);
        } else if (word[0] == '-' && islower((unsigned char)word[1]) && !word[2]) {
            open = vl_assignments_add(list, vl_copy_text(word + 1), vl_copy_text(word));
        } else if (open) {
            vl_strings_add(&open->words, word);
        } else {
            return vl_fail(err, VL_USAGE, "'%s' follows no flag", word);
        }
    }
    return VL_OK;
}

char *vl_list_literal(const vl_strings *items)
{
    vl_buffer literal = {0};
    vl_buffer_append_text(&literal, "[");
    for (size_t i = 0; i < items->count; i++) {
        vl_buffer_append_text(&literal, i ? ", \"" : "\"");
        for (const char *at = items->items[i]; *at; at++)
            vl_buffer_printf(&literal, "%s%c", *at == '"' || *at == '\\' ? "\\" : "", *at);
        vl_buffer_append_text(&literal, "\"");
    }
    vl_buffer_append_text(&literal, "]");
    return literal.data;
}

/* An item that is itself a list or a map stands as its JSON. */
static char *list_word(const json_t *array)
{
    vl_strings items = {0};
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        vl_strings_take(&items, json_is_string(item) ? vl_copy_text(json_string_value(item))
                                                     : json_dumps(item, JSON_ENCODE_ANY | JSON_COMPACT));
    }
    char *word = vl_list_literal(&items);
    vl_strings_free(&items);
    return word;
}

/* Whether a mapping under this key is one value, and not further options. */
static bool takes_mapping(const char *key)
{
    char *name = with_underscores(vl_copy_text(key));
    const vl_option *row = vl_catalog_find(name).row;
    free(name);
    return row && (row->type == VL_JSON || (row->type == VL_UNUSED && !row->choices));
}

static char *word_of(json_t *value)
{
    if (json_is_string(value))
        return vl_copy_text(json_string_value(value));
    if (json_is_array(value))
        return list_word(value);
    vl_buffer text = {0};
    vl_json_append(&text, value);
    return text.data;
}

static void add_map(vl_assignments *list, const char *path, const char *prefix, json_t *map)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (map, key, value) {
        char *name = vl_format("%s%s%s", prefix, *prefix ? "." : "", key);
        if (json_is_object(value) && (!takes_mapping(name) || !json_object_size(value))) {
            add_map(list, path, name, value);
        } else if (!json_is_null(value)) {
            vl_assignment *added =
                vl_assignments_add(list, vl_copy_text(name), vl_format("%s: %s", path, name));
            vl_strings_take(&added->words, word_of(value));
        }
        free(name);
    }
}

vl_status vl_assignments_from_file(vl_assignments *list, const char *path, vl_error *err)
{
    json_t *map = NULL;
    char *expanded = vl_path_expand_home(path);
    vl_status status = vl_yaml_read_typed(expanded, takes_mapping, &map, err);
    free(expanded);
    add_map(list, path, "", map);
    json_decref(map);
    return status;
}

const vl_assignment *vl_assignments_last(const vl_assignments *list, const char *name)
{
    for (size_t i = list->count; i-- > 0;)
        if (strcmp(list->items[i].name, name) == 0)
            return &list->items[i];
    return NULL;
}

void vl_assignments_free(vl_assignments *list)
{
    for (size_t i = 0; i < list->count; i++) {
        free(list->items[i].name);
        free(list->items[i].place);
        vl_strings_free(&list->items[i].words);
    }
    free(list->items);
    *list = (vl_assignments){0};
}
