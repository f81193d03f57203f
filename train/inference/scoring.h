/* --metrics: the scores of a split's generated answers. */
#pragma once

#include "train/session/session.h"

/* Adds eval_NAME to `metrics` for each of --metrics, with the same bits on every rank and for any number of
 * ranks. `review` gets what the report shows of the answers. All ranks call it
 * together. Samples with a fault are passed over. */
vl_status vl_score_split(vl_session *session, vl_split split, json_t *metrics, json_t **review,
                         vl_error *err);
