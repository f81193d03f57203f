#include "train/inference/inference.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/safetensors.h"
#include "shared/options/catalog.h"
#include "train/inference/lines.h"
#include "train/inference/output.h"
#include "train/inference/question.h"
#include "train/session/passes.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    vl_session *session;
    vl_output *output;
    vl_progress *progress;
    json_t *skipped;
    bool prints_text; /* the answer to one question, in place of a line */
    size_t printed;
    int64_t tokens, cut;
} predictor;

static vl_status admit(predictor *self, const vl_answered *answered, vl_error *err)
{
    const vl_sample *sample = &answered->entry->sample;
    vl_step_results results = {.samples = {&(vl_sample_result){*answered->entry}, 1}};
    if (sample->fault)
        return vl_passes_admit_faults(self->session, &results, self->skipped, err);
    if (self->session->settings->command.output_format == VL_AS_RECORDS &&
        !json_object_get(answered->annotation, "images"))
        return vl_fail(
            err, VL_USAGE,
            "%s: --output_format records needs the record's messages and paths; give --keep_media_paths to "
            "the prep host or the cache",
            sample->place);
    return VL_OK;
}

static vl_status put(predictor *self, const vl_pack_entry *entry, json_t *lines, vl_error *err)
{
    if (!self->prints_text) {
        vl_progress_add(self->progress, entry->ordinal >= vl_output_done(self->output));
        return vl_output_add(self->output, entry, lines, err);
    }
    json_t *prediction = json_object_get(json_array_get(lines, 0), "prediction");
    json_t *text = json_is_string(prediction) ? json_incref(prediction)
                                              : json_sprintf("%g", json_number_value(prediction));
    vl_question_print(text, true, &self->printed);
    json_decref(text);
    json_decref(lines);
    return VL_OK;
}

/* Objectives that generate */

static vl_status dump_logits(const vl_session *session, const vl_answered *answered, size_t copy,
                             vl_error *err)
{
    const char *folder = session->settings->command.dump_logits;
    const vl_answer *answer = &answered->answers[copy];
    VL_TRY(vl_folder_make(folder, err));
    int64_t *ids = vl_allocate((size_t)answer->count, sizeof *ids);
    for (int32_t i = 0; i < answer->count; i++)
        ids[i] = answer->tokens[i];
    const vl_stored_tensor tensors[] = {
        {.name = "ids", .dtype = VL_I64, .axes = 1, .shape = {answer->count}},
        {.name = "logits",
         .dtype = VL_F32,
         .axes = 2,
         .shape = {answer->count, session->config.decoder.vocabulary}},
    };
    char *path = vl_format("%s/%" PRId64 "-%zu.safetensors", folder, answered->entry->sample.record, copy);
    vl_status status = vl_safetensors_save(path, tensors, (const void *[]){ids, answer->logits},
                                           VL_COUNT(tensors), NULL, err);
    free(path);
    free(ids);
    return status;
}

static vl_status take_answers(void *context, const vl_answered *answered, vl_error *err)
{
    predictor *self = context;
    VL_TRY(admit(self, answered, err));
    for (size_t i = 0; i < json_array_size(answered->texts); i++) {
        self->tokens += answered->answers[i].count;
        self->cut += !answered->answers[i].ended;
        if (self->session->settings->command.dump_logits)
            VL_TRY(dump_logits(self->session, answered, i, err));
    }
    return put(self, answered->entry, vl_lines_of_answers(self->session, answered), err);
}

static void print_growing(void *context, const vl_answer *answer)
{
    predictor *self = context;
    json_t *text = vl_decode_text(self->session, answer->tokens, (size_t)(answer->count - answer->ended));
    vl_question_print(text, false, &self->printed);
    json_decref(text);
}

static vl_status generate(predictor *self, const vl_route *route, vl_error *err)
{
    vl_answer_sink sink = {self, (int32_t)self->session->settings->command.num_return_sequences, take_answers,
                           self->prints_text ? print_growing : NULL,
                           self->session->settings->command.dump_logits != NULL};
    return vl_answer_route(self->session, route, &sink, err);
}

/* Objectives that predict one value */

static vl_status run_pack(predictor *self, const vl_pack *pack, vl_error *err)
{
    vl_session *session = self->session;
    vl_outcome *outcomes = vl_allocate((size_t)pack->count, sizeof *outcomes);
    vl_status status = vl_model_run(session->model, pack, (vl_pass){0}, outcomes, err);
    if (status == VL_OK)
        status = vl_model_collect(session->model, err);
    for (int32_t i = 0; status == VL_OK && i < pack->count; i++) {
        const vl_pack_entry *entry = &pack->entries[i];
        json_t *annotation = vl_sample_annotation(&entry->sample);
        vl_answered answered = {entry, annotation};
        status = admit(self, &answered, err);
        if (status == VL_OK)
            status = put(self, entry,
                         entry->sample.fault ? vl_lines_of_answers(session, &answered)
                                             : vl_lines_of_value(session, &answered, outcomes[i].prediction),
                         err);
        json_decref(annotation);
    }
    free(outcomes);
    return status;
}

