#include "train/loop/checks.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/adapted.h"
#include "shared/text/tokenizer.h"
#include "train/inference/inference.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

vl_status vl_check_flags(const vl_settings *settings, vl_error *err)
{
    const vl_training_options *options = &settings->training;
    if (settings->command.preset && !options->dry_run)
        return vl_fail(err, VL_USAGE, "--preset is for --dry_run; `vltune-train init` writes such a model");
    if (!settings->model.model_name_or_path && !settings->command.preset)
        return vl_fail(err, VL_USAGE, "--model_name_or_path is required; see --help");
    if (!options->output_dir && !options->dry_run)
        return vl_fail(err, VL_USAGE, "--output_dir is required; see --help");
    if (options->max_steps <= 0 && options->num_train_epochs == 0)
        return vl_fail(err, VL_USAGE,
                       "there is nothing to do: give --num_train_epochs or --max_steps above 0");
    if (options->feature_cache_gib > 0 && !options->feature_cache)
        vl_log("note: --feature_cache_gib has no effect without --feature_cache");
    if (VL_GIVEN(settings, tuning.loraplus_lr_embedding) && settings->tuning.loraplus_lr_ratio == 0)
        vl_log("note: --loraplus_lr_embedding has no effect without --loraplus_lr_ratio");
    return VL_OK;
}

static vl_status check_metric(const vl_run *run, vl_error *err)
{
    json_t *metrics = vl_empty_metrics(run->method);
    vl_status status = VL_OK;
    if (!json_object_get(metrics, run->options->metric_for_best_model)) {
        vl_error_set(err, VL_USAGE, "--metric_for_best_model: this task has no %s",
                     run->options->metric_for_best_model);
        vl_buffer names = {0};
        for (void *at = json_object_iter(metrics); at; at = json_object_iter_next(metrics, at))
            vl_buffer_printf(&names, " %s", json_object_iter_key(at));
        status = vl_error_advise(err, "it has%s", names.data);
        vl_buffer_free(&names);
    }
    json_decref(metrics);
    return status;
}

static vl_status check_evaluation(const vl_run *run, vl_error *err)
{
    const vl_training_options *options = run->options;
    bool has_data = run->session.summary->splits[VL_EVAL_SPLIT].samples > 0;
    const char *needing = options->load_best_model_at_end          ? "--load_best_model_at_end"
                          : options->early_stopping_patience       ? "--early_stopping_patience"
                          : options->save_strategy == VL_WHEN_BEST ? "--save_strategy best"
                                                                   : NULL;
    if (needing && options->eval_strategy == VL_NEVER)
        return vl_fail(err, VL_USAGE, "%s needs evaluation, but --eval_strategy is no", needing);
    if (!needing && options->eval_strategy != VL_NEVER &&
        VL_GIVEN(run->session.settings, training.eval_strategy))
        needing = "--eval_strategy";
    if (!needing && options->metrics.count)
        needing = "--metrics";
    if (needing && !has_data)
        return vl_fail(err, VL_USAGE, "%s needs evaluation data; give --eval_path or --val_size", needing);
    return has_data ? check_metric(run, err) : VL_OK;
}

static vl_status check_end_token(const vl_session *session, vl_error *err)
{
    const char *token = session->settings->training.end_token;
    if (!token || vl_strings_find(&session->summary->added_tokens, token) >= 0)
        return VL_OK;
    vl_tokenizer *tokenizer;
    VL_TRY(vl_tokenizer_open(vl_text_folder(session->model_folder, session->settings->model.adapter),
                             &tokenizer, err));
    bool known = vl_tokenizer_find(tokenizer, token) >= 0;
    vl_tokenizer_close(tokenizer);
    return known ? VL_OK
                 : vl_fail(err, VL_USAGE, "--end_token: %s is not one token; see --additional_special_tokens",
                           token);
}

