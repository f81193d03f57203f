/* ms-swift: github.com/modelscope/ms-swift, `swift sft` and `swift rlhf`. */
#include "shared/data/task.h"
#include "shared/files/files.h"
#include "shared/hub/repository.h"
#include "shared/options/recipes/framework.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define FIELD(name) offsetof(vl_ms_swift_options, name)

enum { DEFAULT_BATCH = 16 };

// clang-format off
static const vl_option rows[] = {
    {"image_min_token_num", VL_INT, FIELD(image_min_token_num), .max = 1 << 17, .help = "ms-swift: --min_pixels, in tokens; by default 4"},
    {"image_max_token_num", VL_INT, FIELD(image_max_token_num), .max = 1 << 17, .help = "ms-swift: --max_pixels, in tokens; by default 16384"},
    {"video_min_token_num", VL_INT, FIELD(video_min_token_num), .max = 1 << 17, .help = "ms-swift: --video_min_pixels, in tokens"},
    {"video_max_token_num", VL_INT, FIELD(video_max_token_num), .max = 1 << 17, .help = "ms-swift: --video_max_pixels, in tokens"},
    {"shrink_to_pixels", VL_INT, FIELD(shrink_to_pixels), .max = 1 << 27, .minus_one_is_zero = true, .help = "ms-swift: shrink an image to this area before its sides are rounded"},
};

static const vl_pair defaults[] = {
    {"pixel_rule", "ms-swift"},
    {"ignore_exif", "true"},
    {"drop_alpha", "true"},
    {"video_total_pixels", "90316800"},
    {"model_max_length", "262144"},
    {"on_overlength", "skip"},
    {"on_bad_record", "skip"},
    {"output_dir", "output"},
    {"per_device_train_batch_size", "1"},
    {"per_device_eval_batch_size", "1"},
    {"lr_scheduler_type", "cosine"},
    {"weight_decay", "0.1"},
    {"adam_beta2", "0.95"},
    {"logging_steps", "5"},
    {"logging_first_step", "true"},
    {"lora_rank", "8"},
    {"lora_alpha", "32"},
    {"lora_dropout", "0.05"},
    {0},
};

static const vl_pair variables[] = {
    {"MIN_PIXELS", "min_pixels"},
    {"MAX_PIXELS", "max_pixels"},
    {"VIDEO_MIN_PIXELS", "video_min_pixels"},
    {"VIDEO_MAX_PIXELS", "video_max_pixels"},
    {"VIDEO_TOTAL_PIXELS", "video_total_pixels"},
    {"IMAGE_MIN_TOKEN_NUM", "image_min_token_num"},
    {"IMAGE_MAX_TOKEN_NUM", "image_max_token_num"},
    {"VIDEO_MIN_TOKEN_NUM", "video_min_token_num"},
    {"VIDEO_MAX_TOKEN_NUM", "video_max_token_num"},
    {"FPS", "fps"},
    {"FPS_MIN_FRAMES", "min_frames"},
    {"FPS_MAX_FRAMES", "max_frames"},
    {"ROOT_IMAGE_DIR", "image_folder"},
    {0},
};

static const vl_pair aliases[] = {
    {"model", "model_name_or_path"},
    {"adapters", "adapter"},
    {"max_pixels", "shrink_to_pixels"},
    {"new_special_tokens", "additional_special_tokens"},
    {"split_dataset_ratio", "val_size"},
    {"train_dataloader_shuffle", "shuffle"},
    {"target_modules", "lora_target_modules"},
    {"target_regex", "lora_target_modules"},
    {"vit_lr", "vision_lr"},
    {"aligner_lr", "merger_lr"},
    {"quant_bits", "bits"},
    {"bnb_4bit_quant_type", "quant_type"},
    {"bnb_4bit_use_double_quant", "double_quant"},
    {"early_stop_interval", "early_stopping_patience"},
    {"overlong_filter", "mask_truncated_completions"},
    {0},
};

