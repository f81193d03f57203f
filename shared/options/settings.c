#include "shared/options/settings.h"

#include "shared/base/log.h"
#include "shared/options/reading/assignments.h"
#include "shared/options/reading/catalog.h"
#include "shared/options/reading/value.h"

#include <stdlib.h>
#include <string.h>

static vl_status set_word(vl_settings *settings, vl_catalog_entry entry, const char *word, vl_error *err)
{
    const vl_strings words = {.items = (char **)&word, .count = 1};
    return vl_value_set(entry.row, vl_catalog_field(settings, entry), &words, err);
}

void vl_settings_init(vl_settings *settings)
{
    *settings = (vl_settings){0};
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++) {
        vl_error err;
        if (entry.row->fallback && set_word(settings, entry, entry.row->fallback, &err) != VL_OK)
            vl_panic(entry.row->name, 0, err.message);
    }
}

void vl_settings_free(vl_settings *settings)
{
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
        vl_value_free(entry.row, vl_catalog_field(settings, entry));
    vl_strings_free(&settings->given);
    *settings = (vl_settings){0};
}

bool vl_settings_given(const vl_settings *settings, const char *name)
{
    return vl_strings_find(&settings->given, name) >= 0;
}

static void mark_given(vl_settings *settings, const vl_option *row)
{
    if (!vl_settings_given(settings, row->name))
        vl_strings_add(&settings->given, row->name);
}

vl_status vl_settings_set(vl_settings *settings, const char *name, const char *value, vl_error *err)
{
    vl_catalog_entry entry = vl_catalog_find(name);
    VL_ASSERT(entry.row);
    if (set_word(settings, entry, value, err) != VL_OK)
        return vl_error_locate(err, "--%s", name);
    mark_given(settings, entry.row);
    return VL_OK;
}

static vl_status apply(vl_settings *settings, const vl_assignment *assignment, vl_error *err)
{
    const char *name = assignment->name;
    vl_catalog_entry entry = vl_catalog_find(name);
    if (!entry.row && vl_starts_with(name, "no_") && assignment->words.count == 0) {
        const vl_option *negated = vl_catalog_find(name + 3).row;
        if (negated && (negated->type == VL_SWITCH || negated->type == VL_UNUSED))
            return vl_settings_set(settings, negated->name, "false", err);
    }
    if (!entry.row)
        return vl_fail(err, VL_USAGE, "%s: unknown option; the nearest is --%s", assignment->place,
                       vl_catalog_nearest(name));
    if (vl_value_set(entry.row, vl_catalog_field(settings, entry), &assignment->words, err) != VL_OK)
        return vl_error_locate(err, "%s", assignment->place);
    if (entry.row->type == VL_UNUSED)
        vl_log("note: %s has no effect here%s%s", assignment->place, entry.row->help ? ". " : "",
               entry.row->help ? entry.row->help : "");
    mark_given(settings, entry.row);
    return VL_OK;
}

static vl_status apply_all(vl_settings *settings, const vl_assignments *list, vl_error *err)
{
    for (size_t i = 0; i < list->count; i++)
        VL_TRY(apply(settings, &list->items[i], err));
    return VL_OK;
}

vl_status vl_settings_parse(vl_settings *settings, int count, char *const *arguments, vl_error *err)
{
    vl_assignments flags = {0}, file = {0};
    vl_status status = vl_assignments_from_flags(&flags, count, arguments, err);
    const vl_assignment *config = vl_assignments_last(&flags, "config");
    if (status == VL_OK && config && config->words.count == 1)
        status = vl_assignments_from_file(&file, config->words.items[0], err);
    if (status == VL_OK)
        status = apply_all(settings, &file, err);
    if (status == VL_OK)
        status = apply_all(settings, &flags, err);
    vl_assignments_free(&file);
    vl_assignments_free(&flags);
    return status;
}

/* The word that sets the option to its present value. */
static char *value_word(const vl_option *row, const void *field)
{
    if (row->type == VL_LIST || row->type == VL_PATHS)
        return vl_list_literal(field);
    if (row->type == VL_TEXT)
        return vl_copy_text(*(char *const *)field ? *(char *const *)field : "");
    json_t *value = vl_value_to_json(row, field);
    char *word =
        json_is_string(value) ? vl_copy_text(json_string_value(value)) : json_dumps(value, JSON_ENCODE_ANY);
    json_decref(value);
    return word;
}

static bool has_value_in(vl_catalog_entry entry, vl_option_groups groups)
{
    return (entry.home->bit & groups) && entry.row->type != VL_UNUSED && !entry.row->secret;
}

void vl_settings_to_flags(const vl_settings *settings, vl_option_groups groups, vl_strings *flags)
{
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++) {
        if (!has_value_in(entry, groups) || !vl_settings_given(settings, entry.row->name))
            continue;
        char *word = value_word(entry.row, vl_catalog_field(settings, entry));
        vl_strings_take(flags, vl_format("--%s=%s", entry.row->name, word));
        free(word);
    }
}

json_t *vl_settings_to_json(const vl_settings *settings, vl_option_groups groups, bool changing_results)
{
    json_t *values = json_object();
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
        if (has_value_in(entry, groups) && (entry.row->changes_results || !changing_results))
            json_object_set_new(values, entry.row->name,
                                vl_value_to_json(entry.row, vl_catalog_field(settings, entry)));
    return values;
}
