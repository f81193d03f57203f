#include "train/loop/run.h"

#include "shared/base/log.h"
#include "shared/feed/order.h"
#include "shared/files/files.h"
#include "shared/model/family.h"
#include "train/loop/checks.h"
#include "train/loop/commands.h"
#include "train/loop/settle.h"
#include "train/report/messages.h"
#include "train/report/serving.h"
#include "train/session/signals.h"

#include <stdlib.h>
#include <string.h>

void vl_run_size_epoch(vl_run *run)
{
    const vl_training_options *options = run->options;
    const vl_summary *summary = run->session.summary;
    int64_t across_ranks = run->method->micro_batch * run->session.size;
    run->batch = across_ranks * run->method->accumulation;
    int64_t samples = summary ? summary->splits[VL_TRAIN_SPLIT].samples : run->batch;
    run->record.epoch_samples = options->dataloader_drop_last ? samples - samples % across_ranks : samples;
}

vl_route vl_run_route(const vl_run *run)
{
    const vl_training_options *options = run->options;
    vl_route route = vl_session_route(&run->session, VL_TRAIN_SPLIT);
    route.first.ordering = vl_training_ordering(options);
    route.first.reduction = options->loss_reduction;
    route.first.epoch = run->record.epoch;
    route.first.first_sample = run->record.samples;
    route.first.micro_batch = (int32_t)run->method->micro_batch;
    route.first.accumulation = (int32_t)run->method->accumulation;
    route.epoch_samples = run->record.epoch_samples;
    route.steps =
        vl_divide_up(run->record.total_steps, run->method->updates) - run->record.step / run->method->updates;
    return route;
}

static void start_feed(vl_run *run)
{
    vl_route route = vl_run_route(run);
    if (!vl_run_is_over(run))
        run->packs = vl_feed_start(run->session.feed, &route);
}

/* NULL keeps the source's. */
static const char *trained_template(const vl_session *session)
{
    if (session->summary->chat_template)
        return session->summary->chat_template;
    const char *own = session->companions.chat_template;
    bool takes_chats = own && strstr(own, "<|im_start|>");
    return session->settings->training.save_chat_template && !takes_chats
               ? session->config.family->chat_template
               : NULL;
}

static vl_export describe_export(const vl_session *session)
{
    const vl_summary *summary = session->summary;
    const vl_tuning_options *tuning = &session->settings->tuning;
    return (vl_export){
        .loader = session->loader,
        .companions = &session->companions,
        .settings = {.data = summary,
                     .added_tokens = &summary->added_tokens,
                     .end_token = session->settings->training.end_token,
                     .chat_template = trained_template(session),
                     .labels = summary->classes.count ? &summary->classes : NULL,
                     .float32 = session->settings->training.save_precision == VL_SAVE_FP32},
        .adapter = {.base_model = session->settings->model.model_name_or_path,
                    .base_revision = VL_GIVEN(session->settings, model.model_revision)
                                         ? session->settings->model.model_revision
                                         : NULL,
                    .alpha = vl_lora_alpha(tuning),
                    .rank_stabilised = tuning->use_rslora,
                    .dropout = tuning->lora_dropout,
                    .bias = vl_lora_bias_name(tuning->lora_bias),
                    .bits = (int)tuning->bits,
                    .quant_type = vl_quant_type_name(tuning->quant_type),
                    .double_quant = tuning->double_quant},
    };
}

static vl_status plan(vl_run *run, vl_error *err)
{
    vl_session *session = &run->session;
    VL_TRY(vl_run_plan_memory(run, err));
    VL_TRY(vl_schedule_make(run->options, run->record.total_steps, &run->schedule, err));
    run->export = describe_export(session);
    /* A GPU trains and evaluates a bf16 model all along. */
    bool saves = run->options->save_final_model || run->options->save_strategy != VL_NEVER;
    if (session->rank == 0 && session->k->dtype == VL_F32 && saves)
        vl_export_warn_of_rounding(&run->export);
    return session->rank == 0 ? vl_check_disk(run, err) : VL_OK;
}

static vl_status save_config(const vl_settings *settings, vl_error *err)
{
    char *path = vl_path_join(settings->training.output_dir, "config.yaml");
    vl_status status = vl_file_write(path, settings->merged, strlen(settings->merged), err);
    free(path);
    return status;
}

