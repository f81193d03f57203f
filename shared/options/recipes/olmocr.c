/* olmOCR: github.com/allenai/olmocr, pdelfin/train/train.py. */
#include "shared/net/rclone.h"
#include "shared/options/recipes/recipe.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define FIELD(name) offsetof(vl_olmocr_options, name)

// clang-format off
static const vl_option rows[] = {
    {"results_path", VL_PATHS, FIELD(results_path), .help = "For each --data_path, the files with the results of its requests"},
    {"eval_results_path", VL_PATHS, FIELD(eval_results_path), .help = "The same for --eval_path"},
    {"source_sizes", VL_LIST, FIELD(source_sizes), .help = "For each --data_path, the most pages to take; 0 takes all"},
    {"eval_source_sizes", VL_LIST, FIELD(eval_source_sizes), .help = "The same for --eval_path"},
    {"short_page_prompt", VL_SWITCH, FIELD(short_page_prompt), "false", .help = "Put each request's raw text into olmOCR's later, shorter prompt"},
};

static const vl_pair defaults[] = {
    {"pixel_rule", "olmocr"},
    {"ignore_exif", "true"},
    {"drop_alpha", "true"},
    {"model_max_length", "262144"},
    {"on_bad_record", "skip"},
    {"learning_rate", "2e-5"},
    {"max_grad_norm", "0"},
    {"loss_reduction", "micro_batch"},
    {"logging_steps", "5"},
    {"eval_steps", "100"},
    {"lora_alpha", "16"},
    {"lora_dropout", "0.05"},
    {"final_model_folder", "best"},
    {"save_config", "true"},
    {0},
};

static const vl_pair aliases[] = {
    {"d", "print_config"},
    {"dryrun", "print_config"},
    {"model.name_or_path", "model_name_or_path"},
    {"model.model_revision", "model_revision"},
    {"train_data.seed", "data_seed"},
    {"hparams.batch_size", "per_device_train_batch_size"},
    {"hparams.eval_batch_size", "per_device_eval_batch_size"},
    {"hparams.learning_rate", "learning_rate"},
    {"hparams.max_steps", "max_steps"},
    {"hparams.gradient_accumulation_steps", "gradient_accumulation_steps"},
    {"hparams.gradient_checkpointing", "gradient_checkpointing"},
    {"hparams.clip_grad_norm", "max_grad_norm"},
    {"hparams.weight_decay", "weight_decay"},
    {"hparams.warmup_steps", "warmup_steps"},
    {"hparams.warmup_ratio", "warmup_ratio"},
    {"hparams.optim", "optim"},
    {"hparams.log_every_steps", "logging_steps"},
    {"hparams.eval_every_steps", "eval_steps"},
    {"hparams.lr_scheduler", "lr_scheduler_type"},
    {"hparams.seed", "seed"},
    {"lora.rank", "lora_rank"},
    {"lora.alpha", "lora_alpha"},
    {"lora.dropout", "lora_dropout"},
    {"lora.bias", "lora_bias"},
    {"lora.target_modules", "lora_target_modules"},
    {"save.save_every_steps", "save_steps"},
    {"save.limit", "save_total_limit"},
    {0},
};

static const vl_pair exports[] = {
    {"aws.profile", "AWS_PROFILE"},
    {"aws.access_key_id", "AWS_ACCESS_KEY_ID"},
    {"aws.secret_access_key", "AWS_SECRET_ACCESS_KEY"},
    {"aws.default_region", "AWS_DEFAULT_REGION"},
    {"wandb.entity", "WANDB_ENTITY"},
    {"wandb.project", "WANDB_PROJECT"},
    {"wandb.mode", "WANDB_MODE"},
    {"wandb.wandb_api_key", "WANDB_API_KEY"},
    {0},
};
// clang-format on

const vl_option_group vl_olmocr_group = {rows, VL_COUNT(rows), .needs = {"data_format", "olmocr"}};

static const char unused[] =
    "model.arch|model.dtype|model.use_flash_attn|model.trust_remote_code|model.low_cpu_mem_usage|"
    "model.fast_tokenizer|valid_data.seed|hparams.find_unused_parameters|hparams.reduce_loss|"
    "hparams.pad_multiple_of|max_workers|num_proc|wandb.watch|format.new_line_symbol|format.system_message|"
    "format.instruction_template|format.response_template|format.chat_template|generate.max_length|"
    "generate.temperature|generate.top_k|generate.top_p|generate.num_beams|generate.truncate_prompt_tokens|"
    "generate.max_num_seqs";

/* Sources: each of their three columns becomes a list option. */

enum { COLUMNS = 3 };

static vl_status read_source(json_t *source, vl_strings columns[COLUMNS], vl_error *err)
{
    static const char *const keys[COLUMNS] = {"query_glob_path", "response_glob_path", "size"};
    for (void *at = json_object_iter(source); at; at = json_object_iter_next(source, at))
        if (vl_alternative_index("name|backend|size|query_glob_path|response_glob_path",
                                 json_object_iter_key(at)) < 0)
            return vl_fail(err, VL_USAGE, "unknown key %s", json_object_iter_key(at));
    for (int i = 0; i < COLUMNS; i++) {
        const char *value = json_string_value(json_object_get(source, keys[i]));
        if (!value && strcmp(keys[i], "size") != 0)
            return vl_fail(err, VL_USAGE, "no %s", keys[i]);
        vl_strings_add(&columns[i], value ? value : "0");
    }
    return VL_OK;
}

