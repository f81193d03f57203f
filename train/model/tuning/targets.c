#include "train/model/tuning/targets.h"

#include <stdlib.h>
#include <string.h>

static const char all_linear[] = "all-linear"; /* the experts, and every linear layer but the output layer */

static bool is_convolution(const vl_module *module)
{
    return module->linear && module->weight->pieces[module->piece].axes > 2;
}

static bool is_adaptable(const vl_module *module)
{
    return (module->linear || module->embedding || module->stack) && !is_convolution(module);
}

static vl_status match_adaptable(const vl_inventory *inventory, const char *target, bool *matches,
                                 vl_error *err)
{
    bool linear = strcmp(target, all_linear) == 0, all = strcmp(target, "all") == 0;
    VL_TRY(vl_match_modules(inventory, "lora_target_modules", target, matches, err));
    size_t matched = 0;
    for (size_t i = 0; i < inventory->modules.count; i++)
        matched += matches[i];
    for (size_t i = 0; i < inventory->modules.count; i++) {
        const vl_module *module = &inventory->modules.items[i];
        if (is_convolution(module)) /* the patch embedding, which only a target of its own reaches */
            matches[i] = matches[i] && matched == 1;
        else if (linear)
            matches[i] = vl_is_projection(module) || (module->linear && vl_is_visual(module));
        else
            matches[i] = (all || matches[i]) && is_adaptable(module);
    }
    return VL_OK;
}

static vl_status refuse_target(const vl_inventory *inventory, const char *target, vl_error *err)
{
    vl_strings names = {0};
    for (size_t i = 0; i < inventory->modules.count; i++) {
        const vl_module *module = &inventory->modules.items[i];
        const char *end = module->name + strlen(module->layer->name);
        if (*end != '.') {
            end = strrchr(module->name, '.');
            end = end ? end : module->name;
        }
        if (is_adaptable(module) && vl_strings_find(&names, end + (*end == '.')) < 0)
            vl_strings_add(&names, end + (*end == '.'));
    }
    char *list = vl_strings_join(&names, ", ");
    vl_error_set(err, VL_USAGE,
                 "--lora_target_modules: '%s' matches no linear layer or embedding; this model has %s",
                 target, list);
    free(list);
    vl_strings_free(&names);
    return VL_USAGE;
}

/* A target that the decoder has too, such as gate_proj, reaches the tower only with --vision_lora. */
static vl_status add_target(const vl_inventory *inventory, const char *target, bool reaches_tower,
                            bool *targets, vl_error *err)
{
    bool *matches = vl_allocate(inventory->modules.count, sizeof *matches);
    bool any = false, in_decoder = false;
    vl_status status = match_adaptable(inventory, target, matches, err);
    for (size_t i = 0; i < inventory->modules.count; i++) {
        any |= matches[i];
        in_decoder |= matches[i] && !vl_is_visual(&inventory->modules.items[i]);
    }
    for (size_t i = 0; i < inventory->modules.count; i++)
        targets[i] |=
            matches[i] && (reaches_tower || !in_decoder || !vl_is_visual(&inventory->modules.items[i]));
    free(matches);
    return status == VL_OK && !any ? refuse_target(inventory, target, err) : status;
}

static bool is_excluded(const vl_module *module, const vl_strings *excluded)
{
    for (size_t i = 0; i < excluded->count; i++)
        if (strstr(module->name, excluded->items[i]))
            return true;
    return false;
}

vl_status vl_find_targets(const vl_inventory *inventory, const vl_tuning_options *tuning, bool *targets,
                          vl_error *err)
{
    const vl_strings *named = &tuning->lora_target_modules;
    bool reaches_tower = tuning->vision_lora || tuning->lora_anywhere;
    if (named->count == 0)
        VL_TRY(add_target(inventory, all_linear, reaches_tower, targets, err));
    for (size_t i = 0; i < named->count; i++)
        VL_TRY(add_target(inventory, named->items[i], reaches_tower, targets, err));

    int64_t count = 0, visual = 0;
    for (size_t i = inventory->modules.count; i-- > 0;) {
        const vl_module *module = &inventory->modules.items[i];
        bool enough = tuning->num_lora_modules > 0 && count == tuning->num_lora_modules;
        targets[i] = targets[i] && !enough && !is_excluded(module, &tuning->lora_exclude_modules);
        count += targets[i];
        visual += targets[i] && vl_is_visual(module);
    }
    if (count == 0)
        return vl_fail(err, VL_USAGE, "--lora_exclude_modules leaves no module to adapt");
    if (tuning->vision_lora && visual == 0)
        return vl_fail(err, VL_USAGE,
                       "--vision_lora is given, but no module of the tower is among the adapters' targets; "
                       "see --lora_target_modules, --lora_exclude_modules and --num_lora_modules");
    return VL_OK;
}