static vl_status run_packs(predictor *self, const vl_route *route, vl_error *err)
{
    vl_packs *packs = vl_feed_start(self->session->feed, route);
    vl_status status = VL_OK;
    for (int64_t step = 0; status == VL_OK && step < route->steps; step++) {
        for (int32_t pass = 0, passes = 1; status == VL_OK && pass < passes; pass++) {
            vl_pack pack = {0};
            status = vl_packs_next(packs, &pack, NULL, err);
            if (status == VL_OK)
                status = run_pack(self, &pack, err);
            passes = pack.passes;
            vl_pack_free(&pack);
        }
    }
    vl_packs_close(packs);
    return status;
}

/* The command */

static vl_status report_profile(const vl_kernels *k, vl_error *err)
{
    vl_buffer text = {0};
    vl_status status = vl_profile_report(k, &text, err);
    if (text.size)
        vl_log("Profile:\n%s", text.data);
    vl_buffer_free(&text);
    return status;
}

static vl_status predict_rest(predictor *self, vl_error *err)
{
    vl_session *session = self->session;
    const vl_command_options *options = &session->settings->command;
    bool generates = !session->objective->show;
    vl_plan_request request = vl_session_request(session);
    request.new_tokens = generates ? (int32_t)options->max_new_tokens : 0;
    request.step_samples =
        VL_MIN(request.step_samples, session->summary->splits[vl_inference_split(session)].samples);
    request.copies = (int32_t)options->num_return_sequences;
    VL_TRY(vl_session_load(session, &request, err));

    int64_t done = vl_output_done(self->output);
    vl_route route = vl_session_route(session, vl_inference_split(session));
    route.first.first_sample = VL_MAX(done - 1, 0);
    route.steps = vl_divide_up(route.epoch_samples - route.first.first_sample,
                               (int64_t)route.first.micro_batch * route.first.accumulation);
    self->progress = vl_progress_start("Predicting", "records", route.epoch_samples - done);
    double started = vl_seconds();
    vl_status status = generates ? generate(self, &route, err) : run_packs(self, &route, err);
    double seconds = vl_seconds() - started;
    vl_progress_finish(self->progress);
    if (status == VL_OK && generates)
        vl_log("Generated %" PRId64 " tokens in %.3f s, %.0f tokens/s", self->tokens, seconds,
               (double)self->tokens / seconds);
    if (status == VL_OK && self->cut)
        vl_log("note: --max_new_tokens cut %" PRId64 " answer%s short", self->cut, vl_plural(self->cut));
    return status == VL_OK && session->k->profile ? report_profile(session->k, err) : status;
}

static vl_status check_session(vl_session *session, vl_error *err)
{
    const vl_command_options *options = &session->settings->command;
    if (session->size > 1)
        return vl_session_agree(
            session, vl_fail(err, VL_USAGE, "predict runs as one process; start it without a launcher"), err);
    if (session->has_new_head)
        return vl_fail(err, VL_USAGE, "%s has no %s; train one first, or leave out --task %s",
                       session->settings->model.model_name_or_path, session->objective->head_name,
                       session->objective->name);
    if (session->objective->show && (options->logprobs || options->num_return_sequences > 1))
        return vl_fail(err, VL_USAGE,
                       "--task %s generates no text, so it has no --logprobs or --num_return_sequences",
                       session->objective->name);
    return VL_OK;
}

static bool wants_lines(const vl_settings *settings)
{
    const vl_command_options *options = &settings->command;
    return !vl_asks_question(options) || options->output_file || options->logprobs ||
           options->num_return_sequences > 1 || VL_GIVEN(settings, command.output_format);
}

static vl_status predict(vl_session *session, vl_error *err)
{
    VL_TRY(check_session(session, err));
    const vl_command_options *options = &session->settings->command;
    int64_t samples = session->summary->splits[vl_inference_split(session)].samples;
    predictor self = {session, .skipped = json_array(), .prints_text = !wants_lines(session->settings)};
    vl_status status = vl_output_open(session, (int32_t)options->num_return_sequences, &self.output, err);
    int64_t done = vl_output_done(self.output);
    if (status == VL_OK && done)
        vl_log("%s already answers %" PRId64 " of the %" PRId64 " records", options->output_file, done,
               samples);
    if (status == VL_OK && done < samples)
        status = predict_rest(&self, err);
    vl_output_close(self.output);
    json_decref(self.skipped);
    return status;
}

vl_status vl_predict_command(vl_settings *settings, vl_error *err)
{
    const vl_command_options *options = &settings->command;
    VL_TRY(vl_generation_settle(settings, err));
    if (options->num_return_sequences > 1 && !options->do_sample)
        return vl_fail(err, VL_USAGE,
                       "--num_return_sequences needs --do_sample; greedy answers would all be the same");
    if (options->output_format == VL_AS_RECORDS)
        VL_TRY(vl_settings_presume(settings, "keep_media_paths", "true", err));
    char *folder = NULL;
    vl_status status = vl_asks_question(options) ? vl_question_write(settings, &folder, err) : VL_OK;
    if (status == VL_OK)
        status = vl_infer(settings, predict, err);
    vl_error ignored;
    if (folder)
        vl_remove_tree(folder, &ignored);
    free(folder);
    return status;
}
