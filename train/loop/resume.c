#include "train/loop/run.h"

#include "shared/base/log.h"
#include "shared/data/media_digest.h"
#include "shared/files/files.h"
#include "shared/model/identity.h"
#include "train/state/load.h"
#include "train/weights/files.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <xxhash.h>

static void add_options(const vl_session *session, vl_fingerprint *out)
{
    const vl_settings *settings = session->settings;
    vl_fingerprint_add_training_options(out, settings, VL_CHANGING_RESULTS);
    char *losses =
        vl_strings_join(&settings->tuning.loss_names, " "); /* a single one is stored as a bare word */
    vl_fingerprint_set(out, "loss_type", "%s", losses);
    free(losses);
    if (vl_tasks[session->summary->task].rolls_out ||
        vl_strings_find(&settings->training.metrics,
                        settings->training.metric_for_best_model + strlen("eval_")) >= 0)
        vl_describe_generation(settings, out);
    /* These follow another option unless they are given, and a change of that one should be named once. */
    static const vl_option_id followers[] = {VL_OPTION(training.vision_lr), VL_OPTION(training.merger_lr),
                                             VL_OPTION(training.head_lr), VL_OPTION(training.data_seed)};
    for (size_t i = 0; i < VL_COUNT(followers); i++)
        if (!vl_settings_origin(settings, followers[i]))
            vl_fingerprint_set(out, vl_option_name(followers[i]), "unset");
}

/* The batch may be dealt in another way, unless the order or the loss depends on the dealing. */
static void add_batch(const vl_run *run, vl_fingerprint *out)
{
    const vl_training_options *options = run->options;
    vl_fingerprint_set(out, "the global batch", "%" PRId64, run->batch);
    vl_fingerprint_set(out, "the steps for each batch", "%" PRId64, run->method->updates);
    if (options->loss_reduction >= VL_BY_MICRO_BATCH ||
        options->train_sampling_strategy == VL_SAMPLE_BY_LENGTH)
        vl_fingerprint_set(out, "per_device_train_batch_size", "%" PRId64,
                           options->per_device_train_batch_size);
    if (options->loss_reduction == VL_BY_RANK || options->train_sampling_strategy == VL_SAMPLE_BY_LENGTH)
        vl_fingerprint_set(out, "the number of ranks", "%d", run->session.size);
    if (options->dataloader_drop_last)
        vl_fingerprint_set(out, "the batch that dataloader_drop_last rounds to", "%" PRId64,
                           options->per_device_train_batch_size * run->session.size);
}

static vl_status describe_run(vl_run *run, vl_error *err)
{
    const vl_session *session = &run->session;
    const vl_training_options *options = run->options;
    vl_fingerprint *settings = &run->record.settings;
    add_options(session, settings);
    add_batch(run, settings);
    vl_fingerprint_set(settings, "optim", "%s", vl_optimizer_kinds[options->optim]->name);
    vl_model_describe_computation(&session->config, settings);
    vl_fingerprint_set(settings, "the device's precision", "%s", vl_dtype_name(session->k->dtype));
    if (options->state_precision != VL_STATE_AUTO)
        vl_fingerprint_set(settings, "state_precision",
                           options->state_precision == VL_STATE_BF16 ? "bf16" : "fp32");
    if (options->early_stopping_patience || options->load_best_model_at_end) {
        vl_fingerprint_set(settings, "eval_strategy",
                           options->eval_strategy == VL_BY_STEPS ? "steps" : "epoch");
        if (options->eval_strategy == VL_BY_STEPS)
            vl_fingerprint_set(settings, "eval_steps", "%.15g", options->eval_steps);
        vl_fingerprint_set(settings, "eval_delay", "%.15g", options->eval_delay);
    }
    if (session->summary->media_digest)
        run->record.media_digest = vl_copy_text(session->summary->media_digest);
    const char *template = session->summary->chat_template;
    if (template)
        vl_fingerprint_set(settings, "the hash of the chat template", "%016" PRIx64,
                           XXH3_64bits(template, strlen(template)));
    const vl_fingerprint *data = &session->summary->fingerprint;
    for (size_t i = 0; i < data->count; i++)
        vl_fingerprint_set(&run->record.data, data->items[i].name, "%s", data->items[i].value);
    return vl_base_weights_describe(run->base, settings, err);
}

