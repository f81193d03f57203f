/* y = x * W^T + bias: the one way to a weight matrix, be it frozen, trained, adapted, quantised or in FP8. */
#pragma once

#include "train/model/matrices/adapter.h"

/* Where a layer stands in its block, as far as FP8 cares. */
typedef enum { VL_ELSEWHERE, VL_INTO_MIXER, VL_OUT_OF_MIXER } vl_linear_place;

/* Several modules that read the same input share one matrix, and their outputs lie side by side. */
typedef struct {
    const char *names[VL_MAX_PIECES];
    int64_t outputs[VL_MAX_PIECES];
    int64_t inputs;
    bool bias;
    bool pad_inputs, pad_outputs; /* with zeros, to VL_PADDED_WIDTH; each module's outputs alone */
    bool unadaptable;             /* peft has no linear adapter for it */
    bool small;                   /* too small to gain from FP8 or quantisation, even in a block */
    const vl_staged *row_keys;    /* only if it runs on other rows than its layer */
    vl_linear_place place;
} vl_linear_design;

typedef struct vl_linear {
    vl_parameter *weight, *bias;
    int64_t inputs, outputs; /* with the padding, and without the margin */
    vl_adapter adapter;
    const vl_layer *layer;
    vl_linear_place place;
    int stack_depth;                    /* how many blocks its tower or decoder has */
    bool in_block;                      /* one of the large matmuls, which may run in FP8 or have a margin */
    bool has_margin;                    /* W is stored with room for its adapter; see folding.c */
    struct vl_linear *next_with_margin; /* in its layer */
    int64_t number;                     /* W's, among the parameters */
    int64_t measured_version;           /* of the weights, when W's largest magnitude was last found */
    /* Each is none unless the forward pass kept it. */
    struct {
        vl_tensor low;          /* the adapter's */
        vl_tensor transposed_x; /* in FP8 */
    } saved;
} vl_linear;

void vl_linear_declare(vl_linear *linear, vl_inventory *inventory, const vl_linear_design *design);
/* Declares a layer without bias whose matrix is an embedding's. */
void vl_linear_declare_tied(vl_linear *linear, vl_inventory *inventory, const char *name,
                            vl_parameter *weight);
/* Gives W its margin, if it can use one. For when adapters, freezing and quantisation are settled. */
void vl_linear_settle(vl_linear *linear, vl_layer *layer);

/* Whether the backward pass reads x. In a block, that is known once the forward pass has run. */
static inline bool vl_linear_needs_input(const vl_linear *linear)
{
    return (vl_is_trained(linear->weight) && !linear->saved.transposed_x.data) || linear->adapter.a;
}

/* How long an x that is cheap to make again, such as a norm's result, should last. */
vl_life vl_linear_input_life(const vl_runner *run, const vl_linear *linear);

/* Memory for x, y and dy, in the form that the layer handles fastest; any other tensor works too. The last
 * to write such an x or dy must be a norm, an activation or attention, or else see vl_piecemeal(). */
vl_tensor vl_linear_take_input(vl_runner *run, const vl_linear *linear, int64_t rows, vl_life life);
vl_tensor vl_linear_take_output(vl_runner *run, const vl_linear *linear, int64_t rows, vl_life life);
vl_tensor vl_linear_take_gradient(vl_runner *run, const vl_linear *linear, int64_t rows);

/* y = linear(x) + addend, which is optional and may be y. */
void vl_linear_forward(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor addend);

/* activated = activate(linear(x)). y holds linear(x) afterwards only if it is kept. */
void vl_linear_activate(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_activation kind,
                        vl_tensor activated);

/* y = linear(x), with rotary positions on its first `columns`. */
void vl_linear_rotate(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor angles,
                      int64_t columns);

/* Overwrites dx, which is optional, and adds to the gradients of all that is trained. */
void vl_linear_backward(vl_runner *run, vl_linear *linear, vl_tensor dx, vl_tensor dy, vl_tensor x);

/* The same where x was activate(inner); an x that is none is made again. Overwrites `inner`, and returns its
 * gradient, which lasts until the caller drops its scratch. */
vl_tensor vl_linear_backward_activated(vl_runner *run, vl_linear *linear, vl_activation kind, vl_tensor dy,
                                       vl_tensor inner, vl_tensor x);