static vl_status derive_sources(vl_settings *settings, const vl_assignments *written, const char *key,
                                const char *const options[COLUMNS], vl_error *err)
{
    vl_strings sources = {0}, columns[COLUMNS] = {{0}};
    vl_status status = vl_recipe_read(written, key, VL_PATHS, &sources, err);
    for (size_t i = 0; i < sources.count && status == VL_OK; i++) {
        json_t *source = json_loads(sources.items[i], 0, NULL);
        if (read_source(source, columns, err) != VL_OK)
            status = vl_error_locate(err, "%s: source %zu", vl_assignments_last(written, key)->place, i + 1);
        json_decref(source);
    }
    for (int i = 0; i < COLUMNS; i++) {
        char *list = vl_list_literal(&columns[i]);
        if (status == VL_OK && sources.count)
            status = vl_recipe_derive(settings, options[i], err, "%s", list);
        free(list);
        vl_strings_free(&columns[i]);
    }
    vl_strings_free(&sources);
    return status;
}

/* The run's folder */

/* Of the keys that decide the training, in any order, so that the same configuration finds its run again. */
static uint64_t hash_of_training(const vl_assignments *written)
{
    uint64_t sum = 0;
    for (const vl_assignment *at = written->items; at < written->items + written->count; at++) {
        bool counts = strchr(at->name, '.') && at == vl_assignments_last(written, at->name) &&
                      !vl_starts_with(at->name, "aws.") && !vl_starts_with(at->name, "wandb.") &&
                      !vl_starts_with(at->name, "save.");
        uint64_t hash = XXH3_64bits(at->name, strlen(at->name));
        for (size_t i = 0; i < at->words.count; i++)
            hash = XXH3_64bits_withSeed(at->words.items[i], strlen(at->words.items[i]), hash);
        sum += counts ? hash : 0;
    }
    return sum;
}

static char *name_run(const char *model, const vl_assignments *written)
{
    const char *job = getenv("BEAKER_JOB_ID");
    char *name = vl_format("%s-%06" PRIx64 "%s%s", model, hash_of_training(written) & 0xffffff,
                           job ? "-" : "", job ? job : "");
    for (char *slash = strchr(name, '/'); slash; slash = strchr(slash, '/'))
        *slash = '_';
    return name;
}

static vl_status derive_folders(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    if (!settings->model.model_name_or_path)
        return VL_OK;
    char *name = name_run(settings->model.model_name_or_path, written);
    vl_status status = vl_settings_presume(settings, "run_name", name, err);
    free(name);
    VL_TRY(status);

    const char *path = vl_recipe_word(written, "save.path"), *run = settings->training.run_name;
    bool is_remote = path && vl_is_s3_address(path);
    char *local = vl_remote_join(path && !is_remote ? path : "results", run);
    char *remote = is_remote ? vl_remote_join(path, run) : NULL;
    status = vl_settings_presume(settings, "output_dir", local, err);
    if (status == VL_OK && remote)
        status = vl_settings_presume(settings, "upload_to", remote, err);
    free(remote);
    free(local);
    return status;
}

static vl_status derive_adapters(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    const char *task = vl_recipe_word(written, "lora.task_type");
    if (task && vl_alternative_index("causal_lm", task) < 0)
        return vl_fail(err, VL_USAGE, "lora.task_type: '%s' is not supported, only CAUSAL_LM", task);
    for (size_t i = 0; i < written->count; i++)
        if (vl_starts_with(written->items[i].name, "lora."))
            return vl_settings_presume(settings, "lora_enable", "true", err);
    return VL_OK;
}

static vl_status derive_reports(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    const vl_training_options *training = &settings->training;
    VL_TRY(vl_recipe_derive(settings, "per_device_eval_batch_size", err, "%" PRId64,
                            training->per_device_train_batch_size));
    VL_TRY(vl_recipe_derive(settings, "save_steps", err, "%.15g", training->eval_steps));
    if ((settings->data.eval_path.count || settings->data.val_size > 0) &&
        training->eval_strategy != VL_NEVER)
        VL_TRY(vl_settings_presume(settings, "load_best_model_at_end", "true", err));
    const char *mode = vl_recipe_word(written, "wandb.mode");
    if (mode && strcmp(mode, "disabled") != 0)
        VL_TRY(vl_settings_presume(settings, "report_to", "tensorboard,wandb", err));
    return VL_OK;
}

static vl_status derive(vl_settings *settings, const vl_assignments *written, vl_error *err)
{
    static const char *const train[COLUMNS] = {"data_path", "results_path", "source_sizes"};
    static const char *const eval[COLUMNS] = {"eval_path", "eval_results_path", "eval_source_sizes"};
    VL_TRY(derive_sources(settings, written, "train_data.sources", train, err));
    VL_TRY(derive_sources(settings, written, "valid_data.sources", eval, err));
    VL_TRY(derive_adapters(settings, written, err));
    VL_TRY(derive_reports(settings, written, err));
    return derive_folders(settings, written, err);
}

const vl_recipe vl_olmocr_recipe = {
    .name = "olmocr",
    .data_format = "olmocr",
    .defaults = defaults,
    .aliases = aliases,
    .exports = exports,
    .unused = unused,
    .own = "train_data.sources|valid_data.sources|save.path|lora.task_type",
    .derive = derive,
};
