#include "train/model/plan.h"

#include "shared/base/log.h"

/* Tokens in a pack. Past `enough` the matmuls run no faster, so more is taken only if a whole step then
 * fits in one pass of `most`, or if memory that nothing else wants holds `ample`, which halves what the
 * passes themselves cost. Below `good` the matmuls slow down by more than the first degree of recomputation
 * costs, which repeats none, and below `few` by more than sharding or any other degree does. */
typedef struct {
    int64_t few, good, enough, most, ample;
} pack_sizes;

static const pack_sizes GPU_PACKS = {3072, 6144, 12288, 16384, 24576};
static const pack_sizes CPU_PACKS = {512, 512, 2048, 2048, 2048};

enum { GPU_SEQUENCES = 256, CPU_SEQUENCES = 32 };
enum { MOST_RANKS_ADVISED = 1024, FEWEST_TOKENS_ADVISED = 256 };

typedef struct {
    const vl_plan_request *request;
    vl_parameters *parameters;
    const vl_model *model;
} planner;

/* As much of a sample's need as a pack of `tokens` has, if it is as dense as the densest usual sample. */
static int32_t patches_for(const vl_plan_request *request, int64_t tokens)
{
    int64_t patches = request->largest.patches;
    patches = VL_MAX(patches, vl_divide_up(tokens * patches, VL_MAX(request->largest.tokens, 1)));
    patches =
        VL_MAX(patches, vl_divide_up(tokens * request->typical.patches, VL_MAX(request->typical.tokens, 1)));
    return (int32_t)VL_MIN(VL_MIN(patches, request->step_samples * request->largest.patches), INT32_MAX);
}

static vl_pack_limits limits_for(const vl_plan_request *request, int64_t tokens)
{
    if (request->limits.tokens)
        return request->limits;
    tokens = VL_MAX(VL_MIN(tokens, request->step_samples * request->largest.tokens), request->largest.tokens);
    return (vl_pack_limits){
        .samples = (int32_t)VL_MIN(request->step_samples, tokens),
        .tokens = (int32_t)tokens,
        .labels = (int32_t)VL_MIN(request->step_samples * request->largest.labels, tokens),
        .patches = patches_for(request, tokens),
    };
}

/* Where samples are all of about one length, room for a part of one would be wasted. */
static int64_t token_grain(const vl_plan_request *request)
{
    int64_t largest = VL_MAX(request->largest.tokens, 1);
    return largest * 20 <= request->typical.tokens * 21 && largest > 256 ? largest : 256;
}

static int64_t to_nearest_grain(const vl_plan_request *request, int64_t tokens)
{
    int64_t grain = token_grain(request);
    return VL_MAX((tokens + grain / 2) / grain, 1) * grain;
}

static int64_t most_tokens(const vl_plan_request *request)
{
    if (request->pack_tokens)
        return request->pack_tokens;
    pack_sizes sizes = request->gpu ? GPU_PACKS : CPU_PACKS;
    return to_nearest_grain(
        request, request->step_samples * request->mean_tokens <= sizes.most ? sizes.most : sizes.enough);
}

/* Completes `plan` with its activations and its total, which it returns. */
static int64_t add_up(const planner *p, vl_memory_plan *plan)
{
    const vl_store_bytes *store = &plan->store_bytes;
    plan->activation_bytes = vl_model_bytes(p->model, &plan->model, plan->state.weights_dtype);
    plan->total_bytes = store->weights + store->gradients + store->optimizer + store->buffers +
                        plan->activation_bytes + plan->workspace_bytes + (p->request->gpu ? 0 : store->host);
    return plan->total_bytes;
}

/* Completes `plan`, whose state and recomputation are set, for packs of `tokens`. */
static bool fits_with(const planner *p, int64_t tokens, vl_memory_plan *plan)
{
    plan->model.limits = limits_for(p->request, tokens);
    return add_up(p, plan) <= plan->budget;
}

