#include "shared/options/program/topics.h"

static const char internal[] = "parent_fd|flags_fd";

// clang-format off
const vl_topic vl_topics[] = {
    {"config", "Files of options, and recipes", "config", "training.md"},
    {"command", "Single commands", "record", "data.md"},
    {"model", "The model", "model_name_or_path", "models.md"},
    {"data", "Data", "data_path|task|default_prompt|model_max_length", "data.md"},
    {"templates", "Chat templates", "template|additional_special_tokens", "templates.md"},
    {"images", "Images", "pixel_rule|min_pixels|ignore_exif", "media.md"},
    {"augmentation", "Augmentation", "random_crop", "media.md"},
    {"video", "Video", "video_resized_width|fps", "media.md"},
    {"training", "The run, its batch and its length", "output_dir", "training.md"},
    {"optimizer", "Learning rate and optimizer", "learning_rate", "training.md"},
    {"freezing", "Freezing", "freeze_llm", "tuning.md"},
    {"lora", "LoRA and QLoRA", "lora_enable", "tuning.md"},
    {"loss", "The loss", "label_smoothing_factor", "tuning.md"},
    {"classes", "Classes and regression", "labels|focal_alpha", "tuning.md"},
    {"preferences", "Preferences, with --task dpo", "beta|loss_weights", "preferences.md"},
    {"rewards", "Rewards, with --task grpo", "reward_funcs", "preferences.md"},
    {"memory", "Device, memory and speed", "device|profile|ddp_timeout", "training.md"},
    {"planning", "Planning a run", "dry_run|world_size", "training.md"},
    {"sharding", "Several GPUs", "zero_stage", "many-gpus.md"},
    {"logging", "Logging", "logging_strategy", "reports.md"},
    {"evaluation", "Evaluation", "eval_strategy", "training.md"},
    {"saving", "Checkpoints and resuming", "save_strategy", "training.md"},
    {"generation", "Generating answers", "max_new_tokens", "generation.md"},
    {"predict", "The input and output of predict", "num_return_sequences", "generation.md"},
    {"hosts", "Reaching prep hosts", "prep", "hosts.md"},
    {"serve", "Being a prep host", "bind|decode_log", "hosts.md"},
    {"keys", "Encryption between hosts", "keys", "hosts.md"},
    {"cache", "The sample cache", "lmdb", "hosts.md"},
    {"formats", "Options of one recipe's format", "results_path|initial_fps_frames|dataset_names|image_min_token_num", "recipes.md"},
    {"accepted", "Other trainers' flags that have no effect here; where values are listed, others are refused", NULL, "training.md"},
    {0},
};
// clang-format on

const vl_topic *vl_topic_of(vl_catalog_entry entry)
{
    if (vl_alternative_index(internal, entry.row->name) >= 0)
        return NULL;
    for (const vl_option *row = entry.row;; row--) {
        VL_ASSERT(row >= entry.home->group->rows); /* a group's first row starts a topic */
        for (const vl_topic *topic = vl_topics; topic->name; topic++)
            if (entry.row->type == VL_UNUSED ? !topic->starts
                                             : vl_alternative_index(topic->starts, row->name) >= 0)
                return topic;
    }
}
