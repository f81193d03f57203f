#include "train/session/session.h"

#include "kernels/profile.h"
#include "shared/base/log.h"
#include "shared/model/family.h"
#include "shared/model/folder.h"
#include "shared/options/program/program.h"
#include "shared/text/tokenizer.h"
#include "train/model/tuning/tuning.h"
#include "train/report/messages.h"
#include "train/session/device.h"
#include "train/session/signals.h"
#include "train/state/load.h"
#include "train/weights/adapter.h"
#include "train/weights/tie.h"

#include <stdlib.h>

/* A rank's share of a step without training: enough to fill packs and to keep the device busy. */
enum { FORWARD_STEP_SAMPLES = 64, MOST_FORWARD_STEP_SAMPLES = 1 << 14 };

vl_status vl_session_settle(vl_settings *settings, bool frozen, vl_error *err)
{
    vl_training_options *options = &settings->training;
    VL_TRY(vl_adapter_settle(settings, frozen, err));
    VL_TRY(vl_tuning_settle(settings, err));
    if (!VL_GIVEN(settings, training.data_seed))
        options->data_seed = options->seed;
    if (options->use_cpu && options->device == VL_DEVICE_CUDA)
        return vl_contradiction("--use_cpu", "--device cuda", err);
    if (options->use_cpu)
        options->device = VL_DEVICE_CPU;
    if (!options->average_tokens_across_devices && !VL_GIVEN(settings, training.loss_reduction))
        options->loss_reduction = VL_BY_RANK;
    if (!options->average_tokens_across_devices && options->loss_reduction == VL_BY_TOKENS)
        return vl_contradiction("--loss_reduction tokens", "--average_tokens_across_devices False", err);
    if (!VL_GIVEN(settings, training.eval_loss_reduction))
        options->eval_loss_reduction = options->loss_reduction;
    return VL_OK;
}

vl_status vl_session_agree(vl_session *session, vl_status status, vl_error *err)
{
    status = vl_ranks_agree(session->ranks, status, err);
    session->failure_is_shared = status != VL_OK;
    return status;
}

vl_status vl_session_report(vl_session *session, vl_status status, vl_error *err)
{
    if (status == VL_OK || !session->failure_is_shared || session->size == 1)
        return status;
    if (session->rank == 0)
        vl_log_error(err);
    /* A launcher ends the other ranks as soon as one has exited. */
    vl_ranks_barrier(session->ranks);
    err->message[0] = '\0';
    return status;
}

static bool trains_anything(const vl_parameters *parameters)
{
    for (int64_t p = 0; p < vl_parameters_count(parameters); p++)
        if (vl_parameter_trained(vl_parameters_at(parameters, p)))
            return true;
    return false;
}

/* A host or a cache that was set up for the base model adds tokens which the tuned one has learned by now. */
static vl_status knows_added_tokens(const vl_session *session, bool *known, vl_error *err)
{
    vl_tokenizer *tokenizer;
    VL_TRY(vl_tokenizer_open(vl_text_folder(session->model_folder, session->settings->model.adapter),
                             &tokenizer, err));
    *known = vl_tokenizer_size(tokenizer) == session->summary->vocabulary;
    vl_tokenizer_close(tokenizer);
    return VL_OK;
}

