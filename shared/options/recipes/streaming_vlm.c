/* StreamingVLM: github.com/mit-han-lab/streaming-vlm, train.py. */
#include "shared/options/recipes/recipe.h"

#include <stdlib.h>

#define FIELD(name) offsetof(vl_streaming_vlm_options, name)

// clang-format off
static const vl_option rows[] = {
    {"initial_fps_frames", VL_INT, FIELD(initial_fps_frames), .max = 1 << 16, .help = "The frames of the first chunk; by default, one second's"},
    {"streaming_fps_frames", VL_INT, FIELD(streaming_fps_frames), .max = 1 << 16, .help = "The same for each later chunk"},
    {"text_sink", VL_INT, FIELD(text_sink), "0", .max = 1 << 24, .help = "Keep this many first tokens of a long history"},
    {"text_sliding_window", VL_INT, FIELD(text_sliding_window), "0", .max = 1 << 24, .help = "And this many last ones; with both 0, all of it stays"},
};

static const vl_pair defaults[] = {
    {"template", "streaming-vlm"},
    {"max_frames", "480"},
    {"video_min_pixels", "78400"},
    {"video_total_pixels", "90316800"},
    {"model_max_length", "262144"},
    {"on_bad_record", "skip"},
    {"freeze_vision_tower", "true"},
    {"freeze_merger", "true"},
    {"eval_loss_reduction", "samples"},
    {"save_chat_template", "true"},
    {"resume_by_run_name", "true"},
    {0},
};

static const vl_pair variables[] = {
    {"DATASET_PATH", "image_folder"},
    {"QWENVL_FPS", "fps"},
    {"FPS_MAX_FRAMES", "max_frames"},
    {"VIDEO_MIN_PIXELS", "video_min_pixels"},
    {"VIDEO_MAX_PIXELS", "video_total_pixels"},
    {0},
};

static const vl_pair aliases[] = {
    {"pretrained_model_name_or_path", "model_name_or_path"},
    {"train_annotation_paths", "data_path"},
    {"eval_annotation_paths", "eval_path"},
    {0},
};
// clang-format on

const vl_option_group vl_streaming_vlm_group = {rows, VL_COUNT(rows), .needs = {"template", "streaming-vlm"}};

/* Evaluation that is asked for without data of its own runs on the training data. */
static vl_status derive_evaluation(vl_settings *settings, vl_error *err)
{
    const vl_data_options *data = &settings->data;
    if (!VL_CHOSEN(settings, training.eval_strategy) || settings->training.eval_strategy == VL_NEVER ||
        data->val_size > 0 || !data->data_path.count)
        return VL_OK;
    char *paths = vl_list_literal(&data->data_path);
    vl_status status = vl_settings_presume(settings, "eval_path", paths, err);
    free(paths);
    return status;
}

static vl_status derive(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    bool fused_loss = false;
    VL_TRY(vl_recipe_read(written, "use_liger_kernel", VL_SWITCH, &fused_loss, err));
    VL_TRY(vl_settings_presume(settings, "loss_reduction", fused_loss ? "rank" : "samples", err));
    return derive_evaluation(settings, err);
}

const vl_recipe vl_streaming_vlm_recipe = {
    .name = "streaming-vlm",
    .data_format = "streaming-vlm",
    .defaults = defaults,
    .variables = variables,
    .aliases = aliases,
    .unused = "freeze_modules|with_context|save_on_each_node",
    .own = "use_liger_kernel",
    .derive = derive,
};
