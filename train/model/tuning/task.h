/* From flags and data to what a model is made with. Call these before vl_model_create(). */
#pragma once

#include "shared/data/summary.h"
#include "shared/model/config.h"

/* Fills in the tuning options that others imply, and refuses those that contradict each other. */
vl_status vl_tuning_settle(vl_settings *settings, vl_error *err);

/* Sets `config->classifier` for the data's task, and refuses a loss or a stored head that does not fit. */
vl_status vl_task_adopt(vl_model_config *config, const vl_tuning_options *tuning, const vl_summary *summary,
                        vl_error *err);

/* The weights for a pack's address: one for each class, which the caller frees, or NULL if all are equal. */
vl_status vl_task_class_weights(const vl_tuning_options *tuning, const vl_summary *summary, double **weights,
                                vl_error *err);
