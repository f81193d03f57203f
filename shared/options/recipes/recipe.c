#include "shared/options/recipes/recipe.h"

#include "shared/base/log.h"
#include "shared/options/value.h"

#include <stdlib.h>
#include <string.h>

static const vl_recipe *const recipes[] = {
    &vl_aguvis_recipe,      &vl_streaming_vlm_recipe, &vl_qwen_vl_finetune_recipe,
    &vl_qwen_vl_cls_recipe, &vl_olmocr_recipe,        &vl_mplug_owl_recipe,
};

static vl_status find_recipe(const char *name, const vl_recipe **out, vl_error *err)
{
    for (size_t i = 0; i < VL_COUNT(recipes); i++) {
        *out = recipes[i];
        if (strcmp(name, recipes[i]->name) == 0)
            return VL_OK;
    }
    vl_buffer names = {0};
    for (size_t i = 0; i < VL_COUNT(recipes); i++)
        vl_buffer_printf(&names, "%s%s", i ? "|" : "", recipes[i]->name);
    vl_error_set(err, VL_USAGE, "--recipe: '%s' is not one of %s", name, names.data);
    vl_buffer_free(&names);
    return VL_USAGE;
}

static const char *look_up(const vl_pair *table, const char *name)
{
    for (; table && table->from; table++)
        if (strcmp(table->from, name) == 0)
            return table->to;
    return NULL;
}

static vl_status start_from(const vl_recipe *recipe, vl_settings *settings, vl_error *err)
{
    VL_TRY(vl_settings_set(settings, "data_format", recipe->data_format, err));
    for (const vl_pair *row = recipe->defaults; row->from; row++)
        VL_TRY(vl_settings_presume(settings, row->from, row->to, err));
    for (const vl_pair *row = recipe->variables; row && row->from; row++) {
        const char *value = getenv(row->from);
        if (value && *value && vl_settings_set(settings, row->to, value, err) != VL_OK)
            return vl_error_locate(err, "$%s", row->from);
    }
    return VL_OK;
}

/* The name without the "no_" that turns a switch off. */
static const char *switch_name(const vl_assignment *assignment)
{
    bool negated = vl_starts_with(assignment->name, "no_") && !assignment->words.count;
    return negated ? assignment->name + strlen("no_") : assignment->name;
}

static vl_status apply_alias(vl_settings *settings, const vl_assignment *assignment, const char *option,
                             vl_error *err)
{
    vl_assignment renamed = *assignment;
    renamed.name = vl_format("%s%s", switch_name(assignment) == assignment->name ? "" : "no_", option);
    vl_status status = vl_settings_apply(settings, &renamed, err);
    free(renamed.name);
    return status;
}

static vl_status export_variable(const vl_assignment *assignment, const char *variable, vl_error *err)
{
    if (assignment->words.count != 1)
        return vl_fail(err, VL_USAGE, "%s: takes one value", assignment->place);
    setenv(variable, assignment->words.items[0], 1);
    return VL_OK;
}

static vl_status apply(const vl_recipe *recipe, const vl_assignment *assignment, vl_settings *settings,
                       vl_strings *unused, vl_error *err)
{
    const char *name = switch_name(assignment), *option = look_up(recipe->aliases, name),
               *variable = look_up(recipe->exports, name);
    if (option)
        return apply_alias(settings, assignment, option, err);
    if (variable)
        return export_variable(assignment, variable, err);
    if (vl_alternative_index(recipe->own, assignment->name) >= 0)
        return VL_OK;
    bool known = vl_catalog_find(name).row || vl_catalog_find(assignment->name).row;
    if (vl_alternative_index(recipe->unused, name) < 0 && (known || !recipe->tolerates_unknown))
        return vl_settings_apply(settings, assignment, err);
    if (vl_strings_find(unused, assignment->name) < 0)
        vl_strings_add(unused, assignment->name);
    return VL_OK;
}

vl_status vl_recipe_apply(const char *name, const vl_assignments *written, vl_settings *settings,
                          vl_error *err)
{
    const vl_recipe *recipe = NULL;
    VL_TRY(find_recipe(name, &recipe, err));
    VL_TRY(start_from(recipe, settings, err));
    vl_strings unused = {0};
    vl_status status = VL_OK;
    for (size_t i = 0; i < written->count && status == VL_OK; i++)
        status = apply(recipe, &written->items[i], settings, &unused, err);
    if (status == VL_OK && unused.count) {
        char *names = vl_strings_join(&unused, ", ");
        vl_log("note: with --recipe %s, these have no effect: %s", name, names);
        free(names);
    }
    vl_strings_free(&unused);
    return status == VL_OK && recipe->derive ? recipe->derive(settings, written, err) : status;
}

vl_status vl_recipe_derive(vl_settings *settings, const char *name, vl_error *err, const char *format, ...)
{
    if (vl_settings_chosen(settings, name))
        return VL_OK;
    vl_buffer value = {0};
    va_list arguments;
    va_start(arguments, format);
    vl_buffer_vprintf(&value, format, arguments);
    va_end(arguments);
    vl_status status = vl_settings_set(settings, name, value.data, err);
    vl_buffer_free(&value);
    return status;
}

vl_status vl_recipe_read(const vl_assignments *written, const char *name, vl_option_type type, void *field,
                         vl_error *err)
{
    const vl_assignment *assignment = vl_assignments_last(written, name);
    if (assignment && vl_value_set(&(vl_option){name, type}, field, &assignment->words, err) != VL_OK)
        return vl_error_locate(err, "%s", assignment->place);
    return VL_OK;
}
