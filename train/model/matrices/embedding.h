/* An embedding, which may have an adapter: row i is then W[i] + scale * A^T[i] * B^T. */
#pragma once

#include "train/model/matrices/adapter.h"

typedef struct vl_embedding {
    vl_parameter *weight;
    vl_parameter *a, *b; /* NULL without an adapter */
    float scale;
    struct {
        vl_tensor low;
    } saved;
} vl_embedding;

/* Each output row is the weighted sum of `taps` rows of the embedding. Both arrays are on the device, and
 * hold taps x output rows. A negative index gives nothing. `scales` may be NULL. */
typedef struct {
    int taps;
    const int32_t *indices;
    const float *scales;
} vl_lookup;

/* The rows are padded, so that it also serves as an output layer. */
void vl_embedding_declare(vl_embedding *embedding, vl_inventory *inventory, const char *name, int64_t rows,
                          int64_t width);
void vl_embedding_adapt(vl_embedding *embedding, const vl_module *module, vl_adapter_design design);

void vl_embedding_forward(vl_runner *run, vl_embedding *embedding, vl_accumulator y, vl_lookup lookup);
void vl_embedding_backward(vl_runner *run, const vl_embedding *embedding, vl_tensor dy, vl_lookup lookup);
