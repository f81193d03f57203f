#include "train/loop/run.h"

#include "kernels/profile.h"
#include "shared/base/log.h"
#include "shared/base/random.h"
#include "train/report/gradients.h"
#include "train/report/means.h"
#include "train/session/signals.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_NAMED_BYTES = 1200, EXAMPLES_EVERY_SECONDS = 60 };

/* What the ranks add up once in a step. The last fields count the ranks for which something is so. */
typedef struct {
    double squares[VL_PARTS], loss, share, tokens, media, flops;
    double nonfinite_losses, faults, failed, signalled, out_of_time, save_is_due;
} step_sums;

static bool is_older(double since, double minutes)
{
    return minutes > 0 && vl_seconds() - since >= minutes * 60;
}

static void add_local_sums(const vl_run *run, step_sums *sums)
{
    const vl_step_results *results = &run->results;
    for (size_t i = 0; i < results->samples.count; i++) {
        const vl_sample_result *sample = &results->samples.items[i];
        if (!sample->outcome) {
            sums->faults++;
            continue;
        }
        sums->loss += vl_result_loss(sample);
        sums->share += sample->entry.loss_share;
        sums->nonfinite_losses += !isfinite(sample->outcome->loss);
    }
    sums->tokens = results->tokens;
    sums->media = results->media;
    sums->flops = results->flops;
    sums->failed = results->status != VL_OK;
    sums->signalled = *vl_stop_flag();
    sums->out_of_time = is_older(run->started_at, run->options->max_run_minutes);
    sums->save_is_due = is_older(run->saved_at, run->options->save_every_minutes);
}

static vl_status admit_faults(vl_run *run, vl_error *err)
{
    size_t listed = json_array_size(run->record.skipped);
    vl_status status = vl_passes_admit_faults(&run->session, &run->results, run->record.skipped, err);
    if (json_array_size(run->record.skipped) != listed)
        vl_journal_list_skipped(run->journal, run->session.summary, &run->record);
    return status;
}

/* Their pictures take time to copy, so the report gets them now and then, and from the last batch. */
static bool wants_examples(const vl_run *run)
{
    const vl_run_record *record = &run->record;
    return run->journal &&
           (run->examples_at == 0 || vl_seconds() - run->examples_at > EXAMPLES_EVERY_SECONDS ||
            record->total_steps - record->step <= run->method->updates);
}

static vl_status run_method(vl_run *run, uint64_t key, vl_error *err)
{
    const vl_run_record *record = &run->record;
    json_object_clear(run->values);
    vl_method_step step = {run->packs,
                           record->epoch_samples,
                           true,
                           key,
                           record->step,
                           record->total_steps,
                           vl_record_epochs(record),
                           &run->results,
                           run->values,
                           wants_examples(run) ? json_array() : NULL};
    vl_status status = run->method->kind->run(run->method, &step, err);
    if (status == VL_OK && json_array_size(step.examples)) {
        vl_journal_keep_examples(run->journal, record->step + 1, step.examples);
        run->examples_at = vl_seconds();
    }
    json_decref(step.examples);
    return status;
}

/* Runs the passes, and leaves the gradient of the weighted sum of losses in the store. */
static vl_status find_gradient(vl_run *run, uint64_t key, step_sums *sums, vl_error *err)
{
    vl_session *session = &run->session;
    VL_TRY(run_method(run, key, err));
    VL_TRY(vl_optimizer_measure(run->optimizer, sums->squares, err));
    VL_TRY(vl_model_collect(session->model, err));
    add_local_sums(run, sums);
    vl_ranks_reduce(session->ranks, VL_SUM, (double *)sums, sizeof *sums / sizeof(double));
    vl_ranks_reduce(session->ranks, VL_LARGEST, &run->results.waited_seconds, 1);
    run->signalled = sums->signalled > 0;
    if (run->signalled)
        vl_signals_share();
    run->out_of_time = sums->out_of_time > 0;
    run->save_is_due = run->save_is_due || sums->save_is_due > 0;
    if (sums->failed > 0) {
        *err = run->results.err;
        return vl_session_agree(session, run->results.status, err);
    }
    return sums->faults > 0 ? admit_faults(run, err) : VL_OK;
}