static vl_status check_settings(const vl_run *run, const vl_run_record *stored, const char *folder,
                                vl_error *err)
{
    if (vl_record_compare(stored, &run->record, err) == VL_OK)
        return VL_OK;
    vl_error_locate(err, "%s was trained with other settings", folder);
    if (!run->options->allow_changes) {
        err->status = VL_FAILED;
        return vl_error_advise(err,
                               "pass --allow_changes to go on with these, or choose another --output_dir");
    }
    if (run->session.rank == 0)
        vl_warn("%s", err->message);
    return VL_OK;
}

static void drop_state(vl_run *run)
{
    vl_shards_close(run->resumed_state);
    run->resumed_state = NULL;
}

/* Leaves its state in the run, and its record in `stored`. Only rank 0 has the list. */
static vl_status open_newest_whole(vl_run *run, const vl_step_list *steps, vl_run_record *stored,
                                   vl_error *err)
{
    bool speaks = run->session.rank == 0;
    for (size_t i = 0; !run->resumed_state; i++) {
        int64_t step = i < steps->count ? steps->items[i] : 0;
        vl_ranks_broadcast(run->session.ranks, &step, sizeof step);
        if (!step)
            break;
        char *folder = vl_checkpoint_path(run->options->output_dir, step);
        vl_status status = vl_checkpoint_open(folder, step, false, vl_ranks_launch(run->session.ranks),
                                              stored, &run->resumed_state, err);
        status = vl_ranks_agree(run->session.ranks, status, err);
        if (status != VL_OK)
            drop_state(run);
        if (speaks && status == VL_BAD_DATA)
            vl_warn("%s is not whole, and is passed over: %s", folder, err->message);
        else if (speaks && status == VL_OK && !run->resumed_state)
            vl_warn("%s cannot be resumed, since it was saved with --save_only_model", folder);
        free(folder);
        if (status != VL_OK && status != VL_BAD_DATA)
            return status;
    }
    return VL_OK;
}

static const char *named_checkpoint(const vl_training_options *options)
{
    static const char *const switches[] = {"true", "false", "none", "auto", "latest", ""};
    const char *name = options->resume_from_checkpoint;
    for (size_t i = 0; name && i < VL_COUNT(switches); i++)
        if (strcasecmp(name, switches[i]) == 0)
            return NULL;
    return name;
}

/* The named checkpoint is where a run begins; when the same command runs again, its own later ones go first.
 */
static vl_status choose_checkpoint(vl_run *run, int64_t newest, bool *is_named, vl_error *err)
{
    const char *named = named_checkpoint(run->options);
    vl_run_record stored = {0};
    vl_status status = named ? vl_record_read(named, &stored, err) : VL_OK;
    if (status == VL_BAD_DATA && newest && !vl_is_folder(named))
        status = VL_OK;
    *is_named = named && stored.step >= newest;
    if (*is_named)
        run->resumed_from = vl_copy_text(named);
    else if (newest)
        run->resumed_from = vl_checkpoint_path(run->options->output_dir, newest);
    if (status == VL_OK && named && stored.step < newest && run->session.rank == 0)
        vl_log(
            "note: --output_dir has a later checkpoint than --resume_from_checkpoint; to branch off from the "
            "earlier one, choose another --output_dir");
    vl_record_free(&stored);
    const char *flag = run->options->resume_from_checkpoint;
    if (newest && flag && strcasecmp(flag, "false") == 0)
        return vl_fail(err, VL_USAGE,
                       "--resume_from_checkpoint is False, but %s exists; choose another --output_dir",
                       run->resumed_from);
    return status;
}

/* The run keeps its own settings, and takes all else from the checkpoint. */
static void adopt(vl_run_record *record, vl_run_record *stored)
{
    vl_run_record fresh = *record;
    *record = *stored;
    *stored = fresh;
    stored->settings = record->settings;
    stored->data = record->data;
    record->settings = fresh.settings;
    record->data = fresh.data;
    stored->media_digest = record->media_digest;
    record->media_digest = fresh.media_digest;
    record->epoch_samples = fresh.epoch_samples;
    if (record->samples >= record->epoch_samples) {
        record->epoch++;
        record->samples = 0;
    }
}

/* A job that is requeued while a mount is still away must not go on without those records. */
static vl_status refuse_missing_folder(const vl_run *run, const char *folder, vl_error *err)
{
    const vl_skipped *skipped = vl_summary_find_missing_folder(run->session.summary);
    if (!skipped || run->options->allow_changes)
        return VL_OK;
    return vl_fail(
        err, VL_FAILED,
        "%s was trained on more records than are left; %s: %s; bring it back, or pass --allow_changes",
        folder, skipped->place, skipped->cause);
}

