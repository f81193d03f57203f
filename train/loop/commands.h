/* The training command. */
#pragma once

#include "shared/options/settings.h"

vl_status vl_train_command(vl_settings *settings, vl_error *err);
vl_status vl_dry_run(vl_settings *settings, vl_error *err); /* what that does with --dry_run */