vl_status vl_check_batch(const vl_run *run, vl_error *err)
{
    const vl_session *session = &run->session;
    if (!session->summary->splits[VL_TRAIN_SPLIT].samples)
        return vl_fail(err, VL_USAGE, "there are no training samples; give --data_path");
    if (!run->record.epoch_samples)
        return vl_fail(err, VL_USAGE, "--dataloader_drop_last leaves nothing of the %lld samples",
                       (long long)session->summary->splits[VL_TRAIN_SPLIT].samples);
    return VL_OK;
}

vl_status vl_check_run(const vl_run *run, vl_error *err)
{
    const vl_session *session = &run->session;
    if (vl_is_same_path(session->model_folder, run->options->output_dir) ||
        vl_is_same_path(session->model_folder, run->options->final_model_folder))
        return vl_fail(err, VL_USAGE,
                       "--output_dir is the model's own folder, which training would overwrite");
    VL_TRY(vl_check_batch(run, err));
    VL_TRY(check_end_token(session, err));
    return check_evaluation(run, err);
}

static vl_fingerprint describe_rank(const vl_run *run)
{
    const vl_fingerprint *settings = &run->record.settings;
    const vl_memory_plan *plan = &run->session.plan;
    vl_fingerprint all = {0};
    for (size_t i = 0; i < settings->count; i++)
        vl_fingerprint_set(&all, settings->items[i].name, "%s", settings->items[i].value);
    vl_fingerprint_add_training_options(&all, run->session.settings, VL_PACING_RANKS);
    vl_fingerprint_set(&all, "dump_gradients", "%s", run->options->dump_gradients ? "set" : "unset");
    vl_fingerprint_set(&all, "zero_stage", "%d", plan->state.stage);
    vl_fingerprint_set(&all, "offload_optimizer", "%s", plan->state.offload ? "true" : "false");
    vl_fingerprint_set(&all, "pack_tokens", "%d", plan->model.limits.tokens);
    vl_fingerprint_set(&all, "the first step", "%lld", (long long)run->first_step + 1);
    return all;
}

static vl_status receive_from_rank_0(vl_ranks *ranks, const vl_fingerprint *mine, vl_fingerprint *first,
                                     vl_error *err)
{
    json_t *json = vl_fingerprint_to_json(mine);
    char *text = json_dumps(json, 0);
    json_decref(json);
    vl_buffer received = {0};
    vl_ranks_concatenate(ranks, &received, text, vl_ranks_launch(ranks)->rank == 0 ? strlen(text) : 0);
    free(text);
    json = json_loadb(received.data, received.size, 0, NULL);
    vl_buffer_free(&received);
    vl_status status = vl_fingerprint_from_json(json, first, err);
    json_decref(json);
    return status;
}

vl_status vl_check_like_rank_0(const vl_run *run, vl_error *err)
{
    vl_fingerprint mine = describe_rank(run), first = {0};
    char here[32];
    snprintf(here, sizeof here, "on rank %d", run->session.rank);
    vl_status status = receive_from_rank_0(run->session.ranks, &mine, &first, err);
    if (status == VL_OK && run->session.rank != 0 &&
        vl_fingerprint_compare(&first, "on rank 0", &mine, here, err) != VL_OK) {
        vl_error_locate(err, "all ranks need the same flags and model");
        status = err->status = VL_USAGE;
    }
    vl_fingerprint_free(&first);
    vl_fingerprint_free(&mine);
    return status;
}

static double state_bytes(const vl_run *run, bool only_masters)
{
    double bytes = 0;
    const vl_parameters *parameters = run->session.parameters;
    for (size_t u = 0; u < parameters->units.count; u++)
        for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++)
            for (vl_array array = VL_MASTER; array < (only_masters ? VL_STATE : VL_ARRAYS); array++)
                bytes += (double)vl_flat_whole_bytes(&parameters->units.items[u]->flats[kind], array);
    return bytes;
}

