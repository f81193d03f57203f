#include "train/objectives/objective.h"

#include <string.h>

static const vl_objective *const objectives[VL_TASKS] = {&vl_sft_objective, &vl_classify_objective};

const vl_objective *vl_objective_of_data(const vl_summary *summary)
{
    const vl_objective *objective = objectives[summary->task];
    VL_ASSERT(strcmp(objective->name, vl_tasks[summary->task].name) == 0);
    return objective;
}

const vl_objective *vl_objective_of_model(const vl_model_config *config)
{
    return config->score_head.outputs ? &vl_classify_objective : &vl_sft_objective;
}
