#include "train/inference/inference.h"

#include "shared/base/log.h"
#include "shared/base/progress.h"
#include "shared/files/files.h"
#include "shared/model/adapted.h"
#include "shared/model/documents.h"
#include "shared/text/json_text.h"
#include "train/generate/generate.h"
#include "train/session/passes.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    int64_t ordinal;
    json_t *content;
} line;

typedef struct {
    vl_session *session;
    vl_generator generator;
    vl_tokenizer *tokenizer; /* NULL unless it generates */
    json_t *skipped;
    const vl_pack *pack;
    int32_t next_entry;
    struct {
        line *items;
        size_t count, capacity;
    } lines; /* of the step, whose packs do not follow the data's order */
} predictor;

static json_t *add_line(predictor *self, const vl_pack_entry *entry)
{
    const vl_sample *sample = &entry->sample;
    json_t *content = json_pack("{s:I, s:o}", "record", (json_int_t)sample->record, "place",
                                vl_json_text(sample->place ? sample->place : ""));
    if (sample->fault)
        json_object_set_new(content, "error", vl_json_text(sample->fault));
    VL_PUSH(&self->lines, (line){entry->ordinal, content});
    return content;
}

static json_t *decode(const predictor *self, const int32_t *ids, size_t count)
{
    vl_buffer text = {0};
    vl_tokenizer_decode_text(self->tokenizer, ids, count, true, &text);
    json_t *string = json_stringn(text.data ? text.data : "", text.size);
    vl_buffer_free(&text);
    return string;
}

static void describe_answer(const predictor *self, const vl_sample *sample, const vl_answer *answer,
                            json_t *content)
{
    int32_t prompt = sample->prompt_tokens, end = prompt;
    while (end < sample->tokens && !vl_ends_answer(&self->session->config, sample->ids[end]))
        end++;
    size_t tokens = (size_t)(answer->count - answer->ended);
    json_object_set_new(content, "prediction", decode(self, answer->tokens, tokens));
    if (prompt < sample->tokens)
        json_object_set_new(content, "reference", decode(self, sample->ids + prompt, (size_t)(end - prompt)));
    json_object_set_new(content, "tokens", json_integer((json_int_t)tokens));
    json_object_set_new(content, "finish", json_string(answer->ended ? "stop" : "length"));
}

static vl_status next_prompt(void *context, vl_prompt *prompt, vl_error *err)
{
    predictor *self = context;
    (void)err;
    while (!prompt->sample && self->next_entry < self->pack->count) {
        const vl_pack_entry *entry = &self->pack->entries[self->next_entry++];
        uint64_t key =
            vl_random((uint64_t)self->session->settings->training.seed, (uint64_t)entry->sample.record);
        json_t *content = add_line(self, entry);
        if (!entry->sample.fault)
            *prompt = (vl_prompt){&entry->sample, 1, .key = key, .tag = content};
    }
    return VL_OK;
}

static vl_status take_answer(void *context, const vl_prompt *prompt, const vl_answer *answers, vl_error *err)
{
    (void)err;
    describe_answer(context, prompt->sample, answers, prompt->tag);
    return VL_OK;
}

static vl_status answer_pack(predictor *self, const vl_pack *pack, vl_error *err)
{
    self->pack = pack;
    self->next_entry = 0;
    return vl_generate(&self->generator, err);
}

static vl_status score_pack(predictor *self, const vl_pack *pack, vl_error *err)
{
    const vl_session *session = self->session;
    vl_outcome *outcomes = vl_allocate((size_t)pack->count, sizeof *outcomes);
    vl_status status = vl_model_run(self->session->model, pack, (vl_pass){0}, outcomes, err);
    if (status == VL_OK)
        status = vl_model_collect(self->session->model, err);
    for (int32_t i = 0; status == VL_OK && i < pack->count; i++) {
        const vl_sample *sample = &pack->entries[i].sample;
        json_t *content = add_line(self, &pack->entries[i]);
        if (!sample->fault)
            json_object_set_new(content, "prediction",
                                session->objective->show(session->summary, outcomes[i].prediction));
        if (!sample->fault && !isnan(sample->target))
            json_object_set_new(content, "reference",
                                session->objective->show(session->summary, sample->target));
    }
    free(outcomes);
    return status;
}

static vl_status admit_faults(predictor *self, const vl_pack *pack, vl_error *err)
{
    vl_step_results results = {0};
    for (int32_t i = 0; i < pack->count; i++)
        if (pack->entries[i].sample.fault)
            VL_PUSH(&results.samples, (vl_sample_result){pack->entries[i]});
    vl_status status = vl_passes_admit_faults(self->session, &results, self->skipped, err);
    free(results.samples.items);
    return status;
}

static int by_ordinal(const void *left, const void *right)
{
    const line *a = left, *b = right;
    return (a->ordinal > b->ordinal) - (a->ordinal < b->ordinal);
}

