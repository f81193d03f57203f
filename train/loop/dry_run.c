/* --dry_run: a run's memory, steps, disk and time, without weights or a device. */
#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/model/adapted.h"
#include "shared/model/folder.h"
#include "shared/model/presets/presets.h"
#include "shared/options/catalog.h"
#include "train/loop/checks.h"
#include "train/loop/commands.h"
#include "train/loop/settle.h"
#include "train/objectives/grpo.h"
#include "train/report/estimate.h"
#include "train/report/messages.h"
#include "train/session/device.h"
#include "train/weights/tie.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ASSUMED_TOKENS = 2048, ASSUMED_PATCHES_PER_TOKEN = 3 }; /* of a sample, without data */
enum { REHEARSED_SAMPLES = 64 };

typedef struct {
    vl_run run;
    vl_method method; /* only its sizes */
    bool rolls_out;   /* so the answers' lengths are not known */
    vl_plan_request request;
    const vl_card *card; /* NULL for the CPU, or a card that is not listed */
    char *preset_folder; /* temporary */
    json_t *result;
} forecast;

/* The model and the data */

static bool has_data(const vl_settings *settings)
{
    return settings->data.data_path.count || settings->service.prep.count || settings->service.lmdb;
}

/* vltune-prep takes its tokenizer and its limits from a model's folder, so a preset needs one. */
static vl_status write_preset(forecast *f, vl_error *err)
{
    vl_settings *settings = f->run.session.settings;
    char *stem = vl_path_join(vl_environment("TMPDIR", "/tmp"), "vltune-preset");
    f->preset_folder = vl_path_partial(stem);
    free(stem);
    vl_model_documents documents = {0};
    vl_model_config config;
    vl_status status = vl_preset_documents(settings->command.preset, 0, 0, &documents, &config, err);
    status = status == VL_OK ? vl_folder_make(f->preset_folder, err) : status;
    status = status == VL_OK ? vl_documents_write(&documents, f->preset_folder, err) : status;
    status = status == VL_OK ? config.family->write_preset_tokenizer(&config, f->preset_folder, err) : status;
    vl_documents_free(&documents);
    return status == VL_OK ? vl_settings_set(settings, "model_name_or_path", f->preset_folder, err) : status;
}

static vl_status read_model_and_data(forecast *f, vl_error *err)
{
    vl_session *session = &f->run.session;
    const vl_settings *settings = session->settings;
    if (settings->command.preset) {
        VL_TRY(vl_preset_config(settings->command.preset, &session->config, err));
        if (settings->data.data_path.count && !settings->model.model_name_or_path)
            VL_TRY(write_preset(f, err));
    } else {
        VL_TRY(vl_model_folder(&settings->model, VL_WITHOUT_WEIGHTS, &session->model_folder, err));
        VL_TRY(vl_adapted_config_read(session->model_folder, settings->model.adapter, &session->config, err));
        VL_TRY(vl_tie_settle(session->model_folder, &session->config, err));
    }
    if (has_data(settings)) {
        VL_TRY(vl_feed_open(settings, &(vl_feed_setup){0}, &session->feed, err));
        VL_TRY(vl_feed_summary(session->feed, &session->summary, err));
    }
    return vl_session_declare(session, err);
}

static void choose_samples(const vl_session *session, vl_plan_request *request)
{
    if (session->summary) {
        vl_summary_log(session->summary);
        vl_request_data(request, session->summary);
        return;
    }
    const vl_settings *settings = session->settings;
    int32_t tokens = VL_CHOSEN(settings, data.model_max_length) ? (int32_t)settings->data.model_max_length
                                                                : ASSUMED_TOKENS;
    request->largest = request->typical =
        (vl_pack_limits){1, tokens, tokens / 4 + 1, tokens * ASSUMED_PATCHES_PER_TOKEN};
    request->mean_tokens = tokens;
    vl_log("Data: none given, so this assumes samples of %d tokens and %d patches; --model_max_length sets "
           "another length",
           tokens, request->largest.patches);
}

static vl_status size_batch(forecast *f, vl_error *err)
{
    vl_run *run = &f->run;
    vl_session *session = &run->session;
    const vl_settings *settings = session->settings;
    session->size = (int)VL_MAX(run->options->world_size, 1);
    vl_settle_batch(session);
    f->method = (vl_method){.micro_batch = run->options->per_device_train_batch_size,
                            .accumulation = run->options->gradient_accumulation_steps,
                            .updates = 1};
    f->rolls_out = vl_tasks[session->summary ? session->summary->task : settings->data.task].rolls_out;
    if (f->rolls_out) {
        vl_rollout_shape shape;
        VL_TRY(vl_rollout_shape_read(settings, session->size, &shape, err));
        f->method = (vl_method){.micro_batch = shape.prompts,
                                .accumulation = 1,
                                .updates = shape.parts * settings->tuning.rewards.num_iterations};
    }
    run->method = &f->method;
    vl_run_size_epoch(run);
    if (session->summary)
        VL_TRY(vl_check_batch(run, err));
    run->record.total_steps = vl_run_total_steps(run);
    return VL_OK;
}