/* Takes the largest packs that fit, but none below `fewest` tokens. */
static bool fit_packs(const planner *p, int64_t fewest, vl_memory_plan *plan)
{
    int64_t most = most_tokens(p->request), grain = token_grain(p->request);
    fewest = p->request->pack_tokens ? most : VL_MIN(vl_round_up(fewest, grain), most);
    if (!fits_with(p, fewest, plan))
        return false;
    for (int64_t tokens = most; tokens > fewest; tokens -= grain)
        if (fits_with(p, tokens, plan))
            return true;
    return fits_with(p, fewest, plan);
}

/* To generate, a rank needs all the weights. */
static int last_stage(const vl_plan_request *request)
{
    return request->ranks == 1 ? 0 : request->new_tokens ? 2 : 3;
}

static bool fit_stage(const planner *p, int64_t fewest, vl_memory_plan *plan)
{
    const vl_plan_request *request = p->request;
    for (int stage = 0; stage <= last_stage(request); stage++) {
        if (request->ranks > 1 && request->stage >= 0 && stage != request->stage)
            continue;
        plan->state.stage = stage;
        plan->store_bytes = vl_store_measure(p->parameters, &plan->state);
        if (fit_packs(p, fewest, plan))
            return true;
    }
    return false;
}

static bool fit_recomputation(const planner *p, int64_t fewest, vl_memory_plan *plan)
{
    int most = p->request->optimizer ? VL_MOST_RECOMPUTATION : 0, least = 0;
    if (p->request->recomputation >= 0)
        least = most = VL_MIN(p->request->recomputation, most);
    for (plan->model.recomputation = least; plan->model.recomputation <= most; plan->model.recomputation++)
        if (fit_stage(p, fewest, plan))
            return true;
    return false;
}

/* Each pass has a cost of its own on a GPU, in launches and in reading or dequantising the weights. So packs
 * are halved only when no degree of recomputation makes room for them. */
static bool fit_largest(const planner *p, vl_memory_plan *plan)
{
    const vl_plan_request *request = p->request;
    int64_t few = (request->gpu ? GPU_PACKS : CPU_PACKS).few;
    if (fit_recomputation(p, few, plan))
        return true;
    for (few = limits_for(request, few).tokens / 2; request->gpu && few > request->largest.tokens; few /= 2)
        if (fit_recomputation(p, few, plan))
            return true;
    return fit_recomputation(p, 0, plan);
}

/* The table's rows then cross the bus in each pass, which costs less than repeated matmuls or small packs. */
static bool fit_with_any_embedding(const planner *p, vl_memory_plan *plan)
{
    const vl_plan_request *request = p->request;
    plan->state.host_embedding = request->host_embedding;
    bool fits = fit_largest(p, plan);
    if (!request->gpu || !request->may_move_embedding ||
        (fits && plan->model.recomputation <= VL_KEEP_MATMULS &&
         plan->model.limits.tokens >= limits_for(request, GPU_PACKS.few).tokens))
        return fits;
    vl_memory_plan moved = *plan;
    moved.state.host_embedding = true;
    bool moved_fits = fit_largest(p, &moved);
    if (!fits || moved.model.limits.tokens > plan->model.limits.tokens ||
        moved.model.recomputation < plan->model.recomputation)
        *plan = moved;
    return moved_fits;
}

/* Takes the first degree of recomputation if that makes small packs half as large again, and so fewer. */
static void trade_for_larger_packs(const planner *p, vl_memory_plan *plan)
{
    const vl_plan_request *request = p->request;
    int64_t tokens = plan->model.limits.tokens;
    if (!request->optimizer || request->recomputation >= 0 || plan->model.recomputation > 0 ||
        tokens >= (request->gpu ? GPU_PACKS : CPU_PACKS).good)
        return;
    vl_memory_plan other = *plan;
    other.model.recomputation = 1;
    if (!fit_packs(p, 0, &other))
        return;
    int64_t larger = other.model.limits.tokens, in_step = request->step_samples * request->mean_tokens;
    if (2 * larger >= 3 * tokens && vl_divide_up(in_step, larger) < vl_divide_up(in_step, tokens))
        *plan = other;
}

/* Not with recomputation, which says that memory is short or wanted elsewhere. */
static void take_ample_packs(const planner *p, vl_memory_plan *plan)
{
    const vl_plan_request *request = p->request;
    int64_t ample = to_nearest_grain(request, (request->gpu ? GPU_PACKS : CPU_PACKS).ample);
    vl_memory_plan larger = *plan;
    if (request->optimizer && !request->pack_tokens && plan->model.recomputation == 0 &&
        request->step_samples * request->mean_tokens > plan->model.limits.tokens &&
        fits_with(p, ample, &larger))
        *plan = larger;
}

