/* The model's memory, and its queue of passes. Private to model.c, upload.c and decoding.c. */
#pragma once

#include "shared/base/pool.h"
#include "train/model/network.h"

enum { VL_QUEUED_PASSES = 2 };

typedef struct {
    int64_t outputs;
    double target;
    int32_t balanced_spans; /* those of its spans that have a balance loss */
} vl_queued_sample;

/* The stage of one queued pass. The host fills one while the device works from the other. Results come first
 * in it, and what follows them is uploaded. */
typedef struct {
    vl_staging stage;
    vl_event *uploaded, *done;
    vl_staged losses, reference, scores, balance_losses;
    int64_t result_bytes;
    /* What to make of the results. */
    vl_outcome *outcomes;
    vl_queued_sample *samples;
    int32_t count;
} vl_queued_pass;

struct vl_model {
    vl_network *network;
    const vl_kernels *k;
    vl_model_plan plan;
    char *device, *pinned; /* the arena comes after the stages */
    int64_t stage_bytes, arena_bytes;
    vl_queued_pass passes[VL_QUEUED_PASSES];
    int next_pass;
    vl_pool *copiers; /* see upload.c */
};

/* Checks the pack, stages it in place of the older pass, and queues its upload. The caller records `done`. */
vl_status vl_model_stage(vl_model *model, const vl_batch_source *source, bool training, vl_queued_pass **out,
                         vl_error *err);
void vl_model_upload(const vl_model *model, const vl_batch_source *source, const vl_queued_pass *into);
vl_runner vl_runner_for(const vl_model_plan *plan, bool training); /* without kernels or memory */
vl_runner vl_model_runner(const vl_model *model, bool training);

typedef struct {
    int64_t stage, arena;
} vl_footprint;

/* Of the cache, beside the largest pack of prompts or the largest step. */
vl_footprint vl_decoding_footprint(vl_network *network, const vl_model_plan *plan, vl_dtype dtype);
