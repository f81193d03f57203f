/* Options that decide which tensors train, and on what loss. */
#pragma once

#include "shared/options/groups/feedback.h"

#include <math.h>

typedef enum { VL_NO_BIASES, VL_ALL_BIASES, VL_ADAPTED_BIASES } vl_lora_bias;
typedef enum { VL_QUANT_NF4, VL_QUANT_FP4 } vl_quant_type;

typedef enum {
    VL_CROSS_ENTROPY,
    VL_FOCAL_LOSS,
    VL_BALANCED_CROSS_ENTROPY,
    VL_BALANCED_FOCAL_LOSS,
} vl_loss_type;

typedef struct {
    bool freeze_llm, freeze_vision_tower, freeze_merger;
    int64_t unfreeze_topk_llm, unfreeze_topk_vision;
    vl_strings modules_to_save;

    bool lora_enable, vision_lora, lora_anywhere, use_rslora;
    int64_t lora_rank;
    double lora_alpha, lora_dropout, loraplus_lr_ratio, loraplus_lr_embedding;
    vl_strings lora_target_modules, lora_exclude_modules;
    int64_t num_lora_modules;
    vl_lora_bias lora_bias;

    int64_t bits;
    vl_quant_type quant_type;
    bool double_quant, quantize_vision_tower;

    double label_smoothing_factor, router_aux_loss_coef;
    vl_strings loss_names;  /* none means the task's default */
    vl_loss_type loss_type; /* the one of this kind that they name, once the options are settled */
    vl_strings focal_alpha;
    double focal_gamma, class_balanced_beta;
    int64_t mlp_head_dim;
    double mlp_head_dropout;

    vl_feedback_options feedback;
    vl_preference_options preferences;
    vl_reward_options rewards;
} vl_tuning_options;

extern const vl_option_group vl_tuning_group;

static inline double vl_lora_alpha(const vl_tuning_options *tuning)
{
    return tuning->lora_alpha > 0 ? tuning->lora_alpha : 2.0 * (double)tuning->lora_rank;
}

/* The factor on an adapter's output. */
static inline float vl_lora_scale(const vl_tuning_options *tuning)
{
    double rank = (double)tuning->lora_rank;
    return (float)(vl_lora_alpha(tuning) / (tuning->use_rslora ? sqrt(rank) : rank));
}

#define VL_LOSS_TYPES "cross_entropy|focal_loss|class_balanced_cross_entropy|class_balanced_focal_loss"

/* As peft and bitsandbytes spell them. */
const char *vl_lora_bias_name(vl_lora_bias bias);
const char *vl_quant_type_name(vl_quant_type type);
