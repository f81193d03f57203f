/* Running a model without training it: the commands `eval` and `predict`, and what the training loop uses of
 * them. */
#pragma once

#include "train/methods/method.h"

/* Opens a frozen session, lends it to `use`, which loads it, and closes it. */
vl_status vl_infer(vl_settings *settings, vl_status (*use)(vl_session *session, vl_error *err),
                   vl_error *err);

/* Runs every sample of a split once, and gives all ranks the same object of eval_loss and its kin. Records
 * that fail when decoded join `skipped`, where the data's policy allows it. All ranks call it together; a
 * signal ends it with VL_STOPPED. `review` is what the report shows of the answers, or NULL without
 * --metrics. Of `when`, only the run's step, total steps and epochs are read. */
vl_status vl_evaluate(vl_method *method, vl_split split, vl_method_step when, json_t *skipped,
                      json_t **metrics, json_t **review, vl_error *err);
json_t *vl_empty_metrics(const vl_method *method); /* for its keys, without the counts and times */

/* Prints that object. */
vl_status vl_eval_command(vl_settings *settings, vl_error *err);
/* Writes a line of JSON for each answer, in the data's order, or prints the answer to --prompt. */
vl_status vl_predict_command(vl_settings *settings, vl_error *err);
