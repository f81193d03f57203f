#include "shared/options/groups/feedback.h"

#define SHARED(name) offsetof(vl_feedback_options, name)
#define PREFERENCE(name) offsetof(vl_preference_options, name)
#define REWARD(name) offsetof(vl_reward_options, name)

// clang-format off
static const vl_option shared_rows[] = {
    {"beta", VL_FLOAT, SHARED(beta), .changes_results = true,
     .help = "How closely the model is held to its reference; by default 0.1 for dpo, and 0 for grpo, which then needs none"},
    {"disable_dropout", VL_SWITCH, SHARED(disable_dropout), .changes_results = true,
     .help = "Train without dropout; by default true for dpo, and false for grpo"},
    {"sync_ref_model", VL_UNUSED, .choices = "false", .help = "The reference is always the starting model"},
    {"ref_model_mixup_alpha", VL_UNUSED, .aliases = "ref_model_sync_steps", .help = "The reference is always the starting model"},
    {"trust_remote_code", VL_UNUSED, .help = "No code of a model's is run"},
};

static const vl_option preference_rows[] = {
    {"loss_weights", VL_LIST, PREFERENCE(loss_weights), .changes_results = true,
     .help = "A weight for each --loss_type; by default 1"},
    {"simpo_gamma", VL_FLOAT, PREFERENCE(simpo_gamma), "0.5", .changes_results = true,
     .help = "The margin that the simpo loss aims at"},
    {"cpo_alpha", VL_FLOAT, PREFERENCE(cpo_alpha), "0", .changes_results = true,
     .help = "The weight of the chosen answers' cross-entropy within the simpo loss"},
    {"orpo_on_prompt", VL_SWITCH, PREFERENCE(orpo_on_prompt), "false", .changes_results = true,
     .help = "Let the orpo loss's cross-entropy cover the prompt's text too, as TRL's ORPOTrainer does"},
    {"precompute_ref_log_probs", VL_SWITCH, PREFERENCE(precompute_ref_log_probs), "false", .changes_results = true,
     .help = "Compute the reference's log-probabilities once, before step 1, also where only adapters train"},
    {"label_smoothing", VL_UNUSED, .choices = "0|0.0", .help = "Every pair is taken as it is labelled"},
    {"f_divergence_type", VL_UNUSED, .choices = "reverse_kl", .help = "The divergence is DPO's own"},
    {"use_weighting", VL_UNUSED, .choices = "false", .help = "All pairs weigh the same"},
    {"f_alpha_divergence_coef", VL_UNUSED, .aliases = "discopop_tau", .help = "It belongs to a loss that vltune lacks"},
    {"truncation_mode", VL_UNUSED, .choices = "keep_start", .help = "--on_overlength truncate cuts a sample's end"},
    {"padding_free", VL_UNUSED, .aliases = "pad_token", .help = "Samples are packed, and never padded"},
    {"activation_offloading", VL_UNUSED, .aliases = "precompute_ref_batch_size", .help = "The memory plan fits any batch size"},
};

