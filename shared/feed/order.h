/* The order in which the flags ask for training samples. */
#pragma once

#include "shared/data/pack.h"
#include "shared/options/settings.h"

/* Makes --train_sampling_strategy say what --shuffle and --group_by_length do, or refuses a contradiction. */
vl_status vl_settle_order(vl_settings *settings, vl_error *err);
vl_ordering vl_training_ordering(const vl_training_options *options); /* once it is settled */