static const vl_pair limited[] = {
    {"tuner_type|train_type", "lora|full|lora_llm"},
    {"rlhf_type", "dpo|orpo|simpo|grpo"},
    {"task_type", "causal_lm|seq_cls"},
    {"truncation_strategy", "delete|right"},
    {"loss_scale", "default|last_round"},
    {"template", "qwen2_vl|qwen2_5_vl|qwen3_vl|qwen3_5"},
    {"quant_method", "bnb"},
    {"sequence_parallel_size", "1"},
    {"use_chat_template|init_weights|add_non_thinking_prefix", "true"},
    {"use_galore|enable_dft_loss|resume_only_model", "false"},
    {"freeze_parameters_ratio|lisa_activated_layers", "0|0.0"},
    {"lorap_lr_ratio|rope_scaling|ref_model|ref_adapters|ld_alpha|external_plugins|custom_register_path|"
     "cached_dataset|interleave_prob|freeze_parameters|freeze_parameters_regex|trainable_parameters|"
     "trainable_parameters_regex|model_kwargs|agent_template|norm_bbox|optimizer", "none"},
    {0},
};
// clang-format on

const vl_option_group vl_ms_swift_group = {rows, VL_COUNT(rows), .needs = {"pixel_rule", "ms-swift"}};

static const char unused[] =
    "torch_dtype|attn_impl|experts_impl|padding_free|padding_side|load_from_cache_file|dataset_num_proc|"
    "lazy_tokenize|streaming|shuffle_buffer_size|dataset_shuffle|val_dataset_shuffle|vit_gradient_"
    "checkpointing|model_type|"
    "tuner_backend|template_backend|lora_dtype|bnb_4bit_compute_dtype|bnb_4bit_quant_storage|device_map|"
    "max_memory|packing_num_proc|use_logits_to_keep|check_model|add_version|"
    "create_checkpoint_symlink|safe_serialization|max_shard_size|acc_strategy|load_args|load_data_args|"
    "enable_channel_loss|sleep_level|offload_model|model_author|model_name|swanlab_project";

static const char own[] = "dataset|val_dataset|use_hf|strict|packing|packing_length|freeze_llm|freeze_vit|"
                          "freeze_aligner|rpo_alpha|predict_with_generate";

/* Data */

/* A data set is written [hf::]NAME[:SUBSET][#RECORDS], unless all of that is a path. */
static vl_status add_dataset(const char *written, bool on_hub, vl_strings *paths, vl_strings *weights,
                             vl_error *err)
{
    const char *count = vl_is_file(written) ? NULL : strrchr(written, '#');
    bool has_prefix = strncasecmp(written, "hf::", strlen("hf::")) == 0;
    const char *start = has_prefix ? written + strlen("hf::") : written;
    char *path = vl_duplicate(start, count ? (size_t)(count - start) : strlen(start));
    char *name = vl_duplicate(path, strcspn(path, ":"));
    const char *subset = path + strlen(name);
    bool is_name =
        vl_is_hub_name(name) && !strchr(vl_path_name(name), '.') && !vl_is_file(path) && !vl_is_folder(path);
    vl_strings_take(paths, is_name || has_prefix ? vl_format("hf://datasets/%s%s%s", name, *subset ? "/" : "",
                                                             subset + !!*subset)
                                                 : vl_copy_text(path));
    vl_strings_add(weights, count ? count : "1");
    free(name);
    free(path);
    if (is_name && !on_hub && !has_prefix)
        return vl_fail(
            err, VL_USAGE,
            "%s is no file or folder, and vltune does not download from ModelScope; give its path, "
            "or --use_hf true for a name on the Hugging Face hub",
            written);
    return VL_OK;
}

static vl_status derive_list(vl_settings *settings, const char *option, const vl_strings *items,
                             vl_error *err)
{
    char *list = vl_list_literal(items);
    vl_status status = items->count ? vl_recipe_derive(settings, option, err, "%s", list) : VL_OK;
    free(list);
    return status;
}

