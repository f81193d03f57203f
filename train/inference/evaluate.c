#include "train/inference/inference.h"

#include "shared/base/log.h"
#include "shared/base/progress.h"
#include "shared/files/json.h"
#include "train/inference/scoring.h"
#include "train/page/answers.h"
#include "train/session/passes.h"
#include "train/session/signals.h"

#include <stdio.h>
#include <stdlib.h>

/* These sums add up across ranks, as do the objective's, which follow them. */
enum { LOSS, SHARE, SAMPLES, OWN_SUMS };

static size_t count_sums(const vl_session *session)
{
    return OWN_SUMS + (session->objective->count_sums ? session->objective->count_sums(session->summary) : 0);
}

static void tally(const vl_session *session, const vl_sample_result *result, double *sums)
{
    sums[LOSS] += result->entry.loss_weight * result->outcome->loss;
    sums[SHARE] += result->entry.loss_share;
    sums[SAMPLES]++;
    if (session->objective->tally)
        session->objective->tally(session->summary, result->entry.sample.target, result->outcome,
                                  sums + OWN_SUMS);
}

static json_t *metrics_of(const vl_session *session, const double *sums)
{
    json_t *metrics = json_pack("{s:o}", "eval_loss", vl_json_number(sums[LOSS] / sums[SHARE]));
    if (session->objective->add_metrics)
        session->objective->add_metrics(session->summary, sums + OWN_SUMS, sums[SAMPLES], metrics);
    return metrics;
}

json_t *vl_empty_metrics(const vl_session *session)
{
    double *sums = vl_allocate(count_sums(session), sizeof *sums);
    json_t *metrics = metrics_of(session, sums);
    free(sums);
    const vl_strings *scores = &session->settings->training.metrics;
    for (size_t i = 0; i < scores->count; i++) {
        char *key = vl_format("eval_%s", scores->items[i]);
        json_object_set_new(metrics, key, json_null());
        free(key);
    }
    return metrics;
}

static vl_status evaluate_step(vl_session *session, vl_packs *packs, vl_step_results *results,
                               json_t *skipped, double *sums, vl_error *err)
{
    VL_TRY(vl_passes_run(session, packs, (vl_pass){.training = false}, INT64_MAX, results, err));
    VL_TRY(vl_model_collect(session->model, err));
    if (results->status == VL_OK && *vl_stop_flag())
        results->status = vl_fail(&results->err, VL_STOPPED, "Stopped by a signal");
    if (vl_session_agree(session, results->status, &results->err) != VL_OK) {
        *err = results->err;
        return err->status;
    }
    for (size_t i = 0; i < results->samples.count; i++)
        if (results->samples.items[i].outcome)
            tally(session, &results->samples.items[i], sums);
    return vl_passes_admit_faults(session, results, skipped, err);
}

static vl_status evaluate_steps(vl_session *session, const vl_route *route, json_t *skipped, double *sums,
                                vl_error *err)
{
    vl_packs *packs = vl_feed_start(session->feed, route);
    vl_progress *progress =
        session->rank == 0 ? vl_progress_start("Evaluating", "batches", route->steps) : NULL;
    vl_step_results results = {0};
    vl_status status = VL_OK;
    for (int64_t step = 0; status == VL_OK && step < route->steps; step++) {
        status = evaluate_step(session, packs, &results, skipped, sums, err);
        if (progress)
            vl_progress_add(progress, 1);
    }
    if (progress)
        vl_progress_finish(progress);
    vl_step_results_free(&results);
    vl_packs_close(packs);
    return status;
}

vl_status vl_evaluate(vl_session *session, vl_split split, json_t *skipped, json_t **metrics, json_t **review,
                      vl_error *err)
{
    double started = vl_seconds();
    vl_route route = vl_session_route(session, split);
    double *sums = vl_allocate(count_sums(session), sizeof *sums);
    vl_status status = evaluate_steps(session, &route, skipped, sums, err);
    json_t *scores = json_object();
    *review = NULL;
    if (status == VL_OK && session->settings->training.metrics.count)
        status = vl_score_split(session, split, scores, review, err);
    if (status == VL_OK) {
        vl_ranks_reduce(session->ranks, VL_SUM, sums, count_sums(session));
        *metrics = metrics_of(session, sums);
        json_object_update(*metrics, scores);
        json_object_set_new(*metrics, "eval_samples", json_integer((json_int_t)sums[SAMPLES]));
        json_object_set_new(*metrics, "eval_runtime", vl_json_number(vl_seconds() - started));
    }
    json_decref(scores);
    free(sums);
    return status;
}

static vl_status evaluate_and_print(vl_session *session, vl_error *err)
{
    vl_plan_request request = vl_session_request(session);
    VL_TRY(vl_session_load(session, &request, err));
    json_t *skipped = json_array(), *metrics = NULL, *review = NULL;
    vl_status status = vl_evaluate(session, vl_inference_split(session), skipped, &metrics, &review, err);
    if (status == VL_OK && session->rank == 0) {
        json_dumpf(metrics, stdout, 0);
        putchar('\n');
        const vl_model_options *model = &session->settings->model;
        if (session->settings->command.html)
            status = vl_answers_write_page(session->settings->command.html,
                                           model->adapter ? model->adapter : model->model_name_or_path,
                                           review, err);
    }
    json_decref(review);
    json_decref(metrics);
    json_decref(skipped);
    return status;
}

vl_status vl_infer(vl_settings *settings, vl_status (*use)(vl_session *session, vl_error *err), vl_error *err)
{
    /* These are for training, and would else apply where --data_path is the only data. */
    vl_settings_unset(settings, VL_OPTION(data.random_crop));
    vl_settings_unset(settings, VL_OPTION(data.random_flip));
    vl_settings_unset(settings, VL_OPTION(data.rand_augment));
    VL_TRY(vl_session_settle(settings, true, err));
    vl_session session = {settings, .frozen = true};
    vl_status status = vl_session_open(&session, err);
    status = vl_session_report(&session, status == VL_OK ? use(&session, err) : status, err);
    vl_session_close(&session);
    return status;
}

vl_status vl_eval_command(vl_settings *settings, vl_error *err)
{
    if (settings->training.metrics.count)
        VL_TRY(vl_generation_settle(settings, err));
    else if (settings->command.html)
        return vl_fail(err, VL_USAGE, "--html shows scored answers, and so needs --metrics");
    return vl_infer(settings, evaluate_and_print, err);
}
