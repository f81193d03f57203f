#include "shared/data/task.h"

const vl_task vl_tasks[VL_TASKS] = {
    {"sft", .learns_answers = true},
    {"classify", .has_targets = true},
    {"dpo", .learns_answers = true, .has_pairs = true},
    {"grpo", .learns_answers = true, .rolls_out = true},
};

const char *vl_task_with_targets(void)
{
    const vl_task *task = vl_tasks;
    while (!task->has_targets)
        task++;
    return task->name;
}
