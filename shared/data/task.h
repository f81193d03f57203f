/* What a task asks of the data. train/objectives/ has what it asks of the model. */
#pragma once

#include "shared/base/memory.h"

typedef struct {
    const char *name;
    /* The answers' tokens are labels. Otherwise a sample ends where its last answer would begin, and the
     * model gives one output there. */
    bool learns_answers;
    /* A record's "label" becomes its sample's target: the number of a class, or a value. */
    bool has_targets;
} vl_task;

enum { VL_TASKS = 2 };
extern const vl_task vl_tasks[VL_TASKS]; /* in the order of --task's choices, which summaries store */

/* For advice on data that has labels. */
const char *vl_task_with_targets(void);