static vl_status print_lines(predictor *self, vl_error *err)
{
    if (self->lines.count)
        qsort(self->lines.items, self->lines.count, sizeof(line), by_ordinal);
    for (size_t i = 0; i < self->lines.count; i++) {
        json_dumpf(self->lines.items[i].content, stdout, 0);
        putchar('\n');
    }
    return fflush(stdout) == 0 ? VL_OK : vl_fail_errno(err, "write", "standard output");
}

static vl_status predict_step(predictor *self, vl_packs *packs, vl_progress *progress, vl_error *err)
{
    vl_status status = VL_OK;
    for (int32_t pass = 0, passes = 1; status == VL_OK && pass < passes; pass++) {
        vl_pack pack = {0};
        status = vl_packs_next(packs, &pack, NULL, err);
        if (status == VL_OK)
            status = admit_faults(self, &pack, err);
        if (status == VL_OK)
            status = self->tokenizer ? answer_pack(self, &pack, err) : score_pack(self, &pack, err);
        passes = pack.passes;
        vl_progress_add(progress, pack.count);
        vl_pack_free(&pack);
    }
    if (status == VL_OK)
        status = print_lines(self, err);
    while (self->lines.count)
        json_decref(self->lines.items[--self->lines.count].content);
    return status;
}

static vl_status predict_all(predictor *self, vl_error *err)
{
    vl_session *session = self->session;
    vl_plan_request request = vl_session_request(session);
    request.new_tokens = self->tokenizer ? (int32_t)session->settings->command.max_new_tokens : 0;
    VL_TRY(vl_session_load(session, &request, err));

    vl_route route = vl_session_route(session, vl_inference_split(session));
    vl_packs *packs = vl_feed_start(session->feed, &route);
    vl_progress *progress = vl_progress_start("Predicting", "records", route.epoch_samples);
    vl_status status = VL_OK;
    for (int64_t step = 0; status == VL_OK && step < route.steps; step++)
        status = predict_step(self, packs, progress, err);
    vl_progress_finish(progress);
    vl_packs_close(packs);
    return status;
}

static const char *text_folder(const vl_session *session)
{
    return vl_text_folder(session->model_folder, session->settings->model.adapter);
}

/* transformers applies the checkpoint's penalty to greedy answers too. */
static vl_status read_penalty(const vl_session *session, double *penalty, vl_error *err)
{
    json_t *file;
    VL_TRY(vl_json_read_in(text_folder(session), "generation_config.json", &file, err));
    double stored = json_number_value(json_object_get(file, "repetition_penalty"));
    *penalty = stored > 0 ? stored : 1;
    json_decref(file);
    return VL_OK;
}

static vl_status prepare_to_write(predictor *self, vl_error *err)
{
    vl_session *session = self->session;
    const vl_command_options *options = &session->settings->command;
    self->generator = (vl_generator){
        .model = session->model,
        .config = &session->config,
        .sampling = {options->do_sample, (float)options->temperature, (float)options->top_p, 1,
                     (int32_t)VL_MIN(options->top_k, INT32_MAX)},
        .context = self,
        .next = next_prompt,
        .finish = take_answer,
    };
    double penalty = options->repetition_penalty;
    if (!VL_GIVEN(session->settings, command.repetition_penalty))
        VL_TRY(read_penalty(session, &penalty, err));
    self->generator.sampling.repetition_penalty = (float)penalty;
    VL_TRY(vl_tokenizer_open(text_folder(session), &self->tokenizer, err));
    for (size_t i = 0; i < session->summary->added_tokens.count; i++)
        vl_tokenizer_add(self->tokenizer, session->summary->added_tokens.items[i]);
    return VL_OK;
}

static vl_status predict(vl_session *session, vl_error *err)
{
    if (session->size > 1)
        return vl_session_agree(
            session, vl_fail(err, VL_USAGE, "predict runs as one process; start it without a launcher"), err);
    if (session->has_new_head)
        return vl_fail(err, VL_USAGE, "%s has no %s; train one first, or leave out --task %s",
                       session->settings->model.model_name_or_path, session->objective->head_name,
                       session->objective->name);
    predictor self = {session, .skipped = json_array()};
    vl_status status = session->objective->show ? VL_OK : prepare_to_write(&self, err);
    if (status == VL_OK)
        status = predict_all(&self, err);
    vl_tokenizer_close(self.tokenizer);
    json_decref(self.skipped);
    free(self.lines.items);
    return status;
}

vl_status vl_predict_command(vl_settings *settings, vl_error *err)
{
    static const vl_option_id sampling[] = {VL_OPTION(command.temperature), VL_OPTION(command.top_k),
                                            VL_OPTION(command.top_p)};
    for (size_t i = 0; i < VL_COUNT(sampling) && !settings->command.do_sample; i++)
        if (vl_settings_origin(settings, sampling[i]))
            return vl_fail(err, VL_USAGE, "--%s needs --do_sample; without it, answers are greedy",
                           vl_option_name(sampling[i]));
    return vl_infer(settings, predict, err);
}
