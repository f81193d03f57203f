/* Several flags can say the same thing. This leaves one field for each choice. */
#pragma once

#include "shared/options/settings.h"

/* vl_session_settle(), and the same for the options that only training has. Reads the --deepspeed file. */
vl_status vl_training_settle(vl_settings *settings, vl_error *err);
/* Once the session is open, since the task may have its own default rate. */
void vl_settle_rates(vl_settings *settings);