/* The steps from one time to the next; infinite if only the last step is due. */
static double period(const vl_run *run, vl_strategy strategy, double interval)
{
    int64_t steps = strategy == VL_BY_EPOCH ? vl_run_epoch_steps(run) : vl_run_steps_in(run, interval);
    return steps > 0 ? (double)steps : INFINITY;
}

static double times_due(const vl_run *run, vl_strategy strategy, double interval)
{
    double steps = (double)(run->record.total_steps - run->record.step);
    if (steps <= 0 || (strategy != VL_BY_STEPS && strategy != VL_BY_EPOCH))
        return 0;
    return fmax(ceil(steps / period(run, strategy, interval)), 1);
}

/* Every evaluation may find a new best. The two schedules share the last step, and if one period divides the
 * other, all steps of the slower one. */
static double scheduled_and_best(const vl_run *run)
{
    const vl_training_options *options = run->options;
    double saves = times_due(run, options->save_strategy, options->save_steps);
    double bests = vl_run_saves_best(run) ? times_due(run, options->eval_strategy, options->eval_steps) : 0;
    double a = period(run, options->save_strategy, options->save_steps),
           b = period(run, options->eval_strategy, options->eval_steps);
    return !saves || !bests || fmod(fmax(a, b), fmin(a, b)) == 0 ? fmax(saves, bests) : saves + bests - 1;
}

/* Beside those that are there; an old one goes only after the new one is whole. */
static double checkpoints_to_come(const vl_run *run)
{
    const vl_training_options *options = run->options;
    double count = scheduled_and_best(run), limit = (double)options->save_total_limit;
    if (options->save_every_minutes > 0)
        count = limit ? fmax((double)(run->record.total_steps - run->record.step), 0) : fmax(count, 1);
    if (limit)
        count = fmin(count, run->resumed_from ? 1 : fmax(limit, vl_run_wants_best(run) ? 2 : 1) + 1);
    return count;
}

static bool ends_with_masters_saved(const vl_run *run)
{
    const vl_training_options *options = run->options;
    if (run->resumed_from && vl_run_is_over(run))
        return true;
    return (options->save_strategy == VL_BY_STEPS || options->save_strategy == VL_BY_EPOCH) &&
           !options->save_only_model;
}

vl_disk_needs vl_run_disk_needs(const vl_run *run, double model_bytes)
{
    const vl_training_options *options = run->options;
    double count = checkpoints_to_come(run);
    double checkpoint = model_bytes + state_bytes(run, options->save_only_model);
    double final = options->save_final_model ? model_bytes : 0;
    /* Sharded masters reach rank 0 through the folder, unless a checkpoint has them. */
    if (options->save_final_model && run->session.plan.state.stage > 0 && !ends_with_masters_saved(run))
        final += state_bytes(run, true);
    return (vl_disk_needs){final, checkpoint, count};
}

vl_status vl_check_disk(const vl_run *run, vl_error *err)
{
    const vl_training_options *options = run->options;
    int64_t free_bytes = 0;
    VL_TRY(vl_free_bytes(options->output_dir, &free_bytes, err));
    vl_disk_needs needs = vl_run_disk_needs(run, (double)vl_export_bytes(&run->export));
    double final = needs.final, checkpoint = needs.checkpoint, count = needs.checkpoints;
    if ((double)free_bytes < final + fmin(count, 1) * checkpoint)
        return vl_fail(
            err, VL_FAILED,
            "%s has %s free, but writing the final model takes %s and a checkpoint %s; make room%s",
            options->output_dir, vl_size((double)free_bytes).text, vl_size(final).text,
            vl_size(checkpoint).text, count > 0 ? ", or pass --save_only_model or --save_strategy no" : "");
    if ((double)free_bytes < final + count * checkpoint && !options->save_only_model)
        vl_warn(
            "%s has %s free, too little for %.0f checkpoints of %s; see --save_total_limit and --save_steps",
            options->output_dir, vl_size((double)free_bytes).text, count, vl_size(checkpoint).text);
    return VL_OK;
}
