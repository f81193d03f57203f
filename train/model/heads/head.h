/* What turns the decoder's output rows into losses: the output layer over the vocabulary, or a classifier.
 * A head makes its gradients at once, so that logits never outlive it. */
#pragma once

#include "kernels/operations/cross_entropy.h"
#include "shared/options/groups/tuning.h"
#include "train/model/decoder/decoder.h"

typedef struct {
    vl_layer *layer;
    vl_linear bridge; /* a classifier's hidden layer, if it has one */
    vl_linear score;
    int64_t classes; /* or tokens, without the padding; 1 is a regression */
    float label_smoothing, focal_gamma, dropout;
} vl_head;

/* On the device, float32. */
typedef struct {
    float *losses; /* for each output */
    float *scores; /* a classifier's: outputs x classes */
} vl_head_results;

void vl_language_head_declare(vl_head *head, vl_inventory *inventory, const char *name,
                              const vl_decoder *decoder, const vl_tuning_options *tuning);
void vl_classifier_declare(vl_head *head, vl_inventory *inventory, const vl_model_config *config,
                           const vl_tuning_options *tuning);

/* dx is optional, and gets the gradient of the weighted losses. */
void vl_language_head_loss(vl_runner *run, vl_head *head, const vl_batch *batch, vl_head_results results,
                           vl_tensor dx, vl_tensor x);
/* A regression writes no losses: they are (score - target)^2. */
void vl_classifier_loss(vl_runner *run, vl_head *head, const vl_batch *batch, vl_head_results results,
                        vl_tensor dx, vl_tensor x);

/* For generation: `logits` is float32, outputs x vocabulary. */
void vl_language_head_logits(vl_runner *run, vl_head *head, vl_tensor logits, vl_tensor x);

/* The losses of `logits`, which are those of the outputs from `first` on, and in training their gradient. */
static inline void vl_head_cross_entropy(const vl_runner *run, const vl_head *head, const vl_batch *batch,
                                         vl_tensor logits, int64_t first, float *losses)
{
    vl_cross_entropy loss = {
        .logits = vl_columns(logits, 0, head->classes),
        .targets = (const int32_t *)batch->targets.device + first,
        .weights = run->training ? (const float *)batch->weights.device + first : NULL,
        .losses = losses + first,
        .label_smoothing = head->label_smoothing,
        .focal_gamma = head->focal_gamma,
    };
    vl_op_cross_entropy(run->k, &loss);
}
