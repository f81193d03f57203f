#include "train/loop/settle.h"

#include "shared/base/log.h"
#include "shared/feed/order.h"
#include "shared/files/files.h"
#include "shared/files/json.h"
#include "train/checkpoint/folder.h"
#include "train/scores/score.h"
#include "train/session/session.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

void vl_settle_rates(vl_settings *settings)
{
    vl_training_options *options = &settings->training;
    if (!VL_GIVEN(settings, training.vision_lr))
        options->vision_lr = options->learning_rate;
    if (!VL_GIVEN(settings, training.merger_lr))
        options->merger_lr = options->learning_rate;
    if (!VL_GIVEN(settings, training.head_lr))
        options->head_lr = options->learning_rate;
}

void vl_settle_batch(const vl_session *session)
{
    vl_training_options *options = &session->settings->training;
    if (options->global_batch_size)
        options->gradient_accumulation_steps =
            vl_divide_up(options->global_batch_size, options->per_device_train_batch_size * session->size);
    const vl_split_summary *data = session->summary ? &session->summary->splits[VL_TRAIN_SPLIT] : NULL;
    if (!options->batch_row_tokens || !data || !data->tokens)
        return;
    double in_row = fmax((double)options->batch_row_tokens * (double)data->samples / (double)data->tokens, 1);
    options->per_device_train_batch_size =
        llround(fmin(in_row * (double)options->per_device_train_batch_size, (double)data->samples));
}

static vl_status adopt_deepspeed(vl_settings *settings, json_t *file, vl_error *err)
{
    vl_training_options *options = &settings->training;
    json_t *zero = json_object_get(file, "zero_optimization"), *stage = json_object_get(zero, "stage");
    if (stage && (!json_is_integer(stage) || json_integer_value(stage) < 0 || json_integer_value(stage) > 3))
        return vl_fail(err, VL_USAGE, "zero_optimization.stage must be 0, 1, 2 or 3");
    if (!VL_GIVEN(settings, training.zero_stage))
        options->zero_stage = json_integer_value(stage);
    const char *device =
        json_string_value(json_object_get(json_object_get(zero, "offload_optimizer"), "device"));
    if (!VL_GIVEN(settings, training.offload_optimizer))
        options->offload_optimizer =
            (device && strcmp(device, "none") != 0) || json_is_true(json_object_get(zero, "cpu_offload"));
    return VL_OK;
}

static void note_disagreement(const char *path, json_t *value, const char *key, const char *flag, double used)
{
    if (json_is_number(value) && json_number_value(value) != used)
        vl_warn("%s: %s is %g, but --%s %g is what counts", path, key, json_number_value(value), flag, used);
}

/* transformers refuses a file that disagrees with the flags, so a working launch line gets no warning. */
static void note_unread_keys(const vl_training_options *options, const char *path, json_t *file)
{
    note_disagreement(path, json_object_get(file, "train_micro_batch_size_per_gpu"), "the micro-batch",
                      "per_device_train_batch_size", (double)options->per_device_train_batch_size);
    note_disagreement(path, json_object_get(file, "gradient_accumulation_steps"), "the accumulation",
                      "gradient_accumulation_steps", (double)options->gradient_accumulation_steps);
    note_disagreement(path, json_object_get(file, "gradient_clipping"), "the clipping", "max_grad_norm",
                      options->max_grad_norm);
    if (json_object_get(file, "optimizer") || json_object_get(file, "scheduler"))
        vl_warn("%s: its optimizer and scheduler are not read; the flags decide both", path);
}

static vl_status read_deepspeed(vl_settings *settings, vl_error *err)
{
    const char *path = settings->training.deepspeed;
    json_t *file = NULL;
    if (path[0] == '{') {
        json_error_t fault;
        if (!(file = vl_json_parse(path, strlen(path), &fault)))
            return vl_fail(err, VL_USAGE, "--deepspeed: not valid JSON: %s", fault.text);
        path = "--deepspeed";
    } else if (vl_json_read(path, &file, err) != VL_OK) {
        return vl_error_locate(err, "--deepspeed");
    }
    vl_status status = adopt_deepspeed(settings, file, err);
    if (status == VL_OK)
        note_unread_keys(&settings->training, path, file);
    json_decref(file);
    return status == VL_OK ? VL_OK : vl_error_locate(err, "%s", path);
}

