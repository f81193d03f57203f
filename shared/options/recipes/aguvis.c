/* Aguvis: github.com/xlang-ai/aguvis, train.py. */
#include "shared/options/recipes/recipe.h"

// clang-format off
static const vl_pair defaults[] = {
    {"template", "aguvis"},
    {"pixel_rule", "aguvis"},
    {"image_folder", "."},
    {"min_pixels", "200704"},
    {"max_pixels", "937664"},
    {"ignore_exif", "true"},
    {"drop_alpha", "true"},
    {"allow_cut_off_images", "true"},
    {"model_max_length", "4096"},
    {"on_overlength", "truncate"},
    {"on_bad_record", "skip"},
    {"additional_special_tokens", "<|recipient|>,<|diff_marker|>"},
    {"trim_embeddings", "true"},
    {"end_token", "<|diff_marker|>"},
    {"loss_reduction", "micro_batch"},
    {0},
};

static const vl_pair aliases[] = {
    {"freeze_visual_encoder", "freeze_vision_tower"},
    {0},
};
// clang-format on

/* Either of the two flags groups the samples. */
static vl_status derive(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    bool grouped = false;
    VL_TRY(vl_recipe_read(written, "group_by_modality_length", VL_SWITCH, &grouped, err));
    return grouped ? vl_settings_set(settings, "group_by_length", "true", err) : VL_OK;
}

const vl_recipe vl_aguvis_recipe = {
    .name = "aguvis",
    .data_format = "aguvis",
    .defaults = defaults,
    .aliases = aliases,
    .unused = "verbose_logging|early_mix_text|attn_implementation",
    .own = "group_by_modality_length",
    .derive = derive,
};