/* Only --device cpu or cuda looks at this host, and only without --gpu. */
static vl_status choose_device(forecast *f, vl_error *err)
{
    vl_session *session = &f->run.session;
    const vl_training_options *options = f->run.options;
    if (options->gpu)
        VL_TRY(vl_card_named(options->gpu, &f->card, err));
    f->request.gpu = f->card || options->device != VL_DEVICE_CPU;
    f->request.budget = (int64_t)(options->memory_limit_gib * VL_GIB);
    if (!f->card && f->request.gpu && (options->device == VL_DEVICE_AUTO || f->request.budget))
        f->card = vl_measured_card();
    if (f->card && options->fp8 && !f->card->has_fp8)
        return vl_fail(err, VL_USAGE, "--fp8: the %s cannot run FP8 matmuls", f->card->name);
    if (f->card && !f->request.budget)
        f->request.budget = (int64_t)(f->card->free_gib * VL_GIB);
    if (f->request.budget)
        return VL_OK;
    vl_launch alone = {.size = 1};
    VL_TRY(vl_device_finish(vl_device_start(session->settings, &alone), &session->k, err));
    f->request.budget = vl_device_budget(session->k, &alone);
    f->card = vl_card_of_device(session->k->name);
    return VL_OK;
}

/* Memory, steps and disk */

static void set_number(forecast *f, const char *key, double value)
{
    json_object_set_new(f->result, key, json_integer(llround(fmin(value, 1e18))));
}

static void report_memory(forecast *f)
{
    const vl_session *session = &f->run.session;
    const vl_memory_plan *plan = &session->plan;
    const char *named = f->run.options->gpu ? f->card->name : f->request.gpu ? "GPU" : "CPU";
    vl_report_batch(f->run.options, session->size);
    vl_report_plan(plan, session->k ? session->k->name : named);
    if (session->size > 1)
        vl_report_traffic(
            plan, session->parameters,
            vl_divide_up(f->request.step_samples * f->request.mean_tokens, plan->model.limits.tokens));
    set_number(f, "total_bytes", (double)plan->total_bytes);
    set_number(f, "activation_bytes", (double)plan->activation_bytes);
    set_number(f, "host_bytes", (double)plan->store_bytes.host);
    set_number(f, "zero_stage", plan->state.stage);
    json_object_set_new(f->result, "state_precision",
                        json_string(plan->state.state_dtype == VL_BF16 ? "bf16" : "fp32"));
    set_number(f, "recomputation", plan->model.recomputation);
    set_number(f, "pack_tokens", plan->model.limits.tokens);
}

static bool has_length(const forecast *f)
{
    return f->run.session.summary || f->run.options->max_steps > 0;
}

/* Of the whole run, or of one step if nothing tells its length. */
static double count_tokens(const forecast *f)
{
    const vl_run *run = &f->run;
    int64_t in_epoch = vl_run_epoch_steps(run), steps = has_length(f) ? run->record.total_steps : 1;
    int64_t epochs = steps / in_epoch;
    double samples =
        (double)epochs * (double)run->record.epoch_samples + (double)(steps % in_epoch * run->batch);
    if (!run->session.summary)
        return samples * (double)f->request.mean_tokens;
    const vl_split_summary *data = &run->session.summary->splits[VL_TRAIN_SPLIT];
    return samples * (double)data->tokens / (double)data->samples;
}

static void report_length(forecast *f)
{
    vl_buffer text = {0};
    vl_buffer_printf(&text, "Steps: %" PRId64 " in all", f->run.record.total_steps);
    set_number(f, "steps", (double)f->run.record.total_steps);
    if (f->run.session.summary)
        vl_buffer_printf(&text, ", %" PRId64 " in an epoch", vl_run_epoch_steps(&f->run));
    if (!f->rolls_out) {
        vl_buffer_printf(&text, "; %.0f tokens in all", count_tokens(f));
        set_number(f, "tokens", count_tokens(f));
    }
    vl_log("%s", text.data);
    vl_buffer_free(&text);
}