static vl_status settle_running(vl_settings *settings, vl_error *err)
{
    vl_training_options *options = &settings->training;
    if (!options->gradient_checkpointing && options->recomputation > 0)
        return vl_contradiction("--recomputation", "--gradient_checkpointing False", err);
    if (!options->gradient_checkpointing)
        options->recomputation = 0;
    if (options->global_batch_size && VL_CHOSEN(settings, training.gradient_accumulation_steps))
        return vl_contradiction("--global_batch_size", "--gradient_accumulation_steps", err);
    if (options->gpu && !options->dry_run)
        return vl_fail(err, VL_USAGE,
                       "--gpu is for --dry_run; CUDA_VISIBLE_DEVICES chooses the card of a run");
    if (options->world_size && !options->dry_run)
        return vl_fail(err, VL_USAGE,
                       "--world_size is for --dry_run; start ranks with torchrun, mpirun or srun");
    return options->deepspeed ? read_deepspeed(settings, err) : VL_OK;
}

static bool is_error(const char *metric)
{
    return vl_ends_with(metric, "loss") || vl_ends_with(metric, "mse") || vl_ends_with(metric, "mae");
}

/* The metric gets the name that it has in the log. A score joins --metrics. */
static void settle_metric(vl_settings *settings)
{
    vl_training_options *options = &settings->training;
    const char *name = options->metric_for_best_model ? options->metric_for_best_model : "loss";
    if (strcmp(name, "acc") == 0 || strcmp(name, "eval_acc") == 0)
        name = "accuracy";
    char *key = vl_format("%s%s", vl_starts_with(name, "eval_") ? "" : "eval_", name);
    free(options->metric_for_best_model);
    options->metric_for_best_model = key;
    const vl_score *score = vl_score_find(key + strlen("eval_"));
    if (score)
        vl_strings_add(&options->metrics, score->name);
    if (!VL_GIVEN(settings, training.greater_is_better))
        options->greater_is_better = !(score ? score->is_error : is_error(key));
}

/* An interval of -1 means never. */
static void settle_interval(vl_strategy *strategy, double *steps)
{
    if (*steps < 0 && *strategy == VL_BY_STEPS)
        *strategy = VL_NEVER;
    *steps = VL_MAX(*steps, 0);
}

static vl_status settle_reports(vl_settings *settings, vl_error *err)
{
    vl_training_options *options = &settings->training;
    settle_metric(settings);
    if (options->metrics.count)
        VL_TRY(vl_generation_settle(settings, err));
    if (options->eval_steps != 0 && !VL_GIVEN(settings, training.eval_strategy))
        options->eval_strategy = VL_BY_STEPS;
    settle_interval(&options->eval_strategy, &options->eval_steps);
    settle_interval(&options->logging_strategy, &options->logging_steps);
    settle_interval(&options->save_strategy, &options->save_steps);
    if (options->eval_strategy == VL_BY_STEPS && options->eval_steps == 0)
        options->eval_steps = options->logging_steps;
    if (options->logging_strategy == VL_BY_STEPS && options->logging_steps == 0)
        return vl_fail(err, VL_USAGE,
                       "--logging_steps must be above 0; --logging_strategy no turns the log off");
    if (options->eval_strategy == VL_BY_STEPS && options->eval_steps == 0)
        return vl_fail(err, VL_USAGE, "--eval_strategy steps needs --eval_steps");
    for (size_t i = 0; i < options->report_to.count; i++) {
        const char *name = options->report_to.items[i];
        if (strcmp(name, "tensorboard") != 0 && strcmp(name, "wandb") != 0 && strcmp(name, "none") != 0 &&
            strcmp(name, "all") != 0)
            vl_log("note: vltune does not report to %s; metrics.jsonl has every logged value", name);
    }
    return VL_OK;
}

/* --final_model_folder becomes a whole path. */
static vl_status settle_folders(vl_training_options *options, vl_error *err)
{
    if (!options->output_dir)
        return VL_OK;
    char *name = options->final_model_folder;
    options->final_model_folder =
        name ? vl_path_join(options->output_dir, name) : vl_copy_text(options->output_dir);
    free(name);
    if (!options->resume_by_run_name || !options->run_name || options->resume_from_checkpoint)
        return VL_OK;
    return vl_checkpoint_of_namesake(options->output_dir, options->run_name, &options->resume_from_checkpoint,
                                     err);
}

vl_status vl_training_settle(vl_settings *settings, vl_error *err)
{
    VL_TRY(vl_session_settle(settings, false, err));
    VL_TRY(vl_settle_order(settings, err));
    VL_TRY(settle_running(settings, err));
    VL_TRY(settle_folders(&settings->training, err));
    return settle_reports(settings, err);
}
