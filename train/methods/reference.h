/* The starting model's log-probabilities of every pair, for a run whose weights will move away from it. They
 * are kept in the run's folder, so that a restart need not compute them again. */
#pragma once

#include "train/methods/method.h"
#include "train/objectives/dpo.h"

/* Gives two values for each record, which the caller frees; NaN where a record was not run. */
vl_status vl_reference_obtain(vl_session *session, const vl_method_start *start, double **values,
                              vl_error *err);

/* Goes through a pair's labels, and gives each one's part. Start from {pair}. */
typedef struct {
    const vl_sample *pair;
    int32_t token;
} vl_pair_cursor;

int vl_pair_next_part(vl_pair_cursor *at);
/* Its `reference` is NaN unless the pass had one. */
vl_pair_scores vl_pair_scores_of(const vl_sample *pair, const vl_labels *labels);