/* Room for the longest sequence, and usual ones in the other slots. */
static vl_cache_plan cache_for(const vl_plan_request *request, int64_t slots)
{
    if (!request->new_tokens)
        return (vl_cache_plan){0};
    vl_cache_plan cache = {request->largest.tokens, request->new_tokens, (int32_t)slots};
    int64_t prompts = vl_divide_up(slots, VL_MAX(request->copies, 1));
    int64_t usual = vl_pages_for(VL_MAX(request->typical.tokens, request->mean_tokens));
    int64_t others = (prompts - 1) * usual + (slots - 1) * vl_pages_for(request->new_tokens);
    int64_t longest = vl_slot_pages(&cache);
    cache.pages = request->cache_tokens
                      ? VL_MIN(VL_MAX(request->cache_tokens / VL_PAGE_TOKENS, longest), slots * longest)
                      : longest + others;
    return cache;
}

/* Gives generation as many slots as fit. Where it only scores a training run, it gets only the memory that
 * training has anyway, unless the user has named a size. */
static void enlarge_cache(const planner *p, vl_memory_plan *plan)
{
    const vl_plan_request *request = p->request;
    int64_t most = request->sequences ? request->sequences : request->gpu ? GPU_SEQUENCES : CPU_SEQUENCES;
    most = request->new_tokens ? VL_MIN(most, request->prompts * VL_MAX(request->copies, 1)) : 0;
    bool borrows = request->optimizer && !request->copies && !request->sequences && !request->cache_tokens;
    int64_t limit = borrows ? plan->total_bytes : plan->budget;
    for (int64_t fewest = 2; fewest <= most;) {
        vl_memory_plan larger = *plan;
        int64_t slots = (fewest + most) / 2;
        larger.model.cache = cache_for(request, slots);
        if (add_up(p, &larger) <= limit) {
            *plan = larger;
            fewest = slots + 1;
        } else {
            most = slots - 1;
        }
    }
}

/* If nothing fits, `plan` is left as the smallest one. */
static bool search(const planner *p, vl_memory_plan *plan)
{
    const vl_plan_request *request = p->request;
    *plan = (vl_memory_plan){
        .state = {.ranks = request->ranks,
                  .weights_dtype = request->gpu ? VL_BF16 : VL_F32,
                  .optimizer = request->optimizer,
                  .offload = request->offload && request->optimizer},
        .model = {.training = request->optimizer != NULL,
                  .fp8 = request->fp8,
                  .answers = request->answers,
                  .cache = cache_for(request, 1)},
        .workspace_bytes = request->gpu ? VL_CUDA_WORKSPACE_BYTES : 0,
        .budget = request->budget,
    };
    for (int lowered = request->only_bf16_state; lowered <= !request->only_float32_state; lowered++) {
        plan->state.state_dtype = lowered ? VL_BF16 : VL_F32;
        if (fit_with_any_embedding(p, plan)) {
            trade_for_larger_packs(p, plan);
            enlarge_cache(p, plan);
            take_ample_packs(p, plan);
            return true;
        }
    }
    return false;
}

bool vl_plan_fits(const vl_plan_request *request, vl_parameters *parameters, const vl_model *model)
{
    vl_memory_plan plan;
    return search(&(planner){request, parameters, model}, &plan);
}

static bool fits(const planner *p, const vl_plan_request *changed)
{
    return vl_plan_fits(changed, p->parameters, p->model);
}

