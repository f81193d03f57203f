#include "shared/options/recipes/recipe.h"

#include "shared/base/log.h"
#include "shared/options/unknown.h"
#include "shared/options/value.h"

#include <stdlib.h>
#include <string.h>

static const vl_recipe *const recipes[] = {
    &vl_aguvis_recipe, &vl_streaming_vlm_recipe, &vl_qwen_vl_finetune_recipe, &vl_qwen_vl_cls_recipe,
    &vl_olmocr_recipe, &vl_mplug_owl_recipe,     &vl_llama_factory_recipe,    &vl_ms_swift_recipe,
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
        if (vl_alternative_index(table->from, name) >= 0)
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
    vl_status status =
        vl_is_known(&renamed)
            ? vl_settings_apply(settings, &renamed, err)
            : vl_fail(err, VL_USAGE, "%s: only a switch can be turned off; give this flag a value",
                      assignment->place);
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

/* Whether the name means something under this recipe that it does not mean without it. */
static bool takes(const vl_recipe *recipe, const vl_assignment *assignment)
{
    const char *name = switch_name(assignment);
    return look_up(recipe->aliases, name) || look_up(recipe->exports, name) ||
           look_up(recipe->limited, assignment->name) || vl_alternative_index(recipe->unused, name) >= 0 ||
           vl_alternative_index(recipe->own, assignment->name) >= 0;
}

static bool is_verb(const vl_recipe *recipe, const vl_assignment *assignment)
{
    return recipe->verbs && strcmp(assignment->name, VL_VERB) == 0;
}

/* Any spelling of a switch stands for true or false. */
static bool is_among(const char *values, const vl_assignment *assignment)
{
    vl_error ignored;
    const vl_option row = {assignment->name, VL_UNUSED, .choices = values};
    return assignment->words.count < 2 && vl_value_set(&row, NULL, &assignment->words, &ignored) == VL_OK;
}

/* One message names all unknown keys and all values that vltune cannot honour. */
static vl_status check_written(const vl_recipe *recipe, const vl_assignments *written, vl_error *err)
{
    vl_assignments unknown = {0};
    vl_buffer refused = {0};
    for (const vl_assignment *at = written->items; at < written->items + written->count; at++) {
        const char *values = is_verb(recipe, at) ? recipe->verbs : look_up(recipe->limited, at->name);
        if (values && at == vl_assignments_last(written, at->name) && !is_among(values, at))
            vl_buffer_printf(&refused, "%s%s: '%s' is not supported, only %s", refused.size ? "; " : "",
                             at->place, at->words.count ? at->words.items[0] : "true", values);
        if (!values && !takes(recipe, at) && !vl_is_known(at) && !recipe->tolerates_unknown)
            VL_PUSH(&unknown, *at);
    }
    vl_status status = unknown.count ? vl_refuse_unknown(&unknown, err) : VL_OK;
    if (refused.size)
        status = unknown.count ? vl_error_advise(err, "%s", refused.data)
                               : vl_fail(err, VL_USAGE, "%s", refused.data);
    vl_buffer_free(&refused);
    free(unknown.items);
    return status;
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
    if (vl_alternative_index(recipe->own, assignment->name) >= 0 ||
        look_up(recipe->limited, assignment->name) || is_verb(recipe, assignment))
        return VL_OK;
    if (vl_alternative_index(recipe->unused, name) < 0 && vl_is_known(assignment))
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
    VL_TRY(check_written(recipe, written, err));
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

void vl_recipe_spread_words(vl_assignments *flags)
{
    const vl_assignment *named = vl_assignments_last(flags, "recipe");
    const vl_recipe *recipe;
    vl_error ignored;
    if (!named || named->words.count < 2 || find_recipe(named->words.items[0], &recipe, &ignored) != VL_OK ||
        !recipe->verbs)
        return;
    vl_strings words = named->words, *left = &flags->items[named - flags->items].words;
    *left = (vl_strings){0};
    vl_strings_add(left, recipe->name);
    for (size_t i = 1; i < words.count; i++) {
        const char *word = words.items[i], *sign = strchr(word, '=');
        char *key = sign ? vl_duplicate(word, (size_t)(sign - word))
                         : vl_copy_text(strpbrk(word, "./") ? "config" : VL_VERB);
        char *place = sign ? vl_copy_text(key) : vl_format("--recipe %s", recipe->name);
        vl_strings_add(&vl_assignments_add(flags, key, place)->words, sign ? sign + 1 : word);
    }
    vl_strings_free(&words);
}

const char *vl_recipe_taking(const vl_assignments *unknown)
{
    const char *best = NULL;
    size_t most = (unknown->count - 1) / 2;
    for (size_t r = 0; r < VL_COUNT(recipes); r++) {
        size_t taken = 0;
        for (size_t i = 0; i < unknown->count; i++)
            taken += takes(recipes[r], &unknown->items[i]);
        best = taken > most ? recipes[r]->name : best;
        most = VL_MAX(most, taken);
    }
    return best;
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

const char *vl_recipe_word(const vl_assignments *written, const char *name)
{
    const vl_assignment *assignment = vl_assignments_last(written, name);
    return assignment && assignment->words.count ? assignment->words.items[0] : NULL;
}

bool vl_recipe_says(const vl_assignments *written, const char *name, const char *words)
{
    const char *word = vl_recipe_word(written, name);
    return word && vl_alternative_index(words, word) >= 0;
}