/* A resume reads only the state, but someone may yet use the model beside it. */
static void warn_of_damaged_model(const char *folder, const vl_run_record *stored)
{
    vl_error err;
    if (stored->contents.model && vl_model_files_verify(folder, stored->contents.model, &err) != VL_OK)
        vl_warn("the model in %s is not whole, but the state that a resume needs is: %s", folder,
                err.message);
}

static vl_status resume(vl_run *run, vl_run_record *stored, vl_error *err)
{
    const char *folder = run->resumed_from;
    if (!run->resumed_state)
        return vl_fail(err, VL_FAILED, "%s was saved with --save_only_model; give it as --model_name_or_path",
                       folder);
    VL_TRY(check_settings(run, stored, folder, err));
    VL_TRY(vl_shards_check(run->resumed_state, run->session.parameters, err));
    if (run->record.epoch_samples < stored->epoch_samples)
        VL_TRY(refuse_missing_folder(run, folder, err));
    if (run->session.rank == 0)
        warn_of_damaged_model(folder, stored);
    /* Skipping or repairing a record changes the media and the count, and must never block a resume. */
    vl_error change;
    if (run->session.rank == 0 && vl_media_digest_compare(stored->media_digest, run->record.media_digest,
                                                          run->session.summary->records, &change) != VL_OK)
        vl_warn("%s from those that %s was trained on", change.message, folder);
    if (stored->epoch_samples != run->record.epoch_samples && run->session.rank == 0)
        vl_warn("an epoch had %" PRId64 " samples and now has %" PRId64
                ", so the rest of this one may repeat or miss some records",
                stored->epoch_samples, run->record.epoch_samples);
    adopt(&run->record, stored);
    return VL_OK;
}

static vl_status carry_run_id(const vl_run *run, int64_t step, vl_error *err)
{
    char *folder = vl_checkpoint_path(run->options->output_dir, step);
    vl_status status = vl_checkpoint_carry_run_id(folder, run->options->output_dir, err);
    free(folder);
    return status;
}

static vl_status resume_if_saved(vl_run *run, const vl_step_list *steps, vl_run_record *stored, vl_error *err)
{
    VL_TRY(open_newest_whole(run, steps, stored, err));
    int64_t newest = run->resumed_state ? stored->step : 0;
    bool is_named = false;
    vl_status status = choose_checkpoint(run, newest, &is_named, err);
    if (status == VL_OK && newest && run->session.rank == 0)
        status = carry_run_id(run, newest, err);
    VL_TRY(status);
    if (is_named) {
        drop_state(run);
        VL_TRY(vl_checkpoint_open(run->resumed_from, 0, false, vl_ranks_launch(run->session.ranks), stored,
                                  &run->resumed_state, err));
    }
    return run->resumed_from ? resume(run, stored, err) : VL_OK;
}

static vl_status check_final_model(vl_run *run, const vl_run_record *stored, vl_error *err)
{
    vl_status status = vl_model_files_verify(run->options->final_model_folder, stored->contents.model, err);
    run->record.finished = status == VL_OK;
    if (status != VL_BAD_DATA)
        return status;
    vl_warn("this run had finished, but its model is not whole, and will be written again: %s", err->message);
    return VL_OK;
}

static vl_status check_finished(vl_run *run, vl_error *err)
{
    const char *folder = run->options->output_dir;
    if (!vl_record_exists(folder))
        return VL_OK;
    vl_run_record stored = {0};
    vl_status status = vl_record_read(folder, &stored, err);
    if (status == VL_OK && stored.finished) {
        if (vl_record_compare(&stored, &run->record, err) == VL_OK)
            status = check_final_model(run, &stored, err);
        else if (!run->options->allow_changes)
            status = check_settings(run, &stored, folder, err);
    } else if (status == VL_BAD_DATA) {
        vl_warn("%s", err->message);
        status = VL_OK;
    }
    vl_record_free(&stored);
    return status;
}

