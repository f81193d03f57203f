/* A sample as the tensors that transformers' model takes, without a batch axis. */
#pragma once

#include "shared/model/config.h"
#include "shared/options/groups/data.h"

/* Writes them as a safetensors file, whole or not at all. */
vl_status vl_sample_save(const vl_sample *sample, const vl_model_config *config, bool with_target,
                         const char *path, vl_error *err);