/* Adapters are written in float32, with only what else trains. */
static double model_bytes(const vl_session *session)
{
    bool widens = session->settings->training.save_precision == VL_SAVE_FP32;
    double bytes = 0;
    for (int64_t p = 0; p < vl_parameters_count(session->parameters); p++) {
        const vl_parameter *parameter = vl_parameters_at(session->parameters, p);
        for (const vl_piece *piece = parameter->pieces; piece < parameter->pieces + parameter->piece_count;
             piece++) {
            bool wide = parameter->kind == VL_ADAPTER || (piece->trained && widens);
            if (piece->trained || !session->settings->tuning.lora_enable)
                bytes += (double)(piece->rows * piece->columns) *
                         (double)vl_dtype_size(wide ? VL_F32 : session->config.dtype);
        }
    }
    return bytes;
}

static void report_disk(forecast *f)
{
    vl_disk_needs needs = vl_run_disk_needs(&f->run, model_bytes(&f->run.session));
    double most = needs.final + needs.checkpoints * needs.checkpoint;
    vl_buffer text = {0};
    vl_buffer_printf(&text, "Disk: %s for the final model, and %s for each checkpoint",
                     vl_size(needs.final).text, vl_size(needs.checkpoint).text);
    if (has_length(f))
        vl_buffer_printf(&text, "; at most %s, with %.0f checkpoint%s", vl_size(most).text, needs.checkpoints,
                         vl_plural((int64_t)needs.checkpoints));
    if (has_length(f) && f->run.options->save_every_minutes > 0 && !f->run.options->save_total_limit)
        vl_buffer_append_text(&text, ", beside those of --save_every_minutes");
    vl_log("%s", text.data);
    vl_buffer_free(&text);
    set_number(f, "checkpoint_bytes", needs.checkpoint);
    if (has_length(f))
        set_number(f, "disk_bytes", most);
}

/* Time */

typedef struct {
    vl_work work;
    double tokens, samples;
} rehearsed;

static void rehearse(const forecast *f, const vl_pack *pack, rehearsed *sum)
{
    const vl_session *session = &f->run.session;
    bool with_reference = session->plan.model.answers > 0 && vl_pairs_rerun_for_reference(session);
    vl_model_add_work(session->model, pack, &session->plan.model, with_reference, &sum->work);
    for (int32_t i = 0; i < pack->count; i++)
        sum->tokens += pack->entries[i].sample.tokens;
    sum->samples += pack->count;
}

/* The packs with which the first rank would start. */
static vl_status rehearse_data(forecast *f, rehearsed *sum, vl_error *err)
{
    vl_run *run = &f->run;
    vl_route route = vl_run_route(run);
    route.steps = VL_MIN(vl_divide_up(REHEARSED_SAMPLES, f->request.step_samples), vl_run_epoch_steps(run));
    run->packs = vl_feed_start(run->session.feed, &route);
    for (int64_t step = 0; step < route.steps && sum->samples < REHEARSED_SAMPLES;) {
        vl_pack pack = {0};
        vl_address address;
        VL_TRY(vl_packs_next(run->packs, &pack, &address, err));
        rehearse(f, &pack, sum);
        step += address.pass == pack.passes - 1;
        vl_pack_free(&pack);
    }
    return VL_OK;
}

/* A pack of samples that each have one square picture, or tiles, and then their labels. */
static void rehearse_assumed(const forecast *f, rehearsed *sum)
{
    static uint8_t unread;
    const vl_model_config *config = &f->run.session.config;
    vl_pack_limits size = f->request.typical;
    int32_t side = vl_medium_smallest_side(config);
    vl_medium picture = {.frames = 1, .height = side, .width = side, .pixels = &unread};
    int64_t units = VL_MIN(size.patches / vl_medium_patches(config, &picture),
                           (size.tokens - size.labels) / vl_medium_tokens(config, &picture));
    vl_sample sample = {.tokens = size.tokens,
                        .media_count = config->tower.image_size ? (int32_t)units : units > 0};
    if (!config->tower.image_size)
        picture.height = picture.width = side * (int32_t)fmax(sqrt((double)units), 1);
    sample.ids = vl_allocate((size_t)size.tokens, sizeof *sample.ids);
    sample.roles = vl_allocate((size_t)size.tokens, sizeof *sample.roles);
    sample.positions = vl_allocate(3 * (size_t)size.tokens, sizeof *sample.positions);
    sample.media = vl_allocate((size_t)sample.media_count, sizeof *sample.media);
    for (int32_t i = 0; i < sample.media_count; i++)
        sample.media[i] = picture;
    for (int32_t i = 0; i < size.tokens; i++)
        sample.roles[i] = i < sample.media_count * vl_medium_tokens(config, &picture) ? VL_TOKEN_MEDIA
                          : i > size.tokens - size.labels                             ? VL_TOKEN_LABEL
                                                                                      : VL_TOKEN_TEXT;
    vl_pack pack = {1, VL_MAX(f->run.session.plan.model.limits.tokens / size.tokens, 1)};
    pack.entries = vl_allocate((size_t)pack.count, sizeof *pack.entries);
    for (int32_t i = 0; i < pack.count; i++)
        pack.entries[i].sample = sample;
    rehearse(f, &pack, sum);
    free(pack.entries);
    sample.media_count = 0; /* which have no pixels to free */
    vl_sample_free(&sample);
}

