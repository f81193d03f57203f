/* What the objectives that learn from several answers to a prompt have in common. */
#pragma once

#include "shared/options/settings.h"

/* Fills in the defaults, and refuses the options that shape a loss over single answers. */
vl_status vl_feedback_settle(vl_settings *settings, vl_feedback_options defaults, vl_error *err);

/* Reads one weight for each of `count` things. An empty list makes them all 1. */
vl_status vl_weights_read(const vl_strings *list, const char *flag, size_t count, double *weights,
                          vl_error *err);
