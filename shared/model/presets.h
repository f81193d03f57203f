/* The published models' sizes, and a tiny model of each family, without their files. */
#pragma once

#include "shared/model/config.h"

/* `name` is such as "qwen2-vl-2b" or "qwen3-vl-tiny"; the error for any other lists them all. */
vl_status vl_preset_config(const char *name, vl_model_config *config, vl_error *err);
