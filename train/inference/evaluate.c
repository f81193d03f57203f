#include "train/inference/inference.h"

#include "shared/base/log.h"
#include "shared/files/json.h"
#include "train/inference/scoring.h"
#include "train/page/answers.h"
#include "train/report/means.h"
#include "train/session/signals.h"

#include <stdio.h>
#include <stdlib.h>

/* These sums add up across ranks, as do the objective's, which follow them. */
enum { LOSS, SHARE, SAMPLES, OWN_SUMS };

static size_t count_sums(const vl_session *session)
{
    return OWN_SUMS + (session->objective->count_sums ? session->objective->count_sums(session->summary) : 0);
}

static void tally(const vl_session *session, const vl_sample_result *result, bool is_new, double *sums)
{
    sums[LOSS] += vl_result_loss(result);
    sums[SHARE] += result->entry.loss_share;
    sums[SAMPLES] += is_new;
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

json_t *vl_empty_metrics(const vl_method *method)
{
    const vl_session *session = method->session;
    double *sums = vl_allocate(count_sums(session), sizeof *sums);
    json_t *metrics = metrics_of(session, sums);
    free(sums);
    json_t *values = json_object();
    if (method->kind->name_values)
        method->kind->name_values(method, values);
    vl_means_report(values, "eval_", metrics);
    json_decref(values);
    const vl_strings *scores = &session->settings->training.metrics;
    for (size_t i = 0; i < scores->count; i++) {
        char *key = vl_format("eval_%s", scores->items[i]);
        json_object_set_new(metrics, key, json_null());
        free(key);
    }
    return metrics;
}

static vl_status evaluate_step(vl_method *method, const vl_method_step *step, json_t *skipped, double *sums,
                               json_t *means, vl_error *err)
{
    vl_session *session = method->session;
    vl_step_results *results = step->results;
    json_object_clear(step->values);
    VL_TRY(method->kind->run(method, step, err));
    VL_TRY(vl_model_collect(session->model, err));
    if (results->status == VL_OK && *vl_stop_flag())
        results->status = vl_fail(&results->err, VL_STOPPED, "Stopped by a signal");
    if (vl_session_agree(session, results->status, &results->err) != VL_OK) {
        *err = results->err;
        return err->status;
    }
    double before = sums[SAMPLES];
    const vl_sample_result *all = results->samples.items;
    for (size_t i = 0; i < results->samples.count; i++) /* a long group may have run in several pieces */
        if (all[i].outcome)
            tally(session, &all[i], i == 0 || all[i].entry.ordinal != all[i - 1].entry.ordinal, sums);
    double samples = sums[SAMPLES] - before;
    vl_ranks_reduce(session->ranks, VL_SUM, &samples, 1);
    vl_means_add(means, step->values, samples);
    return vl_passes_admit_faults(session, results, skipped, err);
}

static vl_status evaluate_steps(vl_method *method, const vl_route *route, vl_method_step when,
                                json_t *skipped, double *sums, json_t *means, vl_error *err)
{
    vl_session *session = method->session;
    vl_packs *packs = vl_feed_start(session->feed, route);
    vl_progress *progress =
        session->rank == 0 ? vl_progress_start("Evaluating", "batches", route->steps) : NULL;
    vl_step_results results = {0};
    /* Every evaluation draws with the same key, so that only the weights make them differ. */
    vl_method_step step = {
        packs,        INT64_MAX,        false,       ~(uint64_t)session->settings->training.seed,
        when.step,    when.total_steps, when.epochs, &results,
        json_object()};
    vl_status status = VL_OK;
    for (int64_t done = 0; status == VL_OK && done < route->steps; done++) {
        status = evaluate_step(method, &step, skipped, sums, means, err);
        vl_progress_add(progress, 1);
    }
    vl_progress_finish(progress);
    json_decref(step.values);
    vl_step_results_free(&results);
    vl_packs_close(packs);
    return status;
}

vl_status vl_evaluate(vl_method *method, vl_split split, vl_method_step when, json_t *skipped,
                      json_t **metrics, json_t **review, vl_error *err)
{
    vl_session *session = method->session;
    double started = vl_seconds();
    vl_route route = vl_session_route(session, split);
    double *sums = vl_allocate(count_sums(session), sizeof *sums);
    json_t *scores = json_object(), *means = json_object();
    vl_status status = evaluate_steps(method, &route, when, skipped, sums, means, err);
    *review = NULL;
    if (status == VL_OK && session->settings->training.metrics.count)
        status = vl_score_split(session, split, scores, review, err);
    if (status == VL_OK) {
        vl_ranks_reduce(session->ranks, VL_SUM, sums, count_sums(session));
        *metrics = metrics_of(session, sums);
        json_object_update(*metrics, scores);
        vl_means_report(means, "eval_", *metrics);
        json_object_set_new(*metrics, "eval_samples", json_integer((json_int_t)sums[SAMPLES]));
        json_object_set_new(*metrics, "eval_runtime", vl_json_number(vl_seconds() - started));
    }
    json_decref(means);
    json_decref(scores);
    free(sums);
    return status;
}

static vl_status evaluate_and_print(vl_method *method, vl_error *err)
{
    vl_session *session = method->session;
    vl_plan_request request = vl_session_request(session);
    vl_request_groups(&request, session);
    VL_TRY(vl_session_load(session, &request, err));
    json_t *skipped = json_array(), *metrics = NULL, *review = NULL;
    vl_status status = vl_evaluate(method, vl_inference_split(session), (vl_method_step){0}, skipped,
                                   &metrics, &review, err);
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

static vl_status evaluate_session(vl_session *session, vl_error *err)
{
    vl_method *method;
    vl_status status = vl_method_open(session, &method, err);
    if (status == VL_OK)
        status = evaluate_and_print(method, err);
    vl_method_close(method);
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
    return vl_infer(settings, evaluate_session, err);
}
