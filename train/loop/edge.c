#include "train/loop/run.h"

#include "shared/base/log.h"
#include "train/inference/inference.h"
#include "train/session/device.h"

#include <math.h>
#include <string.h>

static bool stopped_early(const vl_run *run)
{
    int64_t patience = run->options->early_stopping_patience;
    return patience > 0 && run->record.stale_evaluations >= patience;
}

bool vl_run_is_over(const vl_run *run)
{
    int64_t epochs = run->options->max_epochs;
    return run->record.step >= run->record.total_steps || (epochs && run->record.epoch >= epochs) ||
           stopped_early(run);
}

int64_t vl_run_steps_in(const vl_run *run, double interval)
{
    return (int64_t)(interval >= 1 ? interval : ceil(interval * (double)run->record.total_steps));
}

bool vl_run_is_due(const vl_run *run, vl_strategy strategy, double interval)
{
    const vl_run_record *record = &run->record;
    if (record->step == 0 || (strategy != VL_BY_STEPS && strategy != VL_BY_EPOCH))
        return false;
    if (vl_run_is_over(run))
        return true;
    if (strategy == VL_BY_EPOCH)
        return record->samples == 0 && record->step % run->method->updates == 0;
    return interval > 0 && record->step % vl_run_steps_in(run, interval) == 0;
}

/* As transformers' Trainer and its EarlyStoppingCallback do it. A metric that is not finite is no gain. */
static void track_best(vl_run *run, const json_t *metric)
{
    vl_run_record *record = &run->record;
    double value = json_number_value(metric);
    double gain = record->best_step ? value - record->best_metric : 0;
    gain = run->options->greater_is_better ? gain : -gain;
    bool is_first = json_is_number(metric) && !record->best_step;
    bool is_better = is_first || (json_is_number(metric) && gain > 0);
    bool counts = is_first || (is_better && gain > run->options->early_stopping_threshold);
    record->stale_evaluations = counts ? 0 : record->stale_evaluations + 1;
    if (is_better) {
        record->best_step = record->step;
        record->best_metric = value;
    }
}

static void show_metrics(const vl_run *run, json_t *metrics)
{
    vl_buffer line = {0};
    vl_buffer_printf(&line, "Evaluation at step %lld:", (long long)run->record.step);
    for (void *at = json_object_iter(metrics); at; at = json_object_iter_next(metrics, at)) {
        const char *name = json_object_iter_key(at) + strlen("eval_");
        json_t *value = json_object_iter_value(at);
        if (!vl_ends_with(name, "_macro") && strcmp(name, "runtime") != 0 && !json_is_integer(value))
            vl_buffer_printf(&line, "  %s %.4f", name, json_is_real(value) ? json_real_value(value) : NAN);
    }
    vl_log("%s", line.data);
    if (stopped_early(run))
        vl_log("Stopping early: %s has not improved in %lld evaluations", run->options->metric_for_best_model,
               (long long)run->record.stale_evaluations);
    vl_buffer_free(&line);
}

static vl_status evaluate(vl_run *run, vl_error *err)
{
    vl_run_record *record = &run->record;
    double started = vl_seconds();
    json_t *metrics = NULL, *review = NULL;
    vl_method_step when = {
        .step = record->step, .total_steps = record->total_steps, .epochs = vl_record_epochs(record)};
    vl_status status = vl_evaluate(run->method, VL_EVAL_SPLIT, when, record->skipped, &metrics, &review, err);
    vl_journal_list_skipped(run->journal, run->session.summary, record);
    VL_TRY(status);
    vl_journal_keep_review(run->journal, record->step, review);
    json_decref(review);
    record->evaluated_step = record->step;
    if (record->step > 0 && run->options->eval_strategy != VL_NEVER)
        track_best(run, json_object_get(metrics, run->options->metric_for_best_model));
    if (run->session.rank == 0)
        show_metrics(run, metrics);
    vl_run_log(run, metrics);
    run->step_began_at += vl_seconds() - started;
    return VL_OK;
}

static bool evaluation_is_due(const vl_run *run)
{
    const vl_training_options *options = run->options;
    const vl_run_record *record = &run->record;
    if (!run->session.summary->splits[VL_EVAL_SPLIT].samples || record->evaluated_step == record->step)
        return false;
    if (record->step == 0)
        return options->eval_on_start;
    double elapsed = options->eval_strategy == VL_BY_EPOCH ? vl_record_epochs(record) : (double)record->step;
    return (elapsed >= options->eval_delay &&
            vl_run_is_due(run, options->eval_strategy, options->eval_steps)) ||
           (options->do_eval && vl_run_is_over(run));
}

bool vl_run_saves_best(const vl_run *run)
{
    return run->options->load_best_model_at_end || run->options->save_strategy == VL_WHEN_BEST;
}