vl_status vl_session_declare(vl_session *session, vl_error *err)
{
    const vl_tuning_options *tuning = &session->settings->tuning;
    const vl_summary *summary = session->summary;
    const vl_objective *objective =
        vl_objective_of_task(summary ? summary->task : session->settings->data.task);
    const vl_objective *stored = vl_objective_of_model(&session->config);
    session->objective = objective = summary || objective->head == stored->head ? objective : stored;
    session->has_new_head = objective->head != stored->head;
    if (summary || objective->settle)
        VL_TRY(vl_objective_settle(objective, session->settings, err));
    if (summary) {
        int32_t added = (int32_t)summary->added_tokens.count;
        bool known = false;
        if (added && session->frozen)
            VL_TRY(knows_added_tokens(session, &known, err));
        if (added && !known)
            vl_model_config_add_tokens(&session->config, summary->vocabulary - added, added,
                                       session->settings->training.trim_embeddings);
        VL_TRY(objective->adopt(&session->config, tuning, summary, err));
        if (objective->weigh_classes)
            VL_TRY(objective->weigh_classes(tuning, summary, &session->class_weights, err));
    }
    session->parameters = vl_parameters_create();
    vl_model_design design = {&session->config, objective->head, tuning, session->frozen,
                              session->settings->training.feature_cache != NULL};
    VL_TRY(vl_model_create(&design, session->parameters, &session->model, err));
    if (!session->frozen && !trains_anything(session->parameters))
        return vl_fail(err, VL_USAGE,
                       "--freeze_llm, --freeze_vision_tower and --freeze_merger leave nothing to train; "
                       "drop one of them, or add --lora_enable");
    return VL_OK;
}

/* A node's first rank goes ahead, so that the others find a model from the hub in the cache. */
static vl_status find_folder(vl_session *session, vl_model_files files, char **folder, vl_error *err)
{
    const vl_model_options *options = &session->settings->model;
    bool first = session->rank == vl_ranks_launch(session->ranks)->node.first_rank;
    VL_TRY(vl_session_agree(session, first ? vl_model_folder(options, files, folder, err) : VL_OK, err));
    return vl_session_agree(session, first ? VL_OK : vl_model_folder(options, files, folder, err), err);
}

/* Before vltune-prep starts, which would report a fault in these files a second time. */
static vl_status read_config(vl_session *session, vl_error *err)
{
    const vl_model_options *options = &session->settings->model;
    char *folder = NULL;
    vl_status status = find_folder(session, VL_WITHOUT_WEIGHTS, &folder, err);
    if (status == VL_OK)
        status = vl_adapted_config_read(folder, options->adapter, &session->config, err);
    if (status == VL_OK)
        status = vl_companions_read(folder, options->adapter, &session->companions, err);
    free(folder);
    return status;
}

static vl_status open_model(vl_session *session, vl_error *err)
{
    const vl_settings *settings = session->settings;
    VL_TRY(find_folder(session, VL_WITH_WEIGHTS, &session->model_folder, err));
    VL_TRY(vl_feed_summary(session->feed, &session->summary, err));
    VL_TRY(vl_tie_settle(session->model_folder, &session->config, err));
    VL_TRY(vl_session_declare(session, err));
    vl_load_request request = {.folder = session->model_folder,
                               .adapter = settings->model.adapter,
                               .config = &session->config,
                               .seed = (uint64_t)settings->training.seed};
    return vl_loader_open(&request, session->parameters, &session->loader, err);
}

static vl_status open_model_and_device(vl_session *session, vl_error *err)
{
    vl_device_opening *opening = vl_device_start(session->settings, vl_ranks_launch(session->ranks));
    vl_status status = open_model(session, err);
    vl_error unreported;
    vl_status device_status = vl_device_finish(opening, &session->k, status == VL_OK ? err : &unreported);
    VL_TRY(status);
    VL_TRY(device_status);
    session->k = vl_counting_kernels(session->k);
    if (session->settings->training.profile)
        vl_profile_start(session->k);
    if (session->settings->training.fp8 && !session->k->has_fp8)
        return vl_fail(err, VL_USAGE,
                       "--fp8: the %s cannot run FP8 matmuls; they need compute capability 8.9 or newer, and "
                       "a build with that card in CUDA_ARCHS",
                       session->k->name);
    return VL_OK;
}