static vl_status open_outputs(vl_run *run, vl_error *err)
{
    vl_session *session = &run->session;
    const vl_training_options *options = run->options;
    vl_saver_setup setup = {options->output_dir, session->ranks, session->store,
                            run->base,           vl_stop_flag(), options->save_total_limit,
                            run->uploads};
    run->saver = vl_saver_create(&setup, &run->export);
    VL_TRY(vl_optimizer_create(session->store, &run->optimizer, err));
    if (session->rank == 0) {
        if (options->save_config)
            VL_TRY(save_config(session->settings, err));
        VL_TRY(vl_journal_open(options, &run->record, &run->journal, err));
        run->wandb = vl_wandb_start(options);
    }
    vl_journal_list_skipped(run->journal, session->summary, &run->record);
    return VL_OK;
}

/* The first packs are prepared while the weights load. */
static vl_status prepare(vl_run *run, vl_error *err)
{
    vl_session *session = &run->session;
    VL_TRY(vl_session_agree(session, plan(run, err), err));
    VL_TRY(vl_session_agree(session, vl_check_like_rank_0(run, err), err));
    VL_TRY(vl_session_agree(session, vl_run_open_features(run, err), err));
    start_feed(run);
    if (session->rank == 0) {
        vl_report_batch(run->options, session->size);
        vl_log("Steps: %lld in all, %lld in an epoch, %.0f of warm-up", (long long)run->record.total_steps,
               (long long)vl_run_epoch_steps(run), run->schedule.warmup_steps);
    }
    VL_TRY(vl_session_load(session, NULL, err));
    VL_TRY(vl_run_restore(run, err));
    run->meter.peak_flops = session->k->peak_flops * session->size;
    return vl_session_agree(session, open_outputs(run, err), err);
}

static vl_status train(vl_run *run, vl_error *err)
{
    vl_signals_defer();
    run->saved_at = run->step_began_at = vl_seconds();
    for (;;) {
        VL_TRY(vl_run_edge(run, err));
        if (vl_run_is_over(run))
            return VL_OK;
        if (run->signalled || run->out_of_time) {
            vl_error_set(err, VL_STOPPED, "Stopped by %s", run->signalled ? "a signal" : "--max_run_minutes");
            return vl_session_agree(&run->session, VL_STOPPED, err);
        }
        VL_TRY(vl_run_step(run, err));
    }
}

static vl_status write_record(vl_run *run, const vl_record_contents *contents, vl_error *err)
{
    if (run->session.rank != 0)
        return VL_OK;
    run->record.resumable = false;
    vl_run_measure_memory(run);
    json_t *json = vl_record_to_json(&run->record, run->session.settings);
    vl_status status = vl_record_write(json, contents, run->options->output_dir, err);
    json_decref(json);
    return status;
}

/* A failure that all ranks share leaves the state of the last step's end, and that is worth keeping. */
static vl_status save_before_leaving(vl_run *run, vl_error *err)
{
    vl_error failure;
    if (vl_run_save_now(run, &failure) != VL_OK) {
        vl_error_advise(err, "%s", failure.message);
        err->status = VL_FAILED;
    } else if (run->record.step > 0 && run->saved_step == run->record.step) {
        vl_error_advise(err, "step %lld is saved, and the same command resumes from it",
                        (long long)run->record.step);
    }
    if (run->record.step > 0)
        write_record(run, &(vl_record_contents){0}, &failure);
    return vl_session_agree(&run->session, err->status, err);
}

static vl_status export_model(vl_run *run, vl_record_contents *written, vl_error *err)
{
    const vl_training_options *options = run->options;
    const vl_run_record *record = &run->record;
    char *checkpoint = NULL;
    vl_status status = VL_OK;
    if (options->load_best_model_at_end && record->best_step && record->best_step != record->step)
        status = vl_run_restore_best(run, &checkpoint, err);
    else if (run->resumed_from && record->step == run->first_step)
        checkpoint = vl_copy_text(run->resumed_from);
    else if (run->saved_step == record->step && record->step > run->first_step)
        checkpoint = vl_checkpoint_path(options->output_dir, record->step);
    if (status == VL_OK)
        status = vl_session_agree(
            &run->session, vl_saver_export(run->saver, checkpoint, options->final_model_folder, written, err),
            err);
    free(checkpoint);
    return status;
}