/* `weights_option` is NULL where a count of records is refused. */
static vl_status derive_datasets(vl_settings *settings, const vl_assignments *written, const char *key,
                                 const char *option, const char *weights_option, vl_error *err)
{
    bool on_hub = vl_alternative_index("1|true", vl_environment("USE_HF", "")) >= 0, has_counts = false;
    vl_strings sets = {0}, paths = {0}, weights = {0};
    vl_status status = vl_recipe_read(written, "use_hf", VL_SWITCH, &on_hub, err);
    if (status == VL_OK && !vl_settings_chosen(settings, option))
        status = vl_recipe_read(written, key, VL_PATHS, &sets, err);
    for (size_t i = 0; i < sets.count && status == VL_OK; i++) {
        status = add_dataset(sets.items[i], on_hub, &paths, &weights, err);
        has_counts |= weights.items[i][0] == '#';
    }
    if (status == VL_OK && has_counts)
        status = weights_option ? derive_list(settings, weights_option, &weights, err)
                                : vl_fail(err, VL_USAGE, "--%s takes no count after # here", key);
    if (status == VL_OK)
        status = derive_list(settings, option, &paths, err);
    vl_strings_free(&weights);
    vl_strings_free(&paths);
    vl_strings_free(&sets);
    return status;
}

/* The tool's --system may name a text file. */
static vl_status read_system(vl_settings *settings, vl_error *err)
{
    if (!settings->data.system || !vl_ends_with(settings->data.system, ".txt"))
        return VL_OK;
    vl_buffer text = {0};
    vl_status status = vl_file_read(settings->data.system, VL_MIB, &text, err);
    if (status == VL_OK)
        status = vl_settings_set(settings, "system", text.size ? text.data : "", err);
    vl_buffer_free(&text);
    return status;
}

static vl_status derive_data(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    bool is_strict = false, packs = false;
    int64_t row_tokens = settings->data.model_max_length;
    VL_TRY(derive_datasets(settings, written, "dataset", "data_path", "data_weights", err));
    VL_TRY(derive_datasets(settings, written, "val_dataset", "eval_path", NULL, err));
    VL_TRY(vl_recipe_read(written, "strict", VL_SWITCH, &is_strict, err));
    VL_TRY(vl_recipe_read(written, "packing", VL_SWITCH, &packs, err));
    VL_TRY(vl_recipe_read(written, "packing_length", VL_INT, &row_tokens, err));
    VL_TRY(read_system(settings, err));
    bool lists_boxes = strcmp(vl_environment("QWENVL_BBOX_FORMAT", "legacy"), "legacy") != 0;
    VL_TRY(vl_settings_presume(settings, "box_format", lists_boxes ? "list" : "tokens", err));
    if (is_strict)
        VL_TRY(vl_recipe_derive(settings, "on_bad_record", err, "error"));
    if (packs)
        VL_TRY(vl_recipe_derive(settings, "batch_row_tokens", err, "%" PRId64, row_tokens));
    if (vl_recipe_says(written, "truncation_strategy", "right"))
        VL_TRY(vl_recipe_derive(settings, "on_overlength", err, "truncate"));
    if (vl_recipe_says(written, "loss_scale", "last_round"))
        VL_TRY(vl_recipe_derive(settings, "mask_history", err, "true"));
    return VL_OK;
}

/* The tool evaluates when it saves, unless it is told otherwise. */
static vl_status derive_evaluation(vl_settings *settings, vl_error *err)
{
    static const char *const strategies[] = {"no", "steps", "epoch", "epoch"};
    const vl_training_options *options = &settings->training;
    if (settings->data.val_size == 0 && !settings->data.eval_path.count)
        return VL_OK;
    VL_TRY(vl_settings_presume(settings, "eval_strategy", strategies[options->save_strategy], err));
    if (options->eval_strategy == VL_NEVER || settings->data.eval_path.count)
        vl_settings_unset(settings, VL_OPTION(data.val_size));
    if (options->eval_strategy != VL_BY_STEPS)
        return VL_OK;
    return vl_recipe_derive(settings, "eval_steps", err, "%.15g", options->save_steps);
}

/* Of the tool's scores of generated answers, vltune has ROUGE-L. */
static vl_status derive_scores(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    bool generates = false;
    VL_TRY(vl_recipe_read(written, "predict_with_generate", VL_SWITCH, &generates, err));
    if (generates)
        VL_TRY(vl_recipe_derive(settings, "metrics", err, "rouge_l"));
    if (vl_recipe_says(written, "metric_for_best_model", "rouge-l|eval_rouge-l"))
        return vl_settings_set(settings, "metric_for_best_model", "rouge_l", err);
    return VL_OK;
}

/* What trains */

static bool has_tuner(const vl_assignments *written, const char *name)
{
    return vl_recipe_says(written, "tuner_type", name) || vl_recipe_says(written, "train_type", name);
}

