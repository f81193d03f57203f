/* The commands that run the training loop, or a part of it. */
#pragma once

#include "shared/options/settings.h"

vl_status vl_train_command(vl_settings *settings, vl_error *err);
vl_status vl_dry_run(vl_settings *settings, vl_error *err); /* what that does with --dry_run */
/* Prints the loss and the metrics as JSON: of the evaluation data if there is any, and else of all data. */
vl_status vl_eval_command(vl_settings *settings, vl_error *err);
