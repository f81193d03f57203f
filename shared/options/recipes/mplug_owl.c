/* mPLUG-Owl: github.com/X-PLUG/mPLUG-Owl, the first release's train.py, with the later one's flags. */
#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/files/yaml.h"
#include "shared/options/recipes/recipe.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// clang-format off
static const vl_pair defaults[] = {
    {"image_folder", "."},
    {"ignore_exif", "true"},
    {"drop_alpha", "true"},
    {"allow_cut_off_images", "true"},
    {"model_max_length", "1025"},
    {"on_overlength", "truncate"},
    {"on_bad_record", "skip"},
    {"freeze_vision_tower", "true"},
    {"lora_rank", "8"},
    {"lora_alpha", "32"},
    {"lora_dropout", "0.05"},
    {"lora_target_modules", "q_proj,v_proj"},
    {"num_train_epochs", "6"},
    {"gradient_accumulation_steps", "8"},
    {"dataloader_drop_last", "true"},
    {"loss_reduction", "micro_batch"},
    {"weight_decay", "0.01"},
    {"warmup_steps", "50"},
    {"eval_steps", "100"},
    {0},
};

static const vl_pair aliases[] = {
    {"pretrained_ckpt", "model_name_or_path"},
    {"save", "output_dir"},
    {"save_path", "output_dir"},
    {"save_interval", "save_steps"},
    {"tensorboard_dir", "logging_dir"},
    {"eval_iters", "eval_steps"},
    {"micro_batch_size", "per_device_train_batch_size"},
    {"train_epochs", "num_train_epochs"},
    {"lr", "learning_rate"},
    {"lr_decay_style", "lr_scheduler_type"},
    {"lr_warmup_iters", "warmup_steps"},
    {"num_warmup_steps", "warmup_steps"},
    {"clip_grad", "max_grad_norm"},
    {"adam_eps", "adam_epsilon"},
    {"use_lora", "lora_enable"},
    {"freeze_v2t", "freeze_merger"},
    {"freeze_gpt", "freeze_llm"},
    {0},
};
// clang-format on

/* The file of --mm-config */

static const char *setting(const json_t *map, const char *key, const char *fallback)
{
    const char *value = json_string_value(json_object_get(map, key));
    return value ? value : fallback;
}

/* A map of task types to processors, which must all be alike here. NULL if it is empty. */
static vl_status only_processor(json_t *file, const char *key, const char *types, json_t **out, vl_error *err)
{
    json_t *map = json_object_get(file, key);
    *out = json_object_iter_value(json_object_iter(map));
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at))
        if (!json_equal(*out, json_object_iter_value(at)))
            return vl_fail(err, VL_USAGE, "%s: every task type must have the same processor", key);
    if (*out && vl_alternative_index(types, setting(*out, "type", "")) < 0)
        return vl_fail(err, VL_USAGE, "%s: the type must be %s", key, types);
    return VL_OK;
}

static vl_status derive_pixels(vl_settings *settings, json_t *file, vl_error *err)
{
    json_t *train = NULL, *eval = NULL;
    VL_TRY(only_processor(file, "train_processors", "CaptionProcessor|DefaultProcessor", &train, err));
    VL_TRY(only_processor(file, "valid_processors", "DefaultProcessor", &eval, err));
    const char *side = setting(train, "image_size", setting(eval, "image_size", "0"));
    if (strcmp(side, setting(eval, "image_size", side)) != 0)
        return vl_fail(err, VL_USAGE, "the processors differ in their image_size");
    VL_TRY(vl_recipe_derive(settings, "image_resized_width", err, "%s", side));
    VL_TRY(vl_recipe_derive(settings, "image_resized_height", err, "%s", side));
    if (strcasecmp(setting(train, "type", ""), "CaptionProcessor") != 0)
        return VL_OK;
    VL_TRY(vl_recipe_derive(settings, "random_crop", err, "%s", setting(train, "min_scale", "0.5")));
    VL_TRY(vl_recipe_derive(settings, "random_flip", err, "true"));
    return vl_recipe_derive(settings, "rand_augment", err, "%s", setting(train, "randaug", "false"));
}

/* Each of the two is a path, or a list of paths. */
static vl_status derive_files(vl_settings *settings, json_t *files, vl_error *err)
{
    static const char *const options[] = {"data_path", "eval_path"};
    size_t count = json_array_size(files);
    if (!count || count > VL_COUNT(options))
        return vl_fail(err, VL_USAGE, "data_files must list the training file and the evaluation file");
    vl_status status = VL_OK;
    for (size_t i = 0; i < count && status == VL_OK; i++) {
        json_t *paths = json_array_get(files, i);
        char *word = json_is_string(paths) ? vl_copy_text(json_string_value(paths))
                                           : json_dumps(paths, JSON_ENCODE_ANY);
        status = vl_recipe_derive(settings, options[i], err, "%s", word);
        free(word);
    }
    return status;
}

