/* Cross-entropy, with its gradient in the same pass. */
#pragma once

#include "kernels/profile.h"

/* For each row, with p its target's probability: loss = -(1 - p)^focal_gamma * ln p. */
typedef struct {
    vl_tensor logits;       /* with `weights`, overwritten by the gradient of the sum of weight * loss */
    const int32_t *targets; /* one for each row; a negative one gives no loss and no gradient */
    const float *weights;   /* one for each row; NULL for the losses alone */
    float *losses;          /* one for each row, unweighted */
    float label_smoothing, focal_gamma;
} vl_cross_entropy;

typedef struct vl_cross_entropy_kernels {
    void (*run)(const vl_kernels *k, const vl_cross_entropy *loss);
} vl_cross_entropy_kernels;

static inline void vl_op_cross_entropy(const vl_kernels *k, const vl_cross_entropy *loss)
{
    if (!vl_begin_pass(k, "cross_entropy", loss->logits, vl_bytes_of(loss->logits) * (loss->weights ? 2 : 1)))
        return;
    k->cross_entropy->run(k, loss);
    vl_end(k);
}