static vl_status survey(vl_run *run, vl_step_list *steps, vl_error *err)
{
    VL_TRY(describe_run(run, err));
    if (run->session.rank != 0)
        return VL_OK;
    const vl_training_options *options = run->options;
    VL_TRY(vl_folder_lock_take(options->output_dir, &run->lock, err));
    if (options->upload_to)
        VL_TRY(vl_uploads_start(options->output_dir, options->upload_to, options->save_total_limit,
                                &run->uploads, err));
    VL_TRY(check_finished(run, err));
    return vl_checkpoint_list(options->output_dir, steps, err);
}

/* Counted from the run's place, so that it also holds after --allow_changes has let the batch change. */
int64_t vl_run_total_steps(const vl_run *run)
{
    const vl_run_record *record = &run->record;
    if (run->options->max_steps > 0)
        return run->options->max_steps;
    int64_t in_epoch = vl_run_epoch_steps(run), updates = run->method->updates;
    int64_t done = record->epoch * in_epoch + vl_divide_up(record->samples, run->batch) * updates +
                   record->step % updates;
    return record->step + (int64_t)ceil(run->options->num_train_epochs * (double)in_epoch) - done;
}

vl_status vl_run_find_place(vl_run *run, vl_error *err)
{
    vl_session *session = &run->session;
    VL_TRY(vl_session_agree(session, vl_base_weights_open(session->loader, session->ranks, &run->base, err),
                            err));
    vl_step_list steps = {0};
    vl_run_record stored = {0};
    vl_status status = vl_session_agree(session, survey(run, &steps, err), err);
    vl_ranks_broadcast(session->ranks, &run->record.finished, sizeof run->record.finished);
    if (status == VL_OK && !run->record.finished)
        status = resume_if_saved(run, &steps, &stored, err);
    vl_record_free(&stored);
    free(steps.items);
    run->record.total_steps = vl_run_total_steps(run);
    run->first_step = run->saved_step = run->scheduled_step = run->record.step;
    return vl_session_agree(session, status, err);
}

/* They do not if the data or the batch has changed. Where any token may be a label, each needs that room. */
static bool suit(vl_pack_limits limits, const vl_plan_request *request)
{
    vl_pack_limits largest = request->largest;
    int32_t labels = largest.labels < largest.tokens ? largest.labels : limits.tokens;
    return limits.samples == VL_MIN(request->step_samples, limits.tokens) &&
           limits.tokens >= largest.tokens && limits.labels >= labels && limits.patches >= largest.patches;
}

static void keep_choices(const vl_run *run, vl_plan_request *request)
{
    const vl_run_record *record = &run->record;
    if (run->options->state_precision == VL_STATE_AUTO) {
        request->only_bf16_state = record->bf16_state;
        request->only_float32_state = !record->bf16_state;
    }
    if (record->ranks != request->ranks || !suit(vl_record_limits(record), request))
        return;
    vl_plan_request same = *request;
    if (!request->pack_tokens)
        same.limits = vl_record_limits(record);
    same.stage = request->stage < 0 ? (int)record->stage : request->stage;
    same.recomputation = request->recomputation < 0 ? (int)record->recomputation : request->recomputation;
    if (vl_plan_fits(&same, run->session.parameters, run->session.model))
        *request = same;
}

static void note_other_plan(const vl_run_record *record, const vl_memory_plan *plan)
{
    vl_pack_limits limits = vl_record_limits(record);
    if (record->ranks != plan->state.ranks || record->stage != plan->state.stage ||
        record->recomputation != plan->model.recomputation ||
        memcmp(&limits, &plan->model.limits, sizeof limits) != 0)
        vl_log(
            "note: the checkpoint's plan (ranks %" PRId64 ", stage %" PRId64 ", recomputation %" PRId64
            ", packs of %d tokens) cannot be kept, so results may differ by rounding from an unbroken run's",
            record->ranks, record->stage, record->recomputation, limits.tokens);
}

vl_status vl_run_plan_memory(vl_run *run, vl_error *err)
{
    vl_session *session = &run->session;
    vl_plan_request request = vl_session_request(session);
    vl_request_training(&request, run->options);
    vl_request_groups(&request, session);
    if (run->resumed_from)
        keep_choices(run, &request);
    VL_TRY(vl_session_plan(session, &request, err));
    if (run->resumed_from && session->rank == 0)
        note_other_plan(&run->record, &session->plan);
    vl_record_set_plan(&run->record, &session->plan);
    vl_fingerprint_set(&run->record.settings, "state_precision", run->record.bf16_state ? "bf16" : "fp32");
    return VL_OK;
}

