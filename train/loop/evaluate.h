/* Evaluation: forward passes over a whole split, every sample once, with the same result on all ranks. */
#pragma once

#include "train/loop/session.h"

/* Gives an object of eval_loss and its kin. Records that fail when decoded join `skipped`, where the data's
 * policy allows it. All ranks call it together; a signal ends it with VL_STOPPED. */
vl_status vl_evaluate(vl_session *session, vl_split split, json_t *skipped, json_t **metrics, vl_error *err);
