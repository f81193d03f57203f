/* Readers for the parts of config.json that families have in common. Faults are kept as in fields.h. */
#pragma once

#include "shared/model/fields.h"

/* Far above any published model, and low enough that no product of sizes overflows. */
enum {
    VL_MAX_HEADS = 1024,
    VL_MAX_WIDTH = 1 << 18,
    VL_MAX_ROWS = 1 << 22,
    VL_MAX_PATCH = 64,
};

vl_fields vl_vision_section(vl_fields root);

/* `decoder` comes with what config.json need not say. Of its sizes, those that are 0 are required. It
 * may have layers of DeltaNet if it comes with their sizes. */
void vl_read_decoder(vl_fields root, vl_fields text, vl_decoder_config *decoder);
/* `experts` comes with the defaults. */
void vl_read_experts(vl_fields text, vl_experts_config *experts);

/* A tower whose keys are those of CLIP and SigLIP. `tower` comes with the defaults. */
void vl_read_encoder(vl_fields vision, vl_tower_config *tower);

vl_config_activation vl_read_activation(vl_fields fields, vl_config_activation fallback);
const char *vl_activation_name(vl_config_activation activation);
void vl_require_silu(vl_fields fields);
int32_t vl_head_size_of(vl_fields fields, const char *heads_key, int32_t width, int32_t heads);

/* A token's id, which must be in the decoder's vocabulary, or -1. */
int32_t vl_read_token(vl_fields fields, const char *key, int32_t fallback, const vl_model_config *config);

/* How config.json describes a score head, in the keys that transformers reads. */
void vl_score_head_read(vl_fields root, vl_score_head_config *head);
/* `labels` names its outputs, and may be NULL. */
void vl_score_head_write(const vl_score_head_config *head, const vl_strings *labels, json_t *file);
/* Those names, if a model's files have them. `adapter` may be NULL. */
vl_status vl_score_head_labels(const char *folder, const char *adapter, vl_strings *labels, vl_error *err);
