/* LoRA on the pieces of one linear layer. Piece p gains (scale * dropout(x) * A_p^T) * B_p^T. The As are one
 * matrix, so that x is read once. What is in the brackets, for all pieces side by side, is called `low`. */
#pragma once

#include "kernels/operations/matmul.h"
#include "train/model/run/inventory.h"

typedef struct {
    int64_t rank;
    float scale, dropout;
} vl_adapter_design;

static inline int64_t vl_padded_rank(const vl_adapter_design *design)
{
    return vl_round_up(design->rank, 8);
}

typedef struct {
    vl_parameter *b;
    int64_t first_output;
    uint64_t key; /* each piece has its own dropout mask */
} vl_adapted_piece;

typedef struct {
    vl_adapter_design design;
    vl_parameter *a;           /* NULL if the layer has no adapter */
    const vl_staged *row_keys; /* NULL for the layer's */
    int count;
    vl_adapted_piece pieces[VL_MAX_PIECES];
    void *saved_masks; /* dropout's; NULL unless the forward pass kept them */
} vl_adapter;

/* Adds one of an adapter's two matrices, to be trained, as the piece that peft names for that role. */
vl_piece *vl_adapter_add_piece(vl_parameter *parameter, const vl_module *module, vl_piece_role role,
                               int64_t rows, int64_t columns, vl_initial initial);

/* Adds an adapter for one piece of a linear layer. `key` tells it from the model's other adapters. */
void vl_adapter_add(vl_adapter *adapter, const vl_module *module, vl_adapter_design design, uint64_t key);

static inline bool vl_adapter_drops(const vl_runner *run, const vl_adapter *adapter)
{
    return run->training && adapter->design.dropout > 0;
}

void vl_adapter_low(vl_runner *run, vl_adapter *adapter, vl_tensor low, vl_tensor x);

/* Lists the copies that make the Bs the blocks of one block-diagonal matrix, which must be zero between them.
 */
void vl_adapter_list_b(const vl_runner *run, const vl_adapter *adapter, vl_tensor joined, vl_copies *copies);
/* That matrix: made in `room`, unless one B is all of it. */
vl_tensor vl_adapter_joined_b(const vl_runner *run, const vl_adapter *adapter, vl_tensor room);

/* Adds to the Bs' gradients, and writes that of dropout(x) * A^T. */
void vl_adapter_backward_b(const vl_runner *run, const vl_adapter *adapter, vl_tensor low_gradient,
                           vl_tensor dy, vl_tensor low);
/* With dropout, writes the adapter's share of dx. Without, that is low_gradient * A, which the caller adds.
 */
void vl_adapter_dropped_gradient(vl_runner *run, const vl_adapter *adapter, vl_tensor dx,
                                 vl_tensor low_gradient);
void vl_adapter_backward_a(vl_runner *run, const vl_adapter *adapter, vl_tensor low_gradient, vl_tensor x);
