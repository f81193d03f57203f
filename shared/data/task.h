/* What a task asks of the data. train/objectives/ has what it asks of the model. */
#pragma once

#include "shared/options/groups/data.h"

typedef struct {
    const char *name;
    /* The answers' tokens are labels. Otherwise a sample ends where its last answer would begin, and the
     * model gives one output there. */
    bool learns_answers;
    /* A record's "label" becomes its sample's target: the number of a class, or a value. */
    bool has_targets;
    /* A record has a chosen and a rejected answer, and its sample is a group of the two, in that order. */
    bool has_pairs;
    /* A sample is only a prompt, which the trainer answers. The record's own answer is a reference. */
    bool rolls_out;
} vl_task;

enum { VL_TASKS = 4 };
extern const vl_task vl_tasks[VL_TASKS]; /* in the order of --task's choices, which summaries store */

/* For advice on data that has labels. */
const char *vl_task_with_targets(void);

static inline bool vl_answers_are_optional(const vl_data_options *options)
{
    return options->answers_optional || vl_tasks[options->task].rolls_out;
}
