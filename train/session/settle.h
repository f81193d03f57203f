/* Several flags can say the same thing. This leaves one field for each choice. */
#pragma once

#include "shared/options/settings.h"

/* Fills in the training and tuning options that others imply, reads the --deepspeed file, and refuses what
 * contradicts itself. */
vl_status vl_training_settle(vl_settings *settings, vl_error *err);