static vl_status report_time(forecast *f, vl_error *err)
{
    if (f->rolls_out) {
        vl_log("Time: no estimate, since it depends on the answers that the model will write");
        return VL_OK;
    }
    const vl_run *run = &f->run;
    const vl_session *session = &run->session;
    rehearsed sum = {0};
    if (f->card && session->summary)
        VL_TRY(rehearse_data(f, &sum, err));
    else if (f->card)
        rehearse_assumed(f, &sum);
    if (!f->card || !sum.work.calls || !sum.tokens) {
        vl_log("Time: no estimate%s", f->card ? "" : " for this device; --gpu names a card to plan for");
        return VL_OK;
    }
    const vl_store_bytes *state = &session->plan.store_bytes;
    double steps = has_length(f) ? (double)run->record.total_steps : 1, tokens = count_tokens(f);
    double seconds = vl_work_seconds(f->card, &sum.work) * tokens / sum.tokens / session->size +
                     steps * vl_update_seconds(f->card, (double)state->gradients, (double)state->optimizer,
                                               session->plan.state.offload ? (double)state->host : 0);
    bool is_guess = f->card != vl_measured_card() || session->size > 1;
    vl_log("Time: about %s%s%.3g s a step, %.0f tokens/s, on %d x %s; evaluation and saving add to that",
           has_length(f) ? vl_duration(seconds).text : "", has_length(f) ? " in all, " : "", seconds / steps,
           tokens / seconds, session->size, f->card->name);
    if (is_guess)
        vl_log("  That is a guess: the estimate has been checked only on one H100%s",
               session->size > 1 ? ", and leaves out the traffic between ranks" : "");
    json_object_set_new(f->result, "gpu", json_string(f->card->name));
    set_number(f, "tokens_per_second", tokens / seconds);
    json_object_set_new(f->result, "step_seconds", json_real(seconds / steps));
    if (has_length(f))
        json_object_set_new(f->result, "seconds", json_real(seconds));
    json_object_set_new(f->result, "time_is_a_guess", json_boolean(is_guess));
    return VL_OK;
}

static vl_status plan_and_report(forecast *f, vl_error *err)
{
    vl_run *run = &f->run;
    vl_session *session = &run->session;
    const vl_settings *settings = session->settings;
    const vl_training_options *options = run->options;
    VL_TRY(read_model_and_data(f, err));
    vl_report_model(settings->command.preset ? settings->command.preset : settings->model.model_name_or_path,
                    &session->config, session->parameters);
    VL_TRY(size_batch(f, err));
    f->request = (vl_plan_request){.fp8 = options->fp8,
                                   .ranks = session->size,
                                   .pack_tokens = options->pack_tokens,
                                   .stage = (int)options->zero_stage,
                                   .sequences = session->settings->command.max_num_seqs,
                                   .cache_tokens = session->settings->command.kv_cache_tokens};
    vl_request_training(&f->request, options);
    choose_samples(session, &f->request);
    vl_request_groups(&f->request, session);
    VL_TRY(choose_device(f, err));
    VL_TRY(vl_run_check_features(run, f->request.gpu, err));
    VL_TRY(vl_session_plan(session, &f->request, err));

    report_memory(f);
    if (has_length(f))
        report_length(f);
    report_disk(f);
    VL_TRY(report_time(f, err));
    json_dumpf(f->result, stdout, JSON_REAL_PRECISION(4));
    putchar('\n');
    return VL_OK;
}

vl_status vl_dry_run(vl_settings *settings, vl_error *err)
{
    forecast f = {{.session = {.settings = settings, .size = 1}, .options = &settings->training},
                  .result = json_object()};
    vl_status status = plan_and_report(&f, err);
    vl_packs_close(f.run.packs);
    vl_session_close(&f.run.session);
    vl_error ignored;
    if (f.preset_folder)
        vl_remove_tree(f.preset_folder, &ignored);
    free(f.preset_folder);
    json_decref(f.result);
    return status;
}
