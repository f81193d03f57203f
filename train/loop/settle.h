/* Several flags can say the same thing. This leaves one field for each choice. */
#pragma once

#include "train/session/session.h"

/* vl_session_settle(), and the same for the options that only training has. Reads the --deepspeed file. */
vl_status vl_training_settle(vl_settings *settings, vl_error *err);
/* Once the session is open, since the task may have its own default rate. */
void vl_settle_rates(vl_settings *settings);
/* Likewise for --global_batch_size and --batch_row_tokens, which need the ranks and the data. */
void vl_settle_batch(const vl_session *session);
