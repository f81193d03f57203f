/* The memory plan: how large packs are, how far state is sharded, how much is recomputed, and at what
 * precision state is kept. It is made before anything is allocated, and needs no device. */
#pragma once

#include "train/model/model.h"
#include "train/state/store.h"

typedef struct {
    const vl_optimizer_kind *optimizer; /* NULL without training */
    bool gpu, offload, fp8;
    bool host_embedding, may_move_embedding; /* the second leaves the first to the plan */
    /* For generation, unless `new_tokens` is 0. The last two are left to the plan if 0. */
    int32_t new_tokens, copies; /* the longest answer; the answers to each prompt, where 0 means 1 */
    int64_t prompts;
    int64_t sequences, cache_tokens;
    int32_t answers; /* as in vl_model_plan */
    int ranks;
    int64_t budget;         /* device memory for all that the plan lists */
    vl_pack_limits largest; /* the most that any one sample needs of each */
    vl_pack_limits typical; /* what a usual sample needs */
    int64_t step_samples;   /* of one rank; no pack needs to hold more */

    int64_t mean_tokens; /* of a sample */

    /* What the user or a checkpoint fixed. Each is left to the plan if 0, but -1 for stage and degree. */
    vl_pack_limits limits;
    int64_t pack_tokens;
    int stage, recomputation;
    bool only_float32_state, only_bf16_state;
} vl_plan_request;

typedef struct {
    vl_state_plan state;
    vl_model_plan model;
    vl_store_bytes store_bytes;
    int64_t activation_bytes, workspace_bytes, total_bytes, budget;
} vl_memory_plan;

/* Whether any plan fits. */
bool vl_plan_fits(const vl_plan_request *request, vl_parameters *parameters, const vl_model *model);

/* A refusal names settings that would fit. */
vl_status vl_plan_memory(const vl_plan_request *request, vl_parameters *parameters, const vl_model *model,
                         vl_memory_plan *plan, vl_error *err);