static double gradient_norm(const step_sums *sums)
{
    double squares = 0;
    for (vl_model_part part = 0; part < VL_PARTS; part++)
        squares += sums->squares[part];
    return sqrt(squares) / sums->share;
}

static void update_weights(vl_run *run, uint64_t key, const step_sums *sums)
{
    const vl_training_options *options = run->options;
    double share = vl_schedule_share(&run->schedule, run->record.step);
    /* As torch.nn.utils.clip_grad_norm_ does it. */
    double clipping =
        options->max_grad_norm > 0 ? fmin(1, options->max_grad_norm / (gradient_norm(sums) + 1e-6)) : 1;
    /* A step of text alone gives the tower and the merger no gradient, and PyTorch then leaves them alone. */
    int64_t number = ++run->record.updates;
    int64_t media_number = sums->media > 0 ? ++run->record.media_updates : 0;
    vl_update update = {
        .options = options,
        .learning_rates = {[VL_DECODER] = options->learning_rate * share,
                           [VL_TOWER] = options->vision_lr * share,
                           [VL_MERGER] = options->merger_lr * share,
                           [VL_HEAD] = options->head_lr * share},
        .raised_ratio = run->session.settings->tuning.loraplus_lr_ratio,
        .embedding_rate = run->session.settings->tuning.loraplus_lr_embedding * share,
        .numbers = {[VL_DECODER] = number,
                    [VL_TOWER] = media_number,
                    [VL_MERGER] = media_number,
                    [VL_HEAD] = number},
        .gradient_scale = clipping / sums->share,
        .key = key,
    };
    vl_optimizer_update(run->optimizer, &update);
}

/* Those whose loss is not finite, or all if only the gradient shows it. */
static char *name_suspects(vl_run *run, const step_sums *sums)
{
    vl_buffer mine = {0}, all = {0};
    for (size_t i = 0; i < run->results.samples.count; i++) {
        const vl_sample_result *sample = &run->results.samples.items[i];
        if (sample->outcome && (sums->nonfinite_losses == 0 || !isfinite(sample->outcome->loss)))
            vl_buffer_printf(&mine, " %s", sample->entry.sample.place);
    }
    vl_ranks_concatenate(run->session.ranks, &all, mine.data, mine.size);
    if (all.size > MOST_NAMED_BYTES) {
        vl_buffer_truncate(&all, MOST_NAMED_BYTES);
        vl_buffer_append_text(&all, "...");
    }
    char *text = vl_format("%s:%s", sums->nonfinite_losses > 0 ? "nor is the loss of" : "its records are",
                           all.size ? all.data : "");
    vl_buffer_free(&mine);
    vl_buffer_free(&all);
    return text;
}

static vl_status withhold_update(vl_run *run, const step_sums *sums, vl_error *err)
{
    char *suspects = name_suspects(run, sums);
    long long step = run->record.step + 1;
    if (run->session.rank == 0)
        vl_warn("step %lld changes no weight, since its gradient is not finite; %s", step, suspects);
    free(suspects);
    if (run->record.nonfinite_steps + 1 < run->options->max_nonfinite_steps)
        return VL_OK;
    /* The weights themselves may be the cause, so they must not replace a good checkpoint. */
    run->must_not_save = true;
    vl_error_set(
        err, VL_FAILED,
        "the gradient was not finite in %lld steps in a row, up to step %lld, and nothing more is saved; "
        "look at the records named above, lower --learning_rate, or raise --max_nonfinite_steps",
        (long long)run->record.nonfinite_steps + 1, step);
    return vl_session_agree(&run->session, VL_FAILED, err);
}

static void advance(vl_run *run, const step_sums *sums, bool finite)
{
    vl_run_record *record = &run->record;
    record->step++;
    record->samples += record->step % run->method->updates ? 0 : run->batch;
    if (record->samples >= record->epoch_samples) {
        record->epoch++;
        record->samples = 0;
    }
    if (sums->share > 0)
        record->nonfinite_steps = finite ? 0 : record->nonfinite_steps + 1;
    if (finite) {
        double loss = sums->loss / sums->share;
        record->loss = (vl_loss_sum){record->loss.sum + loss, record->loss.steps + 1};
        record->unlogged_loss =
            (vl_loss_sum){record->unlogged_loss.sum + loss, record->unlogged_loss.steps + 1};
    }
    double now = vl_seconds(), seconds = now - run->step_began_at;
    run->step_began_at = now;
    record->tokens += (int64_t)sums->tokens;
    record->flops += sums->flops;
    record->seconds += seconds;
    if (vl_tasks[run->session.summary->task].rolls_out)
        json_object_set_new(
            run->values, "update_seconds",
            vl_json_number(seconds - run->method->rollout_seconds - run->results.waited_seconds));
    vl_means_add(record->unlogged_values, run->values, 1);
    vl_meter_add(&run->meter,
                 (vl_effort){1, seconds, sums->tokens, sums->flops, run->results.waited_seconds});
}

