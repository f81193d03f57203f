/* `vltune-prep serve` and `vltune-prep keygen`. */
#pragma once

#include "shared/options/settings.h"

/* Until SIGINT or SIGTERM; as a trainer's child, until the trainer ends. Prints its address once it serves.
 */
vl_status vl_serve_command(vl_settings *settings, vl_error *err);
vl_status vl_keygen_command(vl_settings *settings, vl_error *err);
