/* The transformer block of every decoder and tower:
 *
 *     middle = x + out(attention(x))
 *     y = middle + mlp(middle)
 */
#pragma once

#include "train/model/layers/attention.h"
#include "train/model/layers/mlp.h"

/* The MLP's norm and outer widths are the attention's, and need not be set. */
typedef struct {
    vl_attention_design attention;

    vl_mlp_design mlp;
} vl_block_design;

/* The rows whose results are wanted. All arrays are on the device. */
typedef struct {
    int64_t count;
    const int32_t *rows;   /* for each of them */
    const int32_t *places; /* for each of all rows: which of them it is, or -1 */
    const uint64_t *row_keys;
} vl_row_selection;

typedef struct {
    vl_attention_context attention;
    const uint64_t *row_keys;
    const vl_row_selection *selection; /* NULL for all rows */
} vl_block_context;

typedef struct {
    vl_layer *layer;
    vl_self_attention attention;

    vl_mlp mlp;
    struct {
        vl_block_context context;
        vl_tensor x, middle;
    } saved;
} vl_block;

/* Declares block `index` of `count`, as the layer PREFIX.INDEX. */
void vl_block_declare(vl_block *block, vl_inventory *inventory, vl_model_part part, const char *prefix,
                      int index, int count, const vl_block_design *design);

/* x must be kept, and so is the result. A block without a backward pass works in place. */
vl_tensor vl_block_forward(vl_runner *run, vl_block *block, const vl_block_context *context, vl_tensor x);

/* Scratch for the gradient that passes down a stack whose top is `block`. Only norms may be the last to write
 * it. */
vl_tensor vl_block_take_gradient(vl_runner *run, const vl_block *block, int64_t rows);

/* Overwrites dy. Without a selection, dx is dy. Does nothing if the block has no backward pass. */
void vl_block_backward(vl_runner *run, vl_block *block, vl_tensor dx, vl_tensor dy);