static const vl_option reward_rows[] = {
    {"reward_funcs", VL_LIST, REWARD(reward_funcs), .changes_results = true,
     .help = "Scores of --metrics, or Python functions of TRL's signature as FILE.py:NAME or MODULE.NAME"},
    {"reward_command", VL_TEXT, REWARD(reward_command), .changes_results = true,
     .help = "A shell command that reads a line of JSON for each answer, and prints a line with its reward"},
    {"reward_weights", VL_LIST, REWARD(reward_weights), .changes_results = true,
     .help = "A weight for each of --reward_funcs, and then one for --reward_command; by default 1"},
    {"reward_python", VL_PATH, REWARD(reward_python), "python3", .help = "The interpreter that runs the reward functions"},
    {"reward_timeout", VL_FLOAT, REWARD(reward_timeout), "600", .min = 0.001, .max = 1e6,
     .help = "Seconds that a reward may stay silent before the run saves and stops"},
    {"num_generations", VL_INT, REWARD(num_generations), "8", .min = 2, .max = 1024, .changes_results = true,
     .help = "Answers to each prompt; the batch size counts answers, and so is a multiple of this"},
    {"num_generations_eval", VL_INT, REWARD(num_generations_eval), .min = 1, .max = 1024, .paces_ranks = true,
     .help = "The same in evaluation, if it differs"},
    {"num_iterations", VL_INT, REWARD(num_iterations), "1", .min = 1, .max = 1024, .changes_results = true,
     .help = "How often each answer is learned from"},
    {"steps_per_generation", VL_INT, REWARD(steps_per_generation), .min = 1, .max = 1 << 16, .changes_results = true,
     .help = "Generate this many micro-batches at once: a multiple of --gradient_accumulation_steps, which is the default"},
    {"generation_batch_size", VL_INT, REWARD(generation_batch_size), .min = 1, .max = 1 << 24, .changes_results = true,
     .help = "The same, given as the answers of all ranks"},
    {"epsilon", VL_FLOAT, REWARD(epsilon), "0.2", .changes_results = true,
     .help = "How far a probability's ratio to that at sampling may move before it is clipped"},
    {"epsilon_high", VL_FLOAT, REWARD(epsilon_high), .changes_results = true,
     .help = "The same above 1, if it differs"},
    {"importance_sampling_level", VL_CHOICE, REWARD(importance_sampling_level), "token", .choices = "token|sequence", .changes_results = true,
     .help = "Whether each token has its own ratio, or an answer has one"},
    {"scale_rewards", VL_CHOICE, REWARD(scale_rewards), "group", .choices = "group|batch|none|true|false", .changes_results = true,
     .help = "Whose rewards' standard deviation divides the advantages; true means group, and false none"},
    {"mask_truncated_completions", VL_SWITCH, REWARD(mask_truncated_completions), "false", .changes_results = true,
     .help = "Learn nothing from an answer that --max_completion_length cut short"},
    {"use_bias_correction_kl", VL_SWITCH, REWARD(use_bias_correction_kl), "true", .changes_results = true,
     .help = "Multiply the reference term by each token's ratio"},
    {"multi_objective_aggregation", VL_UNUSED, .choices = "sum_then_normalize", .help = "Rewards are summed first"},
    {"entropy_coef", VL_UNUSED, .choices = "0|0.0", .help = "The loss has no entropy bonus"},
    {"use_adaptive_entropy", VL_UNUSED, .choices = "false", .help = "The loss has no entropy bonus"},
    {"top_entropy_quantile", VL_UNUSED, .choices = "1|1.0", .help = "Every token of an answer is learned from"},
    {"cast_lm_head_to_fp32", VL_UNUSED, .choices = "false", .help = "The head has the precision of the other layers"},
    {"entropy_target", VL_UNUSED, .aliases = "entropy_coef_min|entropy_coef_max|entropy_coef_delta|sapo_temperature_neg|sapo_temperature_pos|vespo_k_pos|vespo_lambda_pos|vespo_k_neg|vespo_lambda_neg", .help = "It belongs to a loss that vltune lacks"},
    {"use_vllm", VL_UNUSED, .aliases = "vllm_mode|vllm_gpu_memory_utilization|vllm_tensor_parallel_size|vllm_model_impl|vllm_enable_sleep_mode|vllm_server_host|vllm_server_port|vllm_server_timeout|vllm_group_port|vllm_importance_sampling_correction|vllm_importance_sampling_mode|vllm_importance_sampling_clip_max|use_transformers_continuous_batching|use_transformers_paged|ds3_gather_for_generation", .help = "The trainer generates with its own live weights"},
    {"log_completions", VL_UNUSED, .aliases = "num_completions_to_print|log_multimodal|log_unique_prompts", .help = "`vltune-train report` always shows some answers"},
};
// clang-format on

const vl_option_group vl_feedback_group = {shared_rows, VL_COUNT(shared_rows)};
const vl_option_group vl_preference_group = {preference_rows, VL_COUNT(preference_rows)};
const vl_option_group vl_reward_group = {reward_rows, VL_COUNT(reward_rows)};