static vl_status derive_from_file(vl_settings *settings, const char *path, vl_error *err)
{
    json_t *file = NULL;
    VL_TRY(vl_yaml_read(path, &file, err));
    vl_status status = derive_files(settings, json_object_get(file, "data_files"), err);
    if (status == VL_OK)
        status = derive_pixels(settings, file, err);
    json_decref(file);
    return status == VL_OK ? VL_OK : vl_error_locate(err, "%s", path);
}

static vl_status derive_data(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    int64_t inputs = 0; /* a sample has one token more, which is only predicted */
    VL_TRY(vl_recipe_read(written, "seq_length", VL_INT, &inputs, err));
    if (inputs)
        VL_TRY(vl_recipe_derive(settings, "model_max_length", err, "%.0f", (double)inputs + 1));
    char *path = NULL;
    VL_TRY(vl_recipe_read(written, "mm_config", VL_PATH, &path, err));
    vl_status status = path ? derive_from_file(settings, path, err) : VL_OK;
    free(path);
    return status;
}

/* The cosine rises from its floor and returns to it, at the step that a flag names or else at the last. */
static vl_status derive_schedule(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    const vl_training_options *training = &settings->training;
    double least_rate = 0, steps = 0;
    VL_TRY(vl_recipe_read(written, "min_lr", VL_FLOAT, &least_rate, err));
    VL_TRY(vl_recipe_read(written, "train_iters", VL_FLOAT, &steps, err));
    VL_TRY(vl_recipe_read(written, "num_training_steps", VL_FLOAT, &steps, err));
    if (VL_CHOSEN(settings, training.lr_scheduler_type) && training->lr_scheduler_type != VL_COSINE)
        return VL_OK;
    if (least_rate > training->learning_rate)
        return vl_fail(err, VL_USAGE, "--min-lr %g is above --lr %g", least_rate, training->learning_rate);
    VL_TRY(vl_settings_set(settings, "lr_scheduler_type", "warmup_stable_decay", err));
    char *decay =
        steps > 0 ? vl_format("%.0f", fmax(steps - training->warmup_steps, 0)) : vl_copy_text("null");
    vl_status status =
        vl_recipe_derive(settings, "lr_scheduler_kwargs", err,
                         "{\"num_stable_steps\": 0, \"num_decay_steps\": %s, \"min_lr_ratio\": %.15g}", decay,
                         least_rate > 0 ? least_rate / training->learning_rate : 0);
    free(decay);
    return status;
}

/* The first release has no flag for its weights: it opens pretrained.pth in the working folder. */
static vl_status derive_model(vl_settings *settings, vl_error *err)
{
    if (vl_is_folder("pretrained"))
        return vl_settings_presume(settings, "model_name_or_path", "pretrained", err);
    if (!settings->model.model_name_or_path && vl_is_file("pretrained.pth"))
        return vl_fail(err, VL_USAGE,
                       "pretrained.pth is a pickle, which vltune does not read; convert it once with "
                       "`vltune-convert-pickle pretrained.pth pretrained --tokenizer tokenizer.model`");
    return VL_OK;
}

/* Only the later script has this flag. The recipe trains as the first release does. */
static void note_later_script(const vl_settings *settings, const vl_assignments *written)
{
    if (!vl_assignments_last(written, "pretrained_ckpt"))
        return;
    if (!settings->tuning.lora_enable && !VL_CHOSEN(settings, tuning.freeze_merger))
        vl_warn("the abstractor trains here, but not in mPLUG-Owl's later script; to follow it, add "
                "--freeze_merger");
    if (!VL_CHOSEN(settings, training.lr_scheduler_type))
        vl_warn("the rate follows a cosine here, but not in mPLUG-Owl's later script; to follow it, add "
                "--lr_scheduler_type linear");
}

static vl_status derive(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    const vl_training_options *training = &settings->training;
    note_later_script(settings, written);
    VL_TRY(vl_recipe_derive(settings, "vision_lr", err, "%.15g", training->learning_rate / 10));
    VL_TRY(
        vl_recipe_derive(settings, "logging_steps", err, "%.0f", fmax(floor(training->eval_steps / 4), 1)));
    VL_TRY(vl_recipe_derive(settings, "per_device_eval_batch_size", err, "%" PRId64,
                            training->per_device_train_batch_size));
    VL_TRY(derive_schedule(settings, written, err));
    VL_TRY(derive_model(settings, err));
    return derive_data(settings, written, err);
}

const vl_recipe vl_mplug_owl_recipe = {
    .name = "mplug-owl",
    .data_format = "mplug-owl",
    .defaults = defaults,
    .aliases = aliases,
    .unused = "max_completion_length", /* which is not the length of a sampled answer */
    .tolerates_unknown = true,
    .own = "mm_config|seq_length|min_lr|train_iters|num_training_steps",
    .derive = derive,
};
