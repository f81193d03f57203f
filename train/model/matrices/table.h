/* An embedding table, which may have an adapter: row i is then W[i] + scale * A^T[i] * B^T. */
#pragma once

#include "train/model/matrices/adapter.h"

typedef struct vl_table {
    vl_parameter *weight;
    vl_parameter *a, *b; /* NULL without an adapter */
    float scale;
    struct {
        vl_tensor low;
    } saved;
} vl_table;

/* Each output row is the weighted sum of `taps` rows of the table. Both arrays are on the device, and hold
 * taps x output rows. A negative index gives nothing. `scales` may be NULL. */
typedef struct {
    int taps;
    const int32_t *indices;
    const float *scales;
} vl_lookup;

/* The rows are padded, so that the table also serves as an output layer. */
void vl_table_declare(vl_table *table, vl_inventory *inventory, const char *name, int64_t rows,
                      int64_t width);
void vl_table_adapt(vl_table *table, const vl_module *module, vl_adapter_design design);

void vl_table_forward(vl_runner *run, vl_table *table, vl_accumulator y, vl_lookup lookup);
void vl_table_backward(vl_runner *run, const vl_table *table, vl_tensor dy, vl_lookup lookup);