vl_status vl_session_open(vl_session *session, vl_error *err)
{
    const vl_settings *settings = session->settings;
    session->size = 1;
    vl_launch launch;
    VL_TRY(vl_launch_read(&launch, err));
    vl_launch_follow(&launch);
    VL_TRY(vl_ranks_join(&launch, settings->training.output_dir, settings->training.ddp_timeout,
                         &session->ranks, err));
    session->rank = launch.rank;
    session->size = launch.size;
    vl_ranks_be_patient(session->ranks, true);
    VL_TRY(vl_session_agree(session, read_config(session, err), err));
    VL_TRY(vl_session_agree(
        session, vl_ranks_open_feed(session->ranks, settings, vl_stop_flag(), &session->feed, err), err));
    VL_TRY(vl_session_agree(session, open_model_and_device(session, err), err));
    vl_ranks_be_patient(session->ranks, false);
    VL_TRY(vl_collectives_open(session->ranks, session->k, &session->collectives, err));
    vl_ranks_be_patient(session->ranks, true); /* until the first pass */
    session->free_at_start = session->k->free_bytes(session->k);
    if (session->rank == 0) {
        if (session->collectives)
            vl_log("The ranks communicate through %s", session->collectives->name);
        vl_report_model(settings->model.model_name_or_path, &session->config, session->parameters);
        if (session->frozen)
            vl_summary_log_split(session->summary, vl_inference_split(session));
        else
            vl_summary_log(session->summary);
    }
    return VL_OK;
}

static vl_pack_limits larger(vl_pack_limits a, vl_pack_limits b)
{
    return (vl_pack_limits){1, VL_MAX(a.tokens, b.tokens), VL_MAX(a.labels, b.labels),
                            VL_MAX(a.patches, b.patches)};
}

void vl_request_data(vl_plan_request *request, const vl_summary *summary)
{
    request->prompts =
        VL_MAX(summary->splits[VL_TRAIN_SPLIT].samples, summary->splits[VL_EVAL_SPLIT].samples);
    const vl_split_summary *train = &summary->splits[VL_TRAIN_SPLIT], *eval = &summary->splits[VL_EVAL_SPLIT];
    const vl_split_summary *main = train->samples ? train : eval;
    request->largest = larger(train->largest, eval->largest);
    request->typical = main->median;
    request->mean_tokens = vl_divide_up(main->tokens, VL_MAX(main->samples, 1));
}

vl_plan_request vl_session_request(const vl_session *session)
{
    const vl_training_options *options = &session->settings->training;
    double budget = (double)vl_device_budget(session->k, vl_ranks_launch(session->ranks));
    if (options->memory_limit_gib > 0)
        budget = VL_MIN(budget, options->memory_limit_gib * VL_GIB);
    vl_ranks_reduce(session->ranks, VL_SMALLEST, &budget, 1);
    vl_plan_request request = {
        .gpu = session->k->is_gpu,
        .fp8 = options->fp8,
        .ranks = session->size,
        .budget = (int64_t)budget,
        .step_samples = FORWARD_STEP_SAMPLES,
        .pack_tokens = options->pack_tokens,
        .stage = (int)options->zero_stage,
        .recomputation = -1,
        .sequences = session->settings->command.max_num_seqs,
        .cache_tokens = session->settings->command.kv_cache_tokens,
    };
    vl_request_data(&request, session->summary);
    return request;
}

void vl_request_groups(vl_plan_request *request, const vl_session *session)
{
    if (session->objective->plan_groups)
        session->objective->plan_groups(session->settings, session->summary, request);
}

void vl_request_training(vl_plan_request *request, const vl_training_options *options)
{
    request->optimizer = vl_optimizer_kinds[options->optim];
    request->offload = options->offload_optimizer;
    request->host_embedding = options->offload_embedding == VL_OFFLOAD_ALWAYS;
    request->may_move_embedding = options->offload_embedding == VL_OFFLOAD_AUTO;
    request->step_samples = options->per_device_train_batch_size * options->gradient_accumulation_steps;
    request->recomputation = (int)VL_MIN(options->recomputation, INT32_MAX);
    request->only_float32_state = options->state_precision == VL_STATE_FP32;
    request->only_bf16_state = options->state_precision == VL_STATE_BF16;
}

/* The ways to train less that a refusal tries, from the mildest. All freeze the tower. */
typedef struct {
    const char *flags;
    bool lora;
    int64_t bits;
    bool quantised_tower;
} lighter_tuning;

