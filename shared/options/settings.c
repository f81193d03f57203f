#include "shared/options/settings.h"

#include "shared/base/log.h"
#include "shared/options/reading/assignments.h"
#include "shared/options/reading/catalog.h"
#include "shared/options/reading/merged.h"
#include "shared/options/reading/value.h"
#include "shared/options/recipes/recipe.h"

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
    vl_strings_free(&settings->chosen);
    free(settings->merged);
    *settings = (vl_settings){0};
}

bool vl_settings_given(const vl_settings *settings, const char *name)
{
    return vl_strings_find(&settings->given, name) >= 0;
}

bool vl_settings_chosen(const vl_settings *settings, const char *name)
{
    return vl_strings_find(&settings->chosen, name) >= 0;
}

static void mark_given(vl_settings *settings, const vl_option *row, bool by_user)
{
    if (!vl_settings_given(settings, row->name))
        vl_strings_add(&settings->given, row->name);
    if (by_user && !vl_settings_chosen(settings, row->name))
        vl_strings_add(&settings->chosen, row->name);
}

static vl_status set_named(vl_settings *settings, const char *name, const char *value, bool by_user,
                           vl_error *err)
{
    vl_catalog_entry entry = vl_catalog_find(name);
    VL_ASSERT(entry.row);
    if (set_word(settings, entry, value, err) != VL_OK)
        return vl_error_locate(err, "--%s", name);
    mark_given(settings, entry.row, by_user);
    return VL_OK;
}

vl_status vl_settings_set(vl_settings *settings, const char *name, const char *value, vl_error *err)
{
    return set_named(settings, name, value, true, err);
}

vl_status vl_settings_presume(vl_settings *settings, const char *name, const char *value, vl_error *err)
{
    return vl_settings_chosen(settings, name) ? VL_OK : set_named(settings, name, value, false, err);
}

vl_status vl_settings_apply(vl_settings *settings, const vl_assignment *assignment, vl_error *err)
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
    mark_given(settings, entry.row, true);
    return VL_OK;
}

static vl_status apply_all(vl_settings *settings, const vl_assignments *list, vl_error *err)
{
    for (size_t i = 0; i < list->count; i++)
        VL_TRY(vl_settings_apply(settings, &list->items[i], err));
    return VL_OK;
}

/* The file's assignments, and then the flags'. */
static vl_status read_written(vl_assignments *written, int count, char *const *arguments, vl_error *err)
{
    vl_assignments flags = {0};
    vl_status status = vl_assignments_from_flags(&flags, count, arguments, err);
    const vl_assignment *config = vl_assignments_last(&flags, "config");
    config = config ? config : vl_assignments_last(&flags, "c");
    if (status == VL_OK && config && config->words.count == 1)
        status = vl_assignments_from_file(written, config->words.items[0], err);
    size_t from_file = written->count;
    for (size_t i = 0; i < flags.count; i++)
        VL_PUSH(written, flags.items[i]);
    free(flags.items);
    return status == VL_OK ? vl_merged_resolve(written, from_file, err) : status;
}

vl_status vl_settings_parse(vl_settings *settings, int count, char *const *arguments, vl_error *err)
{
    vl_assignments written = {0};
    vl_status status = read_written(&written, count, arguments, err);
    const vl_assignment *recipe = vl_assignments_last(&written, "recipe");
    if (status == VL_OK)
        status = recipe && recipe->words.count == 1
                     ? vl_recipe_apply(recipe->words.items[0], &written, settings, err)
                     : apply_all(settings, &written, err);
    free(settings->merged);
    settings->merged = vl_merged_yaml(&written);
    vl_assignments_free(&written);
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

static bool passes(const vl_option *row, vl_option_filter filter)
{
    return filter == VL_EVERY_OPTION ||
           (filter == VL_CHANGING_RESULTS ? row->changes_results : row->paces_ranks);
}

json_t *vl_settings_to_json(const vl_settings *settings, vl_option_groups groups, vl_option_filter filter)
{
    json_t *values = json_object();
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
        if (has_value_in(entry, groups) && passes(entry.row, filter))
            json_object_set_new(values, entry.row->name,
                                vl_value_to_json(entry.row, vl_catalog_field(settings, entry)));
    return values;
}
