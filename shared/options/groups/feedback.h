/* Options of the tasks that learn from feedback on several answers to a prompt: preferences, or rewards.
 * Names, meanings and defaults follow TRL. */
#pragma once

#include "shared/options/groups/option.h"

/* Each task has defaults of its own for these. */
typedef struct {
    double beta;
    bool disable_dropout;
} vl_feedback_options;

typedef struct {
    vl_strings loss_weights;
    double simpo_gamma, cpo_alpha;
    bool orpo_on_prompt, precompute_ref_log_probs;
} vl_preference_options;

typedef enum { VL_TOKEN_RATIOS, VL_SEQUENCE_RATIOS } vl_ratio_level;
typedef enum {
    VL_SCALE_BY_GROUP,
    VL_SCALE_BY_BATCH,
    VL_UNSCALED,
    VL_SCALE_TRUE,
    VL_SCALE_FALSE
} vl_reward_scale;

typedef struct {
    vl_strings reward_funcs, reward_weights;
    char *reward_command, *reward_python;
    double reward_timeout;
    int64_t num_generations, num_generations_eval;
    int64_t num_iterations, steps_per_generation, generation_batch_size;
    double epsilon, epsilon_high;
    vl_ratio_level importance_sampling_level;
    vl_reward_scale scale_rewards;
    bool mask_truncated_completions, use_bias_correction_kl;
} vl_reward_options;

extern const vl_option_group vl_feedback_group, vl_preference_group, vl_reward_group;

static inline bool vl_has_rewards(const vl_reward_options *options)
{
    return options->reward_funcs.count || options->reward_command;
}