bool vl_run_wants_best(const vl_run *run)
{
    return vl_run_saves_best(run) || VL_GIVEN(run->session.settings, training.metric_for_best_model);
}

vl_memory_usage vl_run_measure_memory(vl_run *run)
{
    vl_memory_usage usage = vl_session_usage(&run->session);
    run->record.allocated_bytes = usage.allocated;
    run->record.peak_bytes = usage.peak;
    return usage;
}

static vl_status check_saver(vl_run *run, vl_status status, vl_error *err)
{
    if (status == VL_OK)
        return VL_OK;
    run->must_not_save = true;
    run->saved_step = -1;
    return vl_session_agree(&run->session, status, err);
}

static vl_status save(vl_run *run, vl_save_request request, vl_error *err)
{
    vl_session *session = &run->session;
    vl_run_record *record = &run->record;
    request.asked_at = vl_seconds();
    vl_ranks_be_patient(session->ranks, true);
    /* The record names the best checkpoint only if that is there. */
    VL_TRY(check_saver(run, vl_saver_finish(run->saver, err), err));
    record->resumable = request.optimizer;
    vl_run_measure_memory(run);
    request.step = record->step;
    request.best_step = vl_run_wants_best(run) ? record->best_step : 0;
    record->method_state = request.optimizer ? vl_method_keep(run->method, record->step) : NULL;
    if (session->rank == 0)
        request.record = vl_record_to_json(record, session->settings);
    json_decref(record->method_state);
    record->method_state = NULL;
    VL_TRY(check_saver(run, vl_saver_begin(run->saver, request, err), err));
    vl_ranks_barrier(session->ranks); /* a pass would not wait as long for a rank that still writes */
    run->saved_step = request.optimizer ? record->step : run->saved_step;
    run->scheduled_step = record->step;
    run->saved_at = vl_seconds();
    run->save_is_due = false;
    return VL_OK;
}

vl_status vl_run_save_now(vl_run *run, vl_error *err)
{
    if (run->saved_step != run->record.step && !run->must_not_save)
        VL_TRY(save(run, (vl_save_request){.masters = true, .optimizer = true}, err));
    return check_saver(run, vl_saver_finish(run->saver, err), err);
}

static vl_status save_if_due(vl_run *run, vl_error *err)
{
    const vl_training_options *options = run->options;
    const vl_run_record *record = &run->record;
    if (run->scheduled_step == record->step)
        return VL_OK;
    run->save_is_due = run->save_is_due || vl_run_is_due(run, options->save_strategy, options->save_steps);
    bool keeps_best = record->best_step == record->step && vl_run_saves_best(run);
    bool stops = (run->signalled || run->out_of_time) && !vl_run_is_over(run);
    /* After a step that was not finite, the weights are in doubt until the next one is. */
    if (!keeps_best && (!run->save_is_due || record->nonfinite_steps > 0))
        return VL_OK;
    bool optimizer = !options->save_only_model || stops;
    return save(run,
                (vl_save_request){.model = true,
                                  .masters = optimizer || options->load_best_model_at_end,
                                  .optimizer = optimizer},
                err);
}

/* A snapshot pays only if training goes on after a save. It is begun after the first step, which it would
 * slow. */
static void prepare_for_saving(vl_run *run)
{
    const vl_training_options *options = run->options;
    const vl_session *session = &run->session;
    const vl_run_record *record = &run->record;
    bool saves_on_the_way =
        options->save_every_minutes > 0 || vl_run_saves_best(run) ||
        (options->save_strategy == VL_BY_STEPS && options->save_steps > 0 &&
         vl_run_steps_in(run, options->save_steps) < record->total_steps) ||
        (options->save_strategy == VL_BY_EPOCH && record->total_steps > vl_run_epoch_steps(run));
    if (!saves_on_the_way)
        return;
    int64_t room = vl_host_free_bytes(session->k, vl_ranks_launch(session->ranks)) / 2;
    if (!session->k->is_gpu)
        room = VL_MIN(room, session->plan.budget - session->plan.total_bytes);
    if (vl_saver_state_bytes(run->saver) <= room)
        vl_saver_start_pinning(run->saver);
    else if (session->rank == 0)
        vl_log(
            "note: the host cannot spare %s for a copy of the state, so training will wait while checkpoints "
            "are written",
            vl_size((double)vl_saver_state_bytes(run->saver)).text);
}

vl_status vl_run_edge(vl_run *run, vl_error *err)
{
    if (run->record.step == run->first_step + 1)
        prepare_for_saving(run);
    VL_TRY(check_saver(run, vl_saver_advance(run->saver, err), err));
    if (evaluation_is_due(run))
        VL_TRY(evaluate(run, err));
    return save_if_due(run, err);
}