void vl_run_log(vl_run *run, json_t *values)
{
    json_t *entry = json_pack("{s:I, s:f}", "step", (json_int_t)run->record.step, "epoch",
                              vl_record_epochs(&run->record));
    json_object_update_missing_new(entry, values);
    vl_journal_add(run->journal, entry);
    json_array_append_new(run->record.history, entry);
}

static void log_step(vl_run *run, const step_sums *sums, double loss)
{
    json_t *values = json_object();
    double rate = run->options->learning_rate * vl_schedule_share(&run->schedule, run->record.step - 1);
    json_object_set_new(values, "loss", vl_json_number(loss));
    json_object_set_new(values, "grad_norm", vl_json_number(gradient_norm(sums)));
    json_object_set_new(values, "learning_rate", vl_json_number(rate));
    for (vl_model_part part = 0; part < VL_PARTS; part++) {
        char *key = vl_format("grad_norm_%s", vl_part_name(part));
        if (sums->squares[part] != 0)
            json_object_set_new(values, key, vl_json_number(sqrt(sums->squares[part]) / sums->share));
        free(key);
    }
    vl_meter_log(&run->meter, values);
    json_object_set_new(values, "elapsed_seconds", vl_json_number(vl_seconds() - run->started_at));
    if (json_object_size(run->record.unlogged_values))
        json_object_set_new(values, "num_tokens", json_integer(run->record.tokens));
    vl_means_report(run->record.unlogged_values, "", values);
    json_object_clear(run->record.unlogged_values);
    vl_run_log(run, values);
    run->record.unlogged_loss = (vl_loss_sum){0};
}

static void report(vl_run *run, const step_sums *sums)
{
    const vl_training_options *options = run->options;
    const vl_run_record *record = &run->record;
    bool logs = vl_run_is_due(run, options->logging_strategy, options->logging_steps) ||
                (options->logging_first_step && record->step == 1);
    double loss =
        record->unlogged_loss.steps ? record->unlogged_loss.sum / (double)record->unlogged_loss.steps : NAN;
    if (logs)
        log_step(run, sums, loss);
    if (run->session.rank == 0)
        vl_meter_show(&run->meter,
                      (vl_standing){record->step, record->total_steps, vl_record_epochs(record), loss,
                                    json_array_get(record->history, json_array_size(record->history) - 1)},
                      logs);
}

static vl_status dump_gradients(vl_run *run, const step_sums *sums, vl_error *err)
{
    vl_session *session = &run->session;
    double scale = sums->share > 0 ? 1 / sums->share : 0;
    return vl_session_agree(
        session, vl_gradients_write(session->store, session->ranks, scale, run->options->dump_gradients, err),
        err);
}

vl_status vl_run_step(vl_run *run, vl_error *err)
{
    const vl_training_options *options = run->options;
    uint64_t key = vl_random((uint64_t)options->seed, (uint64_t)run->record.step);
    step_sums sums = {0};
    if (options->profile)
        VL_TRY(vl_profile_report(run->session.k, NULL, err));
    VL_TRY(find_gradient(run, key, &sums, err));
    if (options->dump_gradients && run->record.step == run->first_step)
        VL_TRY(dump_gradients(run, &sums, err));

    bool finite = isfinite(gradient_norm(&sums)) && isfinite(sums.loss);
    if (finite)
        update_weights(run, vl_random(key, UINT64_MAX - 1), &sums);
    else if (sums.share > 0)
        VL_TRY(withhold_update(run, &sums, err));
    advance(run, &sums, finite);
    report(run, &sums);

    if (!options->profile)
        return VL_OK;
    vl_buffer_truncate(&run->profile, 0);
    return vl_profile_report(run->session.k, &run->profile, err);
}
