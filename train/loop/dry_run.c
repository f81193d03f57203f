#include "shared/base/log.h"
#include "shared/model/folder.h"
#include "shared/model/presets/presets.h"
#include "train/loop/commands.h"
#include "train/report/messages.h"
#include "train/session/device.h"
#include "train/session/session.h"
#include "train/weights/adapter.h"
#include "train/weights/tie.h"

#include <stdio.h>

/* What the plan may take of an 80 GB card, and the samples that it assumes without data. */
enum { ASSUMED_GIB = 78, ASSUMED_TOKENS = 2048, ASSUMED_PATCHES_PER_TOKEN = 3 };

static vl_status read_model_and_data(vl_session *session, vl_error *err)
{
    const vl_settings *settings = session->settings;
    if (settings->command.preset) {
        VL_TRY(vl_preset_config(settings->command.preset, &session->config, err));
    } else {
        VL_TRY(vl_model_folder(&settings->model, VL_WITHOUT_WEIGHTS, &session->model_folder, err));
        VL_TRY(vl_adapted_config_read(session->model_folder, settings->model.adapter, &session->config, err));
        VL_TRY(vl_tie_settle(session->model_folder, &session->config, err));
    }
    if (settings->data.data_path.count || settings->service.prep.count || settings->service.lmdb) {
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
    vl_log("Data: none given, so the plan is for samples of %d tokens (--model_max_length) and %d patches",
           tokens, request->largest.patches);
}

/* Only --device cpu or cuda looks at this host. */
static vl_status choose_device(vl_session *session, vl_plan_request *request, vl_error *err)
{
    const vl_training_options *options = &session->settings->training;
    request->gpu = options->device != VL_DEVICE_CPU;
    request->budget = (int64_t)(options->memory_limit_gib * VL_GIB);
    if (request->budget)
        return VL_OK;
    request->budget = (int64_t)ASSUMED_GIB * VL_GIB;
    if (options->device == VL_DEVICE_AUTO)
        return VL_OK;
    vl_launch alone = {.size = 1};
    VL_TRY(vl_device_finish(vl_device_start(session->settings, &alone), &session->k, err));
    request->budget = vl_device_budget(session->k, &alone);
    return VL_OK;
}

static void print_plan(const vl_memory_plan *plan)
{
    printf("{\"total_bytes\": %lld, \"activation_bytes\": %lld, \"host_bytes\": %lld, \"zero_stage\": %d, "
           "\"state_precision\": \"%s\", \"recomputation\": %d, \"pack_tokens\": %d}\n",
           (long long)plan->total_bytes, (long long)plan->activation_bytes, (long long)plan->store_bytes.host,
           plan->state.stage, plan->state.state_dtype == VL_BF16 ? "bf16" : "fp32", plan->model.recomputation,
           plan->model.limits.tokens);
}

static vl_status plan_and_report(vl_session *session, vl_error *err)
{
    const vl_settings *settings = session->settings;
    const vl_training_options *options = &settings->training;
    VL_TRY(read_model_and_data(session, err));
    vl_report_model(settings->command.preset ? settings->command.preset : settings->model.model_name_or_path,
                    &session->config, session->parameters);
    vl_plan_request request = {.fp8 = options->fp8,
                               .ranks = (int)VL_MAX(options->world_size, 1),
                               .pack_tokens = options->pack_tokens,
                               .stage = (int)options->zero_stage};
    vl_request_training(&request, options);
    choose_samples(session, &request);
    vl_request_groups(&request, session);
    VL_TRY(choose_device(session, &request, err));
    VL_TRY(vl_session_plan(session, &request, err));

    const vl_memory_plan *plan = &session->plan;
    vl_report_batch(options, request.ranks);
    vl_report_plan(plan, session->k ? session->k->name : request.gpu ? "GPU" : "CPU");
    if (request.ranks > 1)
        vl_report_traffic(
            plan, session->parameters,
            vl_divide_up(request.step_samples * request.mean_tokens, plan->model.limits.tokens));
    print_plan(plan);
    return VL_OK;
}

vl_status vl_dry_run(vl_settings *settings, vl_error *err)
{
    vl_session session = {.settings = settings, .size = 1};
    vl_status status = plan_and_report(&session, err);
    vl_session_close(&session);
    return status;
}
