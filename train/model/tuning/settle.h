#pragma once

#include "shared/options/settings.h"

/* Fills in the tuning options that others imply, and refuses those that contradict each other. */
vl_status vl_tuning_settle(vl_settings *settings, vl_error *err);
