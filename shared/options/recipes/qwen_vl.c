/* Qwen2-VL-Finetune: github.com/2U1/Qwen2-VL-Finetune, train_sft.py and train_cls.py. */
#include "shared/options/recipes/recipe.h"

// clang-format off
static const vl_pair defaults[] = {
    {"model_name_or_path", "Qwen/Qwen2-VL-7B-Instruct"},
    {"pixel_rule", "qwen-vl-utils"},
    {"min_pixels", "3136"},
    {"max_pixels", "12845056"},
    {"ignore_exif", "true"},
    {"video_min_pixels", "100352"},
    {"video_max_pixels", "602112"},
    {"video_total_pixels", "90316800"},
    {"model_max_length", "262144"},
    {"freeze_vision_tower", "false"},
    {"freeze_merger", "false"},
    {"lora_rank", "64"},
    {"lora_alpha", "16"},
    {"lora_dropout", "0.05"},
    {"lora_target_modules", "all"},
    {"loss_reduction", "micro_batch"},
    {0},
};

static const vl_pair aliases[] = {
    {"model_id", "model_name_or_path"},
    {0},
};
// clang-format on

static const char unused[] = "disable_flash_attn2|max_seq_length|lora_weight_path|lazy_preprocess|use_liger";

static vl_status derive_classification(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    (void)written;
    VL_TRY(vl_settings_presume(settings, "task", "classify", err));
    VL_TRY(vl_settings_presume(settings, "pixel_rule", "qwen-vl-cls", err));
    VL_TRY(vl_settings_presume(
        settings, "default_prompt",
        "Enter your prompt here. This will be used when your data does not have a prompt field.", err));
    bool has_two_classes = !settings->data.num_labels || settings->data.num_labels == 2;
    return has_two_classes ? vl_settings_presume(settings, "default_labels", "A,B", err) : VL_OK;
}

const vl_recipe vl_qwen_vl_finetune_recipe = {
    .name = "qwen-vl-finetune",
    .data_format = "qwen-vl-finetune",
    .defaults = defaults,
    .aliases = aliases,
    .unused = unused,
};

const vl_recipe vl_qwen_vl_cls_recipe = {
    .name = "qwen-vl-cls",
    .data_format = "qwen-vl-finetune",
    .defaults = defaults,
    .aliases = aliases,
    .unused = unused,
    .derive = derive_classification,
};
