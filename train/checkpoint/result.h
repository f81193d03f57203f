/* Which model `eval` and `predict` mean. */
#pragma once

#include "shared/options/settings.h"

/* With a run's own flags, they mean what it left in --output_dir, unless the command line names another
 * model. An adapter may be given as the model, and brings its base. Sets the model's options to that, and
 * says so. */
vl_status vl_find_tuned_model(vl_settings *settings, vl_error *err);
