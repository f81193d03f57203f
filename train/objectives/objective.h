/* An objective is what a task asks of the model: a head with its loss, and the metrics of its outcomes. To
 * add one, write its file here, list it in objectives.c, and give its task a row in shared/data/task.c. */
#pragma once

#include "shared/data/summary.h"
#include "train/model/plan.h"

typedef struct {
    const char *name; /* of its task */
    const vl_head_kind *head;
    const char *losses; /* the choices of --loss_type, as "default|other" */
    bool sums_losses;   /* so that several may be named */
    /* Fits `config` to the data, and refuses options or a stored head that do not suit it. */
    vl_status (*adopt)(vl_model_config *config, const vl_tuning_options *tuning, const vl_summary *summary,
                       vl_error *err);

    /* The rest may be NULL. */
    const vl_option_group *options[2]; /* which objectives that do not list them refuse */
    /* Fills in the task's own defaults. Only the data tells the task, so this comes after all other settling.
     */
    vl_status (*settle)(vl_settings *settings, vl_error *err);
    /* Makes a request for the data's samples into one for the groups that the model will see. */
    void (*plan_groups)(const vl_settings *settings, const vl_summary *summary, vl_plan_request *request);
    /* For a pack's address: a weight for each class, which the caller frees, or NULL if all are equal. */
    vl_status (*weigh_classes)(const vl_tuning_options *tuning, const vl_summary *summary, double **weights,
                               vl_error *err);

    /* Metrics beside the loss, from sums that add up over samples and ranks. */
    size_t (*count_sums)(const vl_summary *summary);
    void (*tally)(const vl_summary *summary, double target, const vl_outcome *outcome, double *sums);
    void (*add_metrics)(const vl_summary *summary, const double *sums, double samples, json_t *metrics);

    /* A prediction or a target, as `predict` prints it. Without this, `predict` generates text. */
    json_t *(*show)(const vl_summary *summary, double value);
    const char *head_name; /* for messages, if a model may lack the head */
} vl_objective;

extern const vl_objective vl_sft_objective, vl_classify_objective, vl_dpo_objective, vl_grpo_objective;

const vl_objective *vl_objective_of_task(int task);
/* Where there is no data: the one whose head the model has. */
const vl_objective *vl_objective_of_model(const vl_model_config *config);

/* Refuses the losses and options of other objectives, and then lets this one settle. */
vl_status vl_objective_settle(const vl_objective *objective, vl_settings *settings, vl_error *err);

/* `adopt` for any objective with the language head. */
vl_status vl_adopt_language_model(vl_model_config *config, const vl_tuning_options *tuning,
                                  const vl_summary *summary, vl_error *err);