static void report_end(vl_run *run)
{
    const vl_session *session = &run->session;
    const vl_run_record *record = &run->record;
    vl_memory_usage usage = vl_run_measure_memory(run);
    if (run->profile.size)
        vl_log("Profile of step %lld:\n%s", (long long)record->step, run->profile.data);
    vl_log("Trained %lld steps on %lld tokens in %s; the peak of %s memory was %s", (long long)record->step,
           (long long)record->tokens, vl_duration(record->seconds).text, session->k->is_gpu ? "GPU" : "host",
           vl_size((double)usage.peak).text);
    vl_run_report_features(run);
    if (usage.shared)
        vl_log("note: another process shares the GPU, so that peak leaves out what the driver took");
    int64_t skipped = session->summary->skipped_count + (int64_t)json_array_size(record->skipped);
    if (skipped)
        vl_log("Skipped %lld record%s; skipped.jsonl lists why", (long long)skipped, vl_plural(skipped));
    if (!record->finished)
        return;
    vl_log("The %s is in %s", session->settings->tuning.lora_enable ? "adapter" : "model",
           run->options->final_model_folder);
    vl_report_serving(session->settings, &run->export);
}

static vl_status finish(vl_run *run, vl_error *err)
{
    vl_session *session = &run->session;
    VL_TRY(vl_session_agree(session, vl_saver_finish(run->saver, err), err));
    vl_record_contents written = {0};
    if (run->options->save_final_model && export_model(run, &written, err) != VL_OK)
        return save_before_leaving(run, err);
    run->record.finished = run->options->save_final_model;
    vl_status status = write_record(run, &written, err);
    vl_record_contents_free(&written);
    VL_TRY(vl_session_agree(session, status, err));
    if (session->rank == 0)
        report_end(run);
    return VL_OK;
}

static void report_finished(const vl_run *run)
{
    vl_log("This run is already finished; its model is in %s", run->options->final_model_folder);
    if (VL_CHOSEN(run->session.settings, training.save_precision))
        vl_log("note: that model keeps its precision; for another, give its last checkpoint as "
               "--resume_from_checkpoint, with a new --output_dir");
}

static vl_status start_to_end(vl_run *run, vl_error *err)
{
    vl_session *session = &run->session;
    VL_TRY(vl_session_open(session, err));
    vl_settle_rates(session->settings);
    vl_settle_batch(session);
    VL_TRY(vl_method_open(session, &run->method, err));
    vl_run_size_epoch(run);
    VL_TRY(vl_session_agree(session, vl_check_run(run, err), err));
    VL_TRY(vl_run_find_place(run, err));
    if (run->record.finished) {
        if (session->rank == 0)
            report_finished(run);
        return VL_OK;
    }
    VL_TRY(prepare(run, err));
    vl_status status = train(run, err);
    vl_ranks_be_patient(session->ranks, true);
    if (status == VL_OK)
        return finish(run, err);
    return session->failure_is_shared ? save_before_leaving(run, err) : status;
}

/* A failed upload fails a run that went well otherwise. */
static vl_status finish_reporting(vl_run *run, vl_status status, vl_error *err)
{
    vl_wandb_finish(run->wandb);
    vl_error failure;
    if (vl_uploads_finish(run->uploads, &failure) == VL_OK)
        return status;
    if (status == VL_OK)
        *err = failure;
    else
        vl_warn("%s", failure.message);
    return status == VL_OK ? VL_FAILED : status;
}

static vl_status close_run(vl_run *run, vl_status status, vl_error *err)
{
    vl_method_close(run->method);
    vl_packs_close(run->packs);
    vl_saver_destroy(run->saver);
    vl_base_weights_close(run->base);
    vl_optimizer_destroy(run->optimizer);
    vl_journal_close(run->journal);
    vl_shards_close(run->resumed_state);
    bool together = status == VL_OK || run->session.failure_is_shared;
    vl_ranks *ranks = vl_session_close_but_ranks(&run->session);
    if (together)
        vl_ranks_let_rank_0_finish(ranks);
    else
        vl_ranks_leave(ranks);
    status = finish_reporting(run, status, err);
    if (together)
        vl_ranks_leave(ranks);
    vl_folder_lock_release(run->lock);
    vl_step_results_free(&run->results);
    json_decref(run->values);
    vl_record_free(&run->record);
    vl_buffer_free(&run->profile);
    free(run->resumed_from);
    return status;
}

vl_status vl_train_command(vl_settings *settings, vl_error *err)
{
    VL_TRY(vl_check_flags(settings, err));
    VL_TRY(vl_training_settle(settings, err));
    if (settings->training.dry_run)
        return vl_dry_run(settings, err);
    vl_signals_catch();
    vl_run run = {.session = {settings},
                  .options = &settings->training,
                  .values = json_object(),
                  .started_at = vl_seconds()};
    vl_record_init(&run.record);
    vl_status status = vl_session_report(&run.session, start_to_end(&run, err), err);
    return close_run(&run, status, err);
}