static const lighter_tuning lighter[] = {{"--freeze_vision_tower", false, 16},
                                         {"--lora_enable", true, 16},
                                         {"--lora_enable --bits 4", true, 4},
                                         {"--lora_enable --bits 4 --quantize_vision_tower", true, 4, true}};

static bool fits_with(const vl_session *session, const vl_plan_request *request, lighter_tuning way)
{
    vl_settings defaults;
    vl_settings_init(&defaults);
    vl_tuning_options tuning = defaults.tuning;
    tuning.freeze_vision_tower = true;
    tuning.lora_enable = tuning.freeze_llm = tuning.freeze_merger = way.lora;
    tuning.bits = way.bits;
    tuning.quantize_vision_tower = way.quantised_tower;
    vl_model_design design = {&session->config, session->objective->head, &tuning};
    vl_parameters *parameters = vl_parameters_create();
    vl_model *model = NULL;
    vl_error ignored;
    bool fits = vl_model_create(&design, parameters, &model, &ignored) == VL_OK &&
                vl_plan_fits(request, parameters, model);
    vl_model_destroy(model);
    vl_parameters_destroy(parameters);
    vl_settings_free(&defaults);
    return fits;
}

/* Keeps the choices of the plan that was made without --metrics, so that scoring changes no result. */
static vl_status plan_scoring(vl_session *session, vl_plan_request request, vl_error *err)
{
    vl_memory_plan *plan = &session->plan;
    if (session->objective->show)
        return vl_fail(err, VL_USAGE, "--metrics scores generated text, and --task %s generates none",
                       session->objective->name);
    request.new_tokens = (int32_t)session->settings->command.max_new_tokens;
    vl_plan_request same = request;
    same.limits = plan->model.limits;
    same.stage = plan->state.stage;
    same.recomputation = plan->model.recomputation;
    same.only_bf16_state = plan->state.state_dtype == VL_BF16;
    same.only_float32_state = !same.only_bf16_state;
    bool fits = vl_plan_fits(&same, session->parameters, session->model);
    if (vl_plan_memory(fits ? &same : &request, session->parameters, session->model, plan, err) != VL_OK)
        return vl_error_locate(err, "--metrics");
    if (!fits && session->rank == 0)
        vl_warn("the KV cache of --metrics needs another memory plan, so results will round differently than "
                "without it; a lower --max_new_tokens may avoid that");
    return VL_OK;
}

vl_status vl_session_plan(vl_session *session, const vl_plan_request *request, vl_error *err)
{
    vl_status status = vl_plan_memory(request, session->parameters, session->model, &session->plan, err);
    if (status == VL_OK && session->settings->training.metrics.count && !request->new_tokens)
        return plan_scoring(session, *request, err);
    const vl_tuning_options *tuning = &session->settings->tuning;
    if (status != VL_FAILED || !request->optimizer)
        return status;
    for (size_t i = tuning->lora_enable ? 2 : tuning->freeze_vision_tower ? 1 : 0; i < VL_COUNT(lighter); i++)
        if (fits_with(session, request, lighter[i]))
            return vl_error_advise(err, "it would fit with %s", lighter[i].flags);
    return status;
}

static vl_status read_from_files(void *loader, const vl_chunk *chunk, void *values, vl_dtype dtype,
                                 vl_error *err)
{
    return vl_loader_read(loader, chunk->piece, chunk->part.first, chunk->part.count, values, dtype, err);
}

