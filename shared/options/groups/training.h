/* Options of the training run. Names and meanings follow transformers' TrainingArguments. */
#pragma once

#include "shared/options/groups/option.h"

enum { VL_MAX_RANKS = 4096 };

typedef enum { VL_DEVICE_AUTO, VL_DEVICE_CPU, VL_DEVICE_CUDA } vl_device_choice;
typedef enum { VL_STATE_AUTO, VL_STATE_FP32, VL_STATE_BF16 } vl_state_precision;
typedef enum { VL_SAVE_AS_SOURCE, VL_SAVE_FP32 } vl_save_precision;
typedef enum { VL_OFFLOAD_AUTO, VL_OFFLOAD_ALWAYS, VL_OFFLOAD_NEVER } vl_offload_choice;
typedef enum { VL_NEVER, VL_BY_STEPS, VL_BY_EPOCH, VL_WHEN_BEST } vl_strategy;
typedef enum { VL_SAMPLE_RANDOM, VL_SAMPLE_SEQUENTIAL, VL_SAMPLE_BY_LENGTH } vl_sampling_strategy;

typedef enum {
    VL_LINEAR,
    VL_COSINE,
    VL_COSINE_WITH_RESTARTS,
    VL_POLYNOMIAL,
    VL_CONSTANT_RATE,
    VL_CONSTANT_WITH_WARMUP,
    VL_INVERSE_SQRT,
    VL_COSINE_WITH_MIN_LR,
    VL_COSINE_WARMUP_WITH_MIN_LR,
    VL_WARMUP_STABLE_DECAY,
} vl_schedule_kind;

/* Where an option has no default, VL_GIVEN() tells whether it was set. */
typedef struct {
    char *output_dir, *run_name;
    int64_t seed, data_seed;

    int64_t per_device_train_batch_size, per_device_eval_batch_size, gradient_accumulation_steps;
    int64_t global_batch_size, batch_row_tokens;
    double num_train_epochs;
    int64_t max_steps, max_epochs;
    int loss_reduction, eval_loss_reduction; /* vl_loss_reduction */
    bool average_tokens_across_devices, dataloader_drop_last, group_by_length, shuffle;
    vl_sampling_strategy train_sampling_strategy;

    double learning_rate, vision_lr, merger_lr, head_lr;
    vl_schedule_kind lr_scheduler_type;
    char *lr_scheduler_kwargs;
    double warmup_steps, warmup_ratio;
    int optim; /* its place among the choices */
    double weight_decay, adam_beta1, adam_beta2, adam_epsilon, max_grad_norm;
    int64_t max_nonfinite_steps;

    vl_device_choice device;
    bool use_cpu, gradient_checkpointing, fp8, full_determinism, dry_run, profile;
    int64_t pack_tokens, recomputation;
    double memory_limit_gib;
    char *gpu;
    vl_state_precision state_precision;
    char *feature_cache;
    double feature_cache_gib;

    int64_t zero_stage, world_size;
    bool offload_optimizer;
    vl_offload_choice offload_embedding;
    char *deepspeed;
    double ddp_timeout;

    vl_strategy logging_strategy;
    double logging_steps;
    bool logging_first_step;
    vl_strings report_to;
    char *logging_dir, *dump_gradients;

    vl_strategy eval_strategy;
    double eval_steps, eval_delay;
    bool do_eval, eval_on_start, load_best_model_at_end, greater_is_better;
    vl_strings metrics;
    char *metric_for_best_model;
    int64_t early_stopping_patience;
    double early_stopping_threshold;

    vl_strategy save_strategy;
    double save_steps, save_every_minutes, max_run_minutes;
    int64_t save_total_limit;
    vl_save_precision save_precision;
    bool save_only_model, save_final_model, allow_changes;
    char *resume_from_checkpoint;
    char *upload_to;
    bool resume_by_run_name, save_config, save_chat_template, trim_embeddings;
    char *final_model_folder, *end_token;
} vl_training_options;

extern const vl_option_group vl_training_group;
