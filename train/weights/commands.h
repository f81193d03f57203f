/* The commands that work on model files alone, without a device. */
#pragma once

#include "shared/options/settings.h"

/* `init --preset NAME --output_dir D`: a checkpoint with random weights and a working tokenizer. */
vl_status vl_init_command(vl_settings *settings, vl_error *err);

/* `merge --model_name_or_path M --adapter A --output_dir D`: folds an adapter into its model. */
vl_status vl_merge_command(vl_settings *settings, vl_error *err);
