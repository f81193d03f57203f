#include "train/objectives/objective.h"

#include "shared/options/catalog.h"

#include <string.h>

static const vl_objective *const objectives[VL_TASKS] = {&vl_sft_objective, &vl_classify_objective,
                                                         &vl_dpo_objective, &vl_grpo_objective};

const vl_objective *vl_objective_of_task(int task)
{
    const vl_objective *objective = objectives[task];
    VL_ASSERT(strcmp(objective->name, vl_tasks[task].name) == 0);
    return objective;
}

const vl_objective *vl_objective_of_model(const vl_model_config *config)
{
    return config->score_head.outputs ? &vl_classify_objective : &vl_sft_objective;
}

static vl_status check_loss(const vl_objective *objective, const char *name, vl_error *err)
{
    if (vl_alternative_index(objective->losses, name) >= 0)
        return VL_OK;
    for (int task = 0; task < VL_TASKS; task++)
        if (vl_alternative_index(objectives[task]->losses, name) >= 0)
            return vl_fail(err, VL_USAGE, "--loss_type %s is for --task %s; --task %s has %s", name,
                           objectives[task]->name, objective->name, objective->losses);
    return vl_fail(err, VL_USAGE, "--loss_type: '%s' is not one of %s", name, objective->losses);
}

static vl_status check_options(const vl_objective *objective, const vl_objective *other,
                               const vl_settings *settings, vl_error *err)
{
    for (size_t i = VL_COUNT(other->options); i-- > 0;) {
        const vl_option_group *group = other->options[i];
        const char *name =
            group && group != objective->options[i] ? vl_settings_first_given(settings, group) : NULL;
        if (name)
            return vl_fail(err, VL_USAGE, "--%s is not for --task %s; --task %s reads it", name,
                           objective->name, other->name);
    }
    return VL_OK;
}

vl_status vl_objective_settle(const vl_objective *objective, vl_settings *settings, vl_error *err)
{
    vl_strings *losses = &settings->tuning.loss_names;
    if (!losses->count)
        vl_strings_take(losses, vl_duplicate(objective->losses, strcspn(objective->losses, "|")));
    for (size_t i = 0; i < losses->count; i++)
        VL_TRY(check_loss(objective, losses->items[i], err));
    if (losses->count > 1 && !objective->sums_losses)
        return vl_fail(err, VL_USAGE, "--loss_type: --task %s takes one loss", objective->name);
    for (int task = 0; task < VL_TASKS; task++)
        VL_TRY(check_options(objective, objectives[task], settings, err));
    return objective->settle ? objective->settle(settings, err) : VL_OK;
}