/* Pinned pages cannot be swapped, so too many of them would get the process killed without a word. */
static vl_status create_store(vl_session *session, vl_error *err)
{
    int64_t needed = session->plan.store_bytes.host;
    int64_t available = needed ? vl_host_free_bytes(session->k, vl_ranks_launch(session->ranks)) : 0;
    vl_ranks_barrier(session->ranks); /* no rank takes its memory before all have looked */
    if (needed > available && !session->plan.state.offload)
        return vl_fail(err, VL_FAILED,
                       "the embedding needs %s of host memory for each rank, but only %s is free; "
                       "--offload_embedding never keeps it on the device",
                       vl_size((double)needed).text, vl_size((double)available).text);
    if (needed > available)
        return vl_fail(err, VL_FAILED,
                       "--offload_optimizer needs %s of host memory for each rank, but only %s is free; "
                       "--state_precision bf16 halves that",
                       vl_size((double)needed).text, vl_size((double)available).text);
    return vl_store_create(session->parameters, &session->plan.state, session->rank, session->k,
                           session->collectives, &session->store, err);
}

static vl_status read_for_generation(vl_session *session, vl_error *err)
{
    if (!session->plan.model.cache.new_tokens && !session->plan.model.answers)
        return VL_OK;
    const char *folder = vl_text_folder(session->model_folder, session->settings->model.adapter);
    return vl_generation_read(session->settings, folder, &session->summary->added_tokens, &session->tokenizer,
                              &session->sampling, err);
}

vl_status vl_session_load(vl_session *session, const vl_plan_request *request, vl_error *err)
{
    if (request)
        VL_TRY(vl_session_agree(session, vl_session_plan(session, request, err), err));
    if (session->rank == 0)
        vl_report_plan(&session->plan, session->k->name);
    VL_TRY(vl_session_agree(session, read_for_generation(session, err), err));
    VL_TRY(vl_session_agree(session, create_store(session, err), err));
    bool exact = session->k->dtype == VL_F32 || session->config.dtype == session->k->dtype;
    vl_status status = vl_store_load(session->store, read_from_files, session->loader, exact, err);
    if (status == VL_OK)
        status = vl_model_prepare(session->model, session->k, &session->plan.model, err);
    return vl_session_agree(session, status, err);
}

vl_route vl_session_route(const vl_session *session, vl_split split)
{
    const vl_training_options *options = &session->settings->training;
    int64_t micro_batch =
        VL_MIN(options->per_device_eval_batch_size, VL_MAX(MOST_FORWARD_STEP_SAMPLES / session->size, 1));
    int64_t wanted = VL_MIN(FORWARD_STEP_SAMPLES, MOST_FORWARD_STEP_SAMPLES / session->size);
    int64_t accumulation = VL_MAX(wanted / micro_batch, 1), samples = session->summary->splits[split].samples;
    vl_address first = {
        .split = split,
        .ordering = VL_IN_ORDER,
        .seed = (uint64_t)options->data_seed,
        .micro_batch = (int32_t)micro_batch,
        .accumulation = (int32_t)accumulation,
        .ranks = session->size,
        .reduction = options->eval_loss_reduction,
        .class_weight_count = session->class_weights ? (int32_t)session->summary->classes.count : 0,
        .class_weights = session->class_weights,
        .limits = session->plan.model.limits,
        .rank = session->rank,
    };
    return (vl_route){first, samples, vl_divide_up(samples, micro_batch * accumulation * session->size),
                      .config = &session->config};
}

vl_memory_usage vl_session_usage(const vl_session *session)
{
    return vl_measure_usage(session->k, session->free_at_start);
}

vl_ranks *vl_session_close_but_ranks(vl_session *session)
{
    vl_error ignored;
    if (session->k)
        session->k->host_wait(session->k, NULL, &ignored);
    vl_model_destroy(session->model);
    vl_store_destroy(session->store);
    vl_tokenizer_close(session->tokenizer);
    vl_loader_close(session->loader);
    vl_parameters_destroy(session->parameters);
    if (session->collectives)
        session->collectives->destroy(session->collectives);
    if (session->k) {
        vl_profile_stop(session->k);
        session->k->destroy(session->k);
    }
    vl_feed_close(session->feed);
    vl_ranks *ranks = session->ranks;
    free(session->class_weights);
    vl_companions_free(&session->companions);
    free(session->model_folder);
    *session = (vl_session){0};
    return ranks;
}

void vl_session_close(vl_session *session)
{
    vl_ranks_leave(vl_session_close_but_ranks(session));
}
