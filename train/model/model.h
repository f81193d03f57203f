/* A model, as the training loop sees it: packs go in, losses and gradients come out. One thread at
 * a time may use it, also through the functions that take it as const. */
#pragma once

#include "kernels/work.h"
#include "shared/options/groups/tuning.h"
#include "train/model/run/batch.h"

typedef struct vl_model vl_model;
typedef struct vl_head_kind vl_head_kind; /* see head.h */

enum { VL_MOST_RECOMPUTATION = VL_KEEP_INPUT };

/* What the memory plan chose. */
typedef struct {
    vl_pack_limits limits;
    int recomputation;   /* from 0, none, to VL_MOST_RECOMPUTATION; each degree needs less memory */
    bool training;       /* false: forward passes only */
    bool fp8;            /* for the layers' large matmuls; the kernels must have it */
    vl_cache_plan cache; /* for generation; see decoding.h */
    int32_t answers;     /* the most in one sample; above 0, it also allows a pass to weigh its labels */
} vl_model_plan;

/* The labels of one entry of a pack, in the order of its tokens. */
typedef struct {
    int32_t entry;
    int64_t count;
    const float *log_probs;
    const float *reference; /* the same with the adapters off; NULL unless the pass asks for it */
    float *weights;         /* of each label's cross-entropy; they start as the entry's loss_weight */
} vl_labels;

typedef struct {
    bool training;  /* with dropout, and a backward pass */
    uint64_t key;   /* of the seed and the step; dropout adds each sample's ordinal */
    bool continues; /* the last pass was of the same kind, and no weight has changed since */
    /* Optional, for the language head. It is called for each entry before vl_model_run() returns, between the
     * forward and the backward pass, and must not use the model. All ranks set these alike. */
    void (*weigh)(void *context, const vl_labels *labels);
    void *context;
    bool with_reference; /* also runs the decoder with its adapters off, and the tower if it has any */
    float temperature;   /* divides the logits; 0 means 1 */
} vl_pass;

/* What a pass found for one sample of its pack. */
typedef struct {
    double loss; /* summed over its labels, unweighted; in training, each label bears any balance loss */
    double prediction; /* the class or the value, if the task has one */
} vl_outcome;

typedef struct {
    const vl_model_config *config;
    const vl_head_kind *head;
    const vl_tuning_options *tuning;
    bool frozen;          /* nothing trains; the options only say what is adapted and what is quantised */
    bool caches_features; /* then its feature cache must be opened before the first pass */
} vl_model_design;

/* Declares the model's tensors in `parameters`, and decides which are trained. Touches no device, and keeps
 * neither the configuration nor the options. */
vl_status vl_model_create(const vl_model_design *design, vl_parameters *parameters, vl_model **out,
                          vl_error *err);
void vl_model_destroy(vl_model *model); /* NULL is fine */

/* Whether adapters are all that trains, so that without them the model stays as it was loaded. */
bool vl_model_holds_reference(const vl_model *model);

struct vl_feature_cache *vl_model_feature_cache(const vl_model *model); /* NULL unless the design has one */
/* The elements that the tower gives for each media token; 0 if it or its merger trains. */
int64_t vl_model_frozen_feature_width(const vl_model *model);

/* The device memory that vl_model_prepare() takes, for activations of `dtype`. */
int64_t vl_model_bytes(const vl_model *model, const vl_model_plan *plan, vl_dtype dtype);
vl_status vl_model_prepare(vl_model *model, const vl_kernels *k, const vl_model_plan *plan, vl_error *err);
const vl_model_plan *vl_model_planned(const vl_model *model);

/* Refuses a pack that this model or its plan cannot take. Otherwise queues the pass, and is done with the
 * pack. It waits only to weigh, or if two earlier passes are still queued. The gradient is of the sum of
 * loss_weight * loss. `outcomes`, one for each entry, must stay until vl_model_collect() has filled them. */
vl_status vl_model_run(vl_model *model, const vl_pack *pack, vl_pass pass, vl_outcome *outcomes,
                       vl_error *err);
vl_status vl_model_collect(vl_model *model, vl_error *err); /* waits for every queued pass */

/* The matrix FLOPs that training on the pack needs, without recomputation. */
double vl_model_flops(const vl_model *model, const vl_pack *pack, bool with_reference);
/* Adds all that a GPU would do for the pack under this plan. */
void vl_model_add_work(const vl_model *model, const vl_pack *pack, const vl_model_plan *plan,
                       bool with_reference, vl_work *work);