/* The checksums were taken before the weights were loaded, and must be theirs. */
static vl_status check_loaded_base(const vl_run *run, vl_error *err)
{
    const char *changed = vl_loader_changed_file(run->session.loader);
    return changed ? vl_fail(err, VL_FAILED, "%s changed while it was loaded; start again once it is whole",
                             changed)
                   : VL_OK;
}

/* Of all that decides what the starting model computes for a record, and of nothing that only training reads.
 */
static vl_status identify_start(const vl_run *run, uint64_t *identity, vl_error *err)
{
    const vl_session *session = &run->session;
    const vl_tuning_options *tuning = &session->settings->tuning;
    const vl_summary *summary = session->summary;
    vl_fingerprint start = {0};
    vl_model_describe_computation(&session->config, &start);
    vl_fingerprint_set(&start, "numerics", "%d %d %" PRId64 " %d %d %g", session->k->dtype, run->options->fp8,
                       tuning->bits, tuning->quant_type, tuning->double_quant,
                       session->settings->model.adapter ? tuning->lora_alpha : 0);
    vl_fingerprint_set(&start, "data", "%016" PRIx64 " %s %s", summary->plan_hash,
                       summary->media_digest ? summary->media_digest : "",
                       summary->chat_template ? summary->chat_template : "");
    for (size_t i = 0; i < summary->fingerprint.count; i++)
        vl_fingerprint_set(&start, summary->fingerprint.items[i].name, "%s",
                           summary->fingerprint.items[i].value);
    vl_status status = vl_base_weights_describe(run->base, &start, err);
    *identity = 0;
    for (size_t i = 0; i < start.count; i++)
        *identity = XXH3_64bits_withSeed(start.items[i].value, strlen(start.items[i].value), *identity);
    vl_fingerprint_free(&start);
    return status;
}

static vl_status begin_method(vl_run *run, vl_error *err)
{
    json_t *kept = run->record.method_state;
    run->record.method_state = NULL;
    vl_method_start start = {run->options->output_dir, .kept = kept};
    vl_status status = vl_session_agree(&run->session, identify_start(run, &start.identity, err), err);
    if (status == VL_OK)
        status = vl_method_begin(run->method, &start, err);
    json_decref(kept);
    return status;
}

vl_status vl_run_restore(vl_run *run, vl_error *err)
{
    VL_TRY(vl_session_agree(&run->session, check_loaded_base(run, err), err));
    VL_TRY(begin_method(run, err));
    if (!run->resumed_state)
        return VL_OK;
    if (run->session.rank == 0)
        vl_log("Resuming from %s: step %" PRId64 ", epoch %.2f", run->resumed_from, run->record.step,
               vl_record_epochs(&run->record));
    vl_status status =
        vl_store_restore(run->session.store, vl_shards_read_chunk, run->resumed_state, true, err);
    drop_state(run);
    return vl_session_agree(&run->session, status, err);
}

/* It lies beside --resume_from_checkpoint if the run has not bettered it since. */
static char *best_checkpoint(const vl_run *run)
{
    char *folder = vl_checkpoint_path(run->options->output_dir, run->record.best_step);
    if (vl_is_folder(folder) || !named_checkpoint(run->options))
        return folder;
    free(folder);
    char *beside = vl_path_join(named_checkpoint(run->options), "..");
    folder = vl_checkpoint_path(beside, run->record.best_step);
    free(beside);
    return folder;
}

vl_status vl_run_restore_best(vl_run *run, char **folder, vl_error *err)
{
    vl_session *session = &run->session;
    *folder = best_checkpoint(run);
    vl_run_record stored = {0};
    vl_shards *state = NULL;
    vl_status status = vl_checkpoint_open(*folder, run->record.best_step, true,
                                          vl_ranks_launch(session->ranks), &stored, &state, err);
    status = vl_session_agree(session, status, err);
    run->must_not_save = run->must_not_save || status == VL_OK;
    if (status == VL_OK)
        status = vl_session_agree(
            session, vl_store_restore(session->store, vl_shards_read_chunk, state, false, err), err);
    if (status == VL_OK && session->rank == 0)
        vl_log("The final model is that of %s, with %s %g", *folder, run->options->metric_for_best_model,
               run->record.best_metric);
    vl_shards_close(state);
    vl_record_free(&stored);
    return status == VL_OK ? VL_OK : vl_error_locate(err, "--load_best_model_at_end");
}
