/* y = x * W^T + bias: the one way to a weight matrix, be it frozen, trained, adapted or quantised.
 *
 * An adapter adds low * B^T. That is cheapest folded into the one matmul [x, low] * [W, B]^T, and its
 * backward pass into [dy, low_gradient] * [W; A]. So an adapted W has a margin for B and A, and an x or a dy
 * whose rows have a gap between them lends it. Without a gap, a narrow x or dy is copied. Otherwise, and
 * without a margin, the two matmuls stay apart. A quantised W gets its margin as it is written out. */
#pragma once

#include "train/model/matrices/adapter.h"

/* Several modules that read the same input share one matrix, and their outputs lie side by side. */
typedef struct {
    const char *names[VL_MAX_PIECES];
    int64_t outputs[VL_MAX_PIECES];
    int64_t inputs;
    bool bias;
    bool pad_inputs, pad_outputs; /* with zeros, to VL_PADDED_WIDTH; each module's outputs alone */
    bool unadaptable;             /* peft has no linear adapter for it */
} vl_linear_design;

typedef struct vl_linear {
    vl_parameter *weight, *bias;
    int64_t inputs, outputs; /* with the padding, and without the margin */
    vl_adapter adapter;
    bool in_block;            /* one of the large matmuls, which may run in FP8 or have a margin */
    int64_t number;           /* W's, among the parameters */
    int64_t measured_version; /* of the weights, when W's largest magnitude was last found */
    /* Each is none unless the forward pass kept it. */
    struct {
        vl_tensor low;      /* the adapter's */
        vl_tensor turned_x; /* in FP8 */
    } saved;
} vl_linear;

void vl_linear_declare(vl_linear *linear, vl_inventory *inventory, const vl_linear_design *design);
/* Declares a layer without bias whose matrix is an embedding's. */
void vl_linear_declare_tied(vl_linear *linear, vl_inventory *inventory, const char *name,
                            vl_parameter *weight);
/* Declares a convolution whose stride is its kernel: outputs x 3 x time x side x side, or without time if 0.
 */
void vl_linear_declare_patches(vl_linear *linear, vl_inventory *inventory, const char *name, int64_t outputs,
                               int64_t time, int64_t side, bool bias);

/* Gives W its margin, if it can use one. For when adapters, freezing and quantisation are settled. */
void vl_linear_settle(vl_linear *linear);

/* Whether the backward pass reads x. In a block, that is known once the forward pass has run. */
static inline bool vl_linear_needs_input(const vl_linear *linear)
{
    return (vl_is_trained(linear->weight) && !linear->saved.turned_x.data) || linear->adapter.a;
}

/* Memory for an x or a dy, with the gap that the layer can use. */
vl_tensor vl_linear_take(vl_runner *run, const vl_linear *linear, int64_t rows, int64_t columns,
                         vl_life life);

/* The same for an x that a norm or an activation will write. It is kept only if it is needed, and not to be
 * made again. */
vl_tensor vl_linear_take_input(vl_runner *run, const vl_linear *linear, int64_t rows);

/* y = linear(x) + addend, which is optional and may be y. */
void vl_linear_forward(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor addend);

/* As matmul_activate: activated = activate(y), or swiglu(y) if it is half as wide. y holds the matmul only
 * if it is kept. */
void vl_linear_activate(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_activation kind,
                        vl_tensor activated);

/* y = linear(x), with its first `columns` turned by the rotary. */
void vl_linear_turn(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor angles,
                    int64_t columns);

/* Overwrites dx, which is optional, and adds to the gradients of all that is trained. */
void vl_linear_backward(vl_runner *run, vl_linear *linear, vl_tensor dx, vl_tensor dy, vl_tensor x);

/* The same where x was activate(inner), or swiglu(inner) if it is half as wide; an x that is none is made
 * again. Overwrites `inner`, and returns its gradient, which lasts until the caller drops its scratch. */
vl_tensor vl_linear_backward_activated(vl_runner *run, vl_linear *linear, vl_activation kind, vl_tensor dy,
                                       vl_tensor inner, vl_tensor x);
