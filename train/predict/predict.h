/* The `predict` command: a line of JSON for each record, in the data's order, with the model's answer or
 * class. */
#pragma once

#include "shared/options/settings.h"

vl_status vl_predict_command(vl_settings *settings, vl_error *err);
