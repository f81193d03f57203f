/* A head turns the decoder's output rows into losses. It makes its gradients at once, so that logits never
 * outlive it. The objective chooses its kind. */
#pragma once

#include "kernels/operations/cross_entropy.h"
#include "train/model/decoder.h"
#include "train/model/model.h"

/* A kind may keep more, in a struct that begins with this one. */
typedef struct {
    vl_layer *layer;
    vl_linear score;
    int64_t classes; /* or tokens, without the padding */
    float label_smoothing, focal_gamma;
} vl_head;

/* Float32. */
typedef struct {
    float *losses;         /* for each output */
    float *scores;         /* outputs x classes, if the outputs are the last rows */
    float *balance_losses; /* for each span, if the pass takes them; no head does */
} vl_head_results;

struct vl_head_kind {
    vl_outputs outputs;
    /* The inventory owns the result. */
    vl_head *(*declare)(vl_inventory *inventory, const vl_model_config *config, const vl_decoder *decoder,
                        const vl_tuning_options *tuning);
    /* With results on the device. dx is optional, and gets the gradient of the weighted losses. */
    void (*loss)(vl_runner *run, vl_head *head, const vl_batch *batch, vl_head_results results, vl_tensor dx,
                 vl_tensor x);
    /* What the results of a sample's `count` outputs come to, on the host. */
    vl_outcome (*outcome)(const vl_head *head, vl_head_results results, int64_t count, double target);

    /* For a head that learns the samples' targets; NULL for one that learns their tokens. */
    vl_status (*check_target)(const vl_head *head, double target, vl_error *err);
    void (*stage_target)(const vl_head *head, double target, const vl_batch *batch, int64_t output);
};

/* The output layer over the vocabulary. */
extern const vl_head_kind vl_language_head;

/* The losses alone, as a training pass will find them, dropout included. */
void vl_language_head_losses(vl_runner *run, vl_head *head, const vl_batch *batch, float *losses,
                             vl_tensor x);
/* For generation: `logits` is as wide as the padded vocabulary. */
void vl_language_head_logits(vl_runner *run, vl_head *head, vl_tensor logits, vl_tensor x);

/* The losses of `logits`, which are those of the outputs from `first` on, and if asked their gradient. */
static inline void vl_head_cross_entropy(const vl_runner *run, const vl_head *head, const vl_batch *batch,
                                         vl_tensor logits, int64_t first, float *losses, bool with_gradient)
{
    vl_cross_entropy loss = {
        .logits = vl_columns(logits, 0, head->classes),
        .targets = (const int32_t *)batch->targets.device + first,
        .weights = with_gradient ? (const float *)batch->weights.device + first : NULL,
        .losses = losses + first,
        .label_smoothing = head->label_smoothing,
        .focal_gamma = head->focal_gamma,
    };
    vl_op_cross_entropy(run->k, &loss);
}
