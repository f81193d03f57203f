/* The worst answers of an evaluation by the first of --metrics, with small copies of their pictures, for the
 * report. A list of them is a JSON array, worst first. */
#pragma once

#include "train/inference/answers.h"
#include "train/scores/score.h"

/* Adds the answer if it is among the worst so far. `grades` follow --metrics. */
void vl_examples_offer(json_t *worst, const vl_session *session, const vl_answered *answered,
                       const vl_grade *grades);
/* A new list of the worst of all ranks' lists. All ranks call it together. */
json_t *vl_examples_gather(const json_t *worst, vl_ranks *ranks);