static vl_status derive_frozen(vl_settings *settings, bool decoder, bool tower, bool merger, vl_error *err)
{
    VL_TRY(vl_recipe_derive(settings, "freeze_llm", err, "%d", decoder));
    VL_TRY(vl_recipe_derive(settings, "freeze_vision_tower", err, "%d", tower));
    return vl_recipe_derive(settings, "freeze_merger", err, "%d", merger);
}

static vl_status derive_tuning(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    bool decoder = false, tower = true, merger = true; /* are frozen */
    VL_TRY(vl_recipe_read(written, "freeze_llm", VL_SWITCH, &decoder, err));
    VL_TRY(vl_recipe_read(written, "freeze_vit", VL_SWITCH, &tower, err));
    VL_TRY(vl_recipe_read(written, "freeze_aligner", VL_SWITCH, &merger, err));
    VL_TRY(vl_settings_presume(settings, "learning_rate", has_tuner(written, "full") ? "1e-5" : "1e-4", err));
    if (has_tuner(written, "full"))
        return derive_frozen(settings, decoder, tower, merger, err);

    vl_strings excluded = {0};
    const vl_strings *targets = &settings->tuning.lora_target_modules;
    if (has_tuner(written, "lora_llm")) {
        VL_TRY(derive_frozen(settings, true, false, false, err));
        vl_strings_add(&excluded, "visual");
    } else if (!targets->count || vl_strings_find(targets, "all-linear") >= 0) {
        /* Named targets go to peft as they are, whatever is frozen. */
        const char *parts[] = {decoder ? "language_model" : "", tower ? "visual.blocks" : "",
                               merger ? "merger" : ""};
        for (size_t i = 0; i < VL_COUNT(parts); i++)
            vl_strings_split(&excluded, parts[i], ",");
    }
    return vl_framework_adapters(settings, &excluded, err);
}

/* The task */

static vl_status presume_all(vl_settings *settings, const vl_pair *values, vl_error *err)
{
    for (; values->from; values++)
        VL_TRY(vl_settings_presume(settings, values->from, values->to, err));
    return VL_OK;
}

static vl_status derive_task(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    // clang-format off
    static const struct {
        const char *type;
        vl_pair values[7];
    } tasks[] = {
        {"dpo", {{"task", "dpo"}, {"beta", "0.1"}}},
        {"orpo", {{"task", "dpo"}, {"beta", "0.1"}, {"loss_type", "orpo"}}},
        {"simpo", {{"task", "dpo"}, {"beta", "2"}, {"loss_type", "simpo"}, {"simpo_gamma", "1"}, {"cpo_alpha", "1"}}},
        {"grpo", {{"task", "grpo"}, {"beta", "0.04"}, {"loss_type", "grpo"}, {"temperature", "0.9"}, {"gradient_accumulation_steps", "1"}}},
    };
    // clang-format on
    if (vl_recipe_says(written, "task_type", "seq_cls"))
        return vl_settings_presume(settings, "task", vl_task_with_targets(), err);
    const char *type = vl_recipe_word(written, "rlhf_type");
    type = type ? type : vl_recipe_says(written, VL_VERB, "rlhf") ? tasks[0].type : "";
    for (size_t i = 0; i < VL_COUNT(tasks); i++)
        if (strcasecmp(type, tasks[i].type) == 0)
            VL_TRY(presume_all(settings, tasks[i].values, err));
    return vl_framework_add_sft_loss(settings, written, "rpo_alpha", err);
}

static vl_status derive(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    VL_TRY(derive_data(settings, written, err));
    VL_TRY(derive_evaluation(settings, err));
    VL_TRY(derive_scores(settings, written, err));
    VL_TRY(derive_tuning(settings, written, err));
    VL_TRY(derive_task(settings, written, err));
    VL_TRY(vl_framework_sharding(settings, "zero", "", err));
    return vl_framework_batch(settings, DEFAULT_BATCH, err);
}

const vl_recipe vl_ms_swift_recipe = {
    .name = "ms-swift",
    .data_format = "ms-swift",
    .defaults = defaults,
    .variables = variables,
    .aliases = aliases,
    .limited = limited,
    .unused = unused,
    .own = own,
    .verbs = "sft|rlhf",
    .derive = derive,
};
