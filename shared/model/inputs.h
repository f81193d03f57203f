/* A sample as the tensors that transformers' model takes, without a batch axis. */
#pragma once

#include "shared/model/config.h"
#include "shared/model/safetensors.h"

enum { VL_MAX_MODEL_INPUTS = 10 };

/* Owns its values. */
typedef struct {
    vl_stored_tensor tensors[VL_MAX_MODEL_INPUTS];
    void *values[VL_MAX_MODEL_INPUTS];
    size_t count;
} vl_model_inputs;

/* Pixels keep their 8 bits. Along their first axis, each item holds its red, its green and then its blue. */
vl_model_inputs vl_model_inputs_of(const vl_sample *sample, const vl_model_config *config, bool with_target);
void vl_model_inputs_normalize(vl_model_inputs *inputs,
                               const vl_processor_config *processor); /* to float32 */
void vl_model_inputs_free(vl_model_inputs *inputs);
