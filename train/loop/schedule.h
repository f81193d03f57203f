/* The learning rate's schedule, with the values of transformers' get_scheduler(). */
#pragma once

#include "shared/options/groups/training.h"

typedef enum { VL_LINEAR_CURVE, VL_COSINE_CURVE, VL_ROOT_CURVE } vl_curve;

/* A value of --lr_scheduler_kwargs that was not given, and has no default, is NaN. */
typedef struct {
    vl_schedule_kind kind;
    double warmup_steps, total_steps;
    double cycles, power, timescale, first_share, last_share, stable_steps, decay_steps;
    vl_curve warmup_curve, decay_curve;
} vl_schedule;

vl_status vl_schedule_make(const vl_training_options *options, int64_t total_steps, vl_schedule *schedule,
                           vl_error *err);

/* The share of the highest rate that the step after `steps_done` takes. */
double vl_schedule_share(const vl_schedule *schedule, int64_t steps_done);
