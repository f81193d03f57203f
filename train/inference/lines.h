/* What `predict` writes for one sample, in the form that --output_format names: a JSON array of lines. */
#pragma once

#include "train/inference/answers.h"

/* For generated answers, and for a sample with a fault. */
json_t *vl_lines_of_answers(const vl_session *session, const vl_answered *answered);
/* For an objective that predicts one value. */
json_t *vl_lines_of_value(const vl_session *session, const vl_answered *answered, double prediction);
