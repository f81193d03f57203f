/* What the trainer tells the user before the first step. */
#pragma once

#include "train/model/plan.h"

void vl_report_model(const char *name, const vl_model_config *config, const vl_parameters *parameters);
void vl_report_batch(const vl_training_options *options, int ranks);
void vl_report_plan(const vl_memory_plan *plan, const char *device);
/* What a rank sends, and receives too, in a step of `passes`, with ring collectives. */
void vl_report_traffic(const vl_memory_plan *plan, const vl_parameters *parameters, int64_t passes);
