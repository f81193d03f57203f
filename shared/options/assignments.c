#include "shared/options/assignments.h"

#include "shared/files/yaml.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* Takes over `name` and `place`. */
static vl_assignment *add(vl_assignments *list, char *name, char *place)
{
    for (char *dash = strchr(name, '-'); dash; dash = strchr(dash, '-'))
        *dash = '_';
    VL_PUSH(list, (vl_assignment){.name = name, .place = place});
    return &list->items[list->count - 1];
}

vl_status vl_assignments_from_flags(vl_assignments *list, int count, char *const *arguments, vl_error *err)
{
    vl_assignment *open = NULL;
    for (int i = 0; i < count; i++) {
        const char *word = arguments[i];
        if (vl_starts_with(word, "--")) {
            size_t size = strcspn(word, "=");
            open = add(list, vl_duplicate(word + 2, size - 2), vl_duplicate(word, size));
            if (word[size])
                vl_strings_add(&open->words, word + size + 1);
        } else if (word[0] == '-' && islower((unsigned char)word[1]) && !word[2]) {
            open = add(list, vl_copy_text(word + 1), vl_copy_text(word));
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

static void add_map(vl_assignments *list, const char *path, const char *prefix, json_t *map)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (map, key, value) {
        char *name = vl_format("%s%s%s", prefix, *prefix ? "." : "", key);
        if (json_is_object(value)) {
            add_map(list, path, name, value);
        } else if (!json_is_null(value)) {
            vl_assignment *added = add(list, vl_copy_text(name), vl_format("%s: %s", path, name));
            vl_strings_take(&added->words,
                            json_is_array(value) ? list_word(value) : vl_copy_text(json_string_value(value)));
        }
        free(name);
    }
}

vl_status vl_assignments_from_file(vl_assignments *list, const char *path, vl_error *err)
{
    json_t *map = NULL;
    VL_TRY(vl_yaml_read(path, &map, err));
    add_map(list, path, "", map);
    json_decref(map);
    return VL_OK;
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
