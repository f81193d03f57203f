#include "shared/options/settings.h"

#include "shared/base/log.h"
#include "shared/options/catalog.h"
#include "shared/options/unknown.h"
#include "shared/options/value.h"

#include <stdlib.h>
#include <string.h>

static vl_status set_word(vl_settings *settings, vl_catalog_entry entry, const char *word, vl_error *err)
{
    const vl_strings words = {.items = (char **)&word, .count = 1};
    return vl_value_set(entry.row, vl_catalog_field(settings, entry), &words, err);
}

static void set_default(vl_settings *settings, vl_catalog_entry entry)
{
    vl_error err;
    if (entry.row->fallback && set_word(settings, entry, entry.row->fallback, &err) != VL_OK)
        vl_panic(entry.row->name, 0, err.message);
}

void vl_settings_init(vl_settings *settings)
{
    *settings = (vl_settings){0};
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
        set_default(settings, entry);
}

void vl_settings_unset(vl_settings *settings, vl_option_id option)
{
    vl_catalog_entry entry = vl_catalog_of(option);
    vl_value_free(entry.row, vl_catalog_field(settings, entry));
    set_default(settings, entry);
    settings->origins[entry.index] = VL_UNSET;
}

void vl_settings_free(vl_settings *settings)
{
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
        vl_value_free(entry.row, vl_catalog_field(settings, entry));
    free(settings->merged);
    *settings = (vl_settings){0};
}

const char *vl_option_name(vl_option_id option)
{
    return vl_catalog_of(option).row->name;
}

vl_option_origin vl_settings_origin(const vl_settings *settings, vl_option_id option)
{
    return settings->origins[vl_catalog_of(option).index];
}

bool vl_settings_typed(const vl_settings *settings, vl_option_id option)
{
    return settings->typed[vl_catalog_of(option).index];
}

const char *vl_settings_first_given(const vl_settings *settings, const vl_option_group *group)
{
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++)
        if (entry.home->group == group && entry.row->type != VL_UNUSED && settings->origins[i])
            return entry.row->name;
    return NULL;
}

bool vl_settings_chosen(const vl_settings *settings, const char *name)
{
    vl_catalog_entry entry = vl_catalog_find(name);
    return entry.row && settings->origins[entry.index] == VL_BY_USER;
}

vl_status vl_settings_fill(vl_settings *settings, vl_option_id option, const char *value, vl_error *err)
{
    return set_word(settings, vl_catalog_of(option), value, err);
}

static vl_status set_named(vl_settings *settings, const char *name, const char *value,
                           vl_option_origin origin, vl_error *err)
{
    vl_catalog_entry entry = vl_catalog_find(name);
    VL_ASSERT(entry.row);
    if (settings->origins[entry.index] > origin)
        return VL_OK;
    settings->origins[entry.index] = origin;
    return set_word(settings, entry, value, err) == VL_OK ? VL_OK : vl_error_locate(err, "--%s", name);
}

vl_status vl_settings_set(vl_settings *settings, const char *name, const char *value, vl_error *err)
{
    return set_named(settings, name, value, VL_BY_USER, err);
}

vl_status vl_settings_presume(vl_settings *settings, const char *name, const char *value, vl_error *err)
{
    return set_named(settings, name, value, VL_PRESET, err);
}

vl_status vl_settings_check_needs(const vl_settings *settings, vl_error *err)
{
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++) {
        vl_pair needs = entry.home->group->needs;
        if (!needs.from || !settings->origins[i])
            continue;
        const char *value = *(char **)vl_catalog_field(settings, vl_catalog_find(needs.from));
        if (!value || strcmp(value, needs.to) != 0)
            return vl_fail(err, VL_USAGE, "--%s needs --%s %s", entry.row->name, needs.from, needs.to);
    }
    return VL_OK;
}

vl_status vl_settings_apply(vl_settings *settings, const vl_assignment *assignment, vl_error *err)
{
    const char *name = assignment->name;
    vl_catalog_entry entry = vl_catalog_find(name);
    VL_ASSERT(vl_is_known(assignment));
    if (!entry.row)
        return vl_settings_set(settings, name + strlen("no_"), "false", err);
    if (vl_value_set(entry.row, vl_catalog_field(settings, entry), &assignment->words, err) != VL_OK)
        return vl_error_locate(err, "%s", assignment->place);
    if (entry.row->type == VL_UNUSED)
        vl_log("note: %s has no effect here. %s", assignment->place, entry.row->help);
    settings->origins[entry.index] = VL_BY_USER;
    settings->typed[entry.index] = assignment->place[0] == '-';
    return VL_OK;
}

/* The word that sets the option to its present value. */
static char *value_word(const vl_option *row, const void *field)
{
    if (vl_option_is_list(row))
        return vl_list_literal(field);
    if (vl_option_is_text(row))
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

void vl_settings_to_flags(const vl_settings *settings, vl_option_groups groups, vl_option_origin least,
                          vl_strings *flags)
{
    vl_catalog_entry entry;
    for (size_t i = 0; (entry = vl_catalog_at(i)).row; i++) {
        if (!has_value_in(entry, groups) || settings->origins[i] < least)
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