/* Lifts what the user fixed, one thing after another, until the plan fits. */
static void advise_freedom(const planner *p, vl_strings *advice)
{
    vl_plan_request changed = *p->request;
    vl_strings flags = {0};
    bool found = false;
    if (changed.pack_tokens) {
        changed.pack_tokens = 0;
        vl_strings_add(&flags, "--pack_tokens 0");
        found = fits(p, &changed);
    }
    if (!found && changed.stage >= 0 && changed.stage < last_stage(&changed)) {
        changed.stage = last_stage(&changed);
        vl_strings_take(&flags, vl_format("--zero_stage %d", changed.stage));
        found = fits(p, &changed);
    }
    if (!found && changed.optimizer && changed.recomputation >= 0) {
        changed.recomputation = -1;
        vl_strings_add(&flags, "--gradient_checkpointing True --recomputation -1");
        found = fits(p, &changed);
    }
    if (!found && changed.optimizer && changed.only_float32_state) {
        changed.only_float32_state = false;
        vl_strings_add(&flags, "--state_precision bf16");
        found = fits(p, &changed);
    }
    if (found)
        vl_strings_take(advice, vl_strings_join(&flags, " "));
    vl_strings_free(&flags);
}

static void advise_shorter_samples(const planner *p, vl_strings *advice)
{
    vl_plan_request changed = *p->request;
    vl_pack_limits *largest = &changed.largest;
    while (largest->tokens / 2 >= FEWEST_TOKENS_ADVISED) {
        *largest = (vl_pack_limits){1, largest->tokens / 2, VL_MIN(largest->labels, largest->tokens / 2),
                                    largest->patches / 2};
        changed.typical = *largest;
        if (fits(p, &changed)) {
            vl_strings_take(advice, vl_format("samples of at most %d tokens (a lower --max_pixels, or "
                                              "--model_max_length %d --on_overlength skip)",
                                              largest->tokens, largest->tokens));
            return;
        }
    }
}

static void advise_shorter_answers(const planner *p, vl_strings *advice)
{
    vl_plan_request changed = *p->request;
    while ((changed.new_tokens /= 2) >= VL_PAGE_TOKENS) {
        if (fits(p, &changed)) {
            vl_strings_take(advice, vl_format("generated answers of at most %d tokens", changed.new_tokens));
            return;
        }
    }
}

static void advise_hardware(const planner *p, vl_strings *advice)
{
    vl_plan_request changed = *p->request;
    changed.offload = true;
    if (changed.gpu && changed.optimizer && !p->request->offload && fits(p, &changed))
        vl_strings_add(advice, "--offload_optimizer");
    changed = *p->request;
    for (changed.ranks *= 2; changed.gpu && changed.ranks <= MOST_RANKS_ADVISED; changed.ranks *= 2) {
        if (fits(p, &changed)) {
            vl_strings_take(advice, vl_format("%d GPUs", changed.ranks));
            return;
        }
    }
}

static vl_status refuse(const planner *p, const vl_memory_plan *smallest, vl_error *err)
{
    vl_error_set(err, VL_FAILED,
                 "the model does not fit in %s of %s memory: the smallest plan takes %s, of which %s are "
                 "activations for packs of %d tokens (the largest sample has %d)",
                 vl_size(smallest->budget).text, p->request->gpu ? "GPU" : "host",
                 vl_size(smallest->total_bytes).text, vl_size(smallest->activation_bytes).text,
                 smallest->model.limits.tokens, p->request->largest.tokens);
    vl_strings advice = {0};
    advise_freedom(p, &advice);
    advise_shorter_samples(p, &advice);
    advise_shorter_answers(p, &advice);
    advise_hardware(p, &advice);
    for (size_t i = 0; i < advice.count; i++)
        vl_error_advise(err, "it would fit with %s", advice.items[i]);
    vl_strings_free(&advice);
    return VL_FAILED;
}

vl_status vl_plan_memory(const vl_plan_request *request, vl_parameters *parameters, const vl_model *model,
                         vl_memory_plan *plan, vl_error *err)
{
    if (request->pack_tokens && request->pack_tokens < request->largest.tokens)
        return vl_fail(err, VL_USAGE,
                       "--pack_tokens is %lld, but the largest sample has %d tokens; raise it, or lower "
                       "--max_pixels or --model_max_length",
                       (long long)request->pack_tokens, request->largest.tokens);
    if (request->new_tokens && request->ranks > 1 && request->stage == 3)
        return vl_fail(err, VL_USAGE,
                       "generating answers needs the whole model on each rank; use --zero_stage 2");
    planner p = {request, parameters, model};
    return search(&p, plan) ? VL_OK : refuse(&p, plan, err);
}
