/* One pass through the model: its kernels, its memory, and what it keeps for the backward pass.
 *
 * All activations come from one arena. Kept tensors grow from its bottom and scratch from its top, both as
 * stacks. A rehearsal is the same pass over no memory and no weights, which is how the arena is measured. So
 * a smaller pack must never take more than a larger one at the same place in the code. */
#pragma once

#include "kernels/operations/add.h"
#include "train/model/run/stage.h"
#include "train/state/parameters.h"

/* The degrees of recomputation. Each keeps less of a block than the one before. */
typedef enum {
    VL_KEEP_ALL,
    VL_KEEP_MATMULS,   /* norms and activations are made again */
    VL_KEEP_ATTENTION, /* so is the MLP's first matmul */
    VL_KEEP_ATTENDED,  /* so is all but the attention's output */
    VL_KEEP_INPUT,
    VL_KEEP_NOTHING, /* no backward pass follows */
} vl_keeping;

typedef enum { VL_SCRATCH, VL_KEPT } vl_life;

/* Tensors that are acquired together, and their place in the backward pass. */
typedef struct vl_layer {
    const char *name; /* the start of its modules' names */
    vl_unit *unit;
    vl_model_part part;
    int from_top;                  /* 1 for the last block of its stack, and so on; 0 if it is not a block */
    const struct vl_layer *source; /* whose output it reads; NULL means any earlier layer's */
    const vl_staged *row_keys;     /* uint64 for each of its rows, if it can take an adapter with dropout */
    struct vl_linear *with_margin; /* the first of its linear layers that have one; see matrices/folding.c */
    bool trained;
    bool trained_below; /* its input needs a gradient */
} vl_layer;

typedef struct {
    const vl_kernels *k;
    bool training, fp8;
    bool without_adapters; /* only if it is not training */
    bool repeats; /* a forward pass on the same weights has already written the adapters into their margins */
    bool margins_written[2];  /* for each direction, in the layer that runs now */
    vl_keeping recomputation; /* the plan's */
    vl_keeping keeping;       /* in the layer that runs now */
    const uint64_t *row_keys; /* on the device: dropout's key for each row that runs now */
    /* For FP8, on the device: each parameter's largest magnitude. Passes of one version share them. */
    float *largest_weights;
    int64_t weights_version;
    char *arena;
    int64_t size, kept, scratch, peak; /* bytes */
} vl_runner;

/* A pass that computes nothing. It measures the arena and counts FLOPs with the code that really runs. */
typedef struct {
    vl_kernels k;
    vl_runner run;
    bool has_spans; /* FLOPs are counted only if the batch was filled, since attention's depend on it */
    double flops;
} vl_rehearsal;

/* Gives `rehearsal->run` its kernels and an arena without memory. The rehearsal must not move afterwards. */
void vl_rehearsal_start(vl_rehearsal *rehearsal, vl_dtype dtype);

#define VL_NONE ((vl_tensor){0})

void *vl_take_bytes(vl_runner *run, int64_t bytes, vl_life life);
vl_tensor vl_take(vl_runner *run, int64_t rows, int64_t columns, vl_life life); /* in the kernels' dtype */
vl_tensor vl_take_as(vl_runner *run, vl_dtype dtype, int64_t rows, int64_t columns, vl_life life);
/* With `margin` spare columns after each row; see matrices/folding.c. */
vl_tensor vl_take_with_margin(vl_runner *run, int64_t rows, int64_t columns, int64_t margin, vl_life life);

/* A stand-in for `tensor` that vl_reshape() accepts: itself, or unfilled scratch if it has a margin. The
 * caller moves the values with vl_copy(). */
vl_tensor vl_take_dense(vl_runner *run, vl_tensor tensor);

/* Dense scratch for a gradient that linear layers will read. The last to write it must be a norm, an
 * activation or attention, each of which notes on the way what those layers need to know. */
vl_tensor vl_take_gradient(vl_runner *run, int64_t rows, int64_t columns);

/* The view through which any other operation writes such a tensor, and through which it is then read. */
static inline vl_tensor vl_piecemeal(vl_tensor tensor)
{
    tensor.largest = NULL;
    return tensor;
}

/* Memory that stands in for `tensor`, for the same elements in another order and in rows of that width. */
vl_tensor vl_take_reordered(vl_runner *run, vl_tensor tensor, int64_t columns, vl_life life);

/* For matrices/: asks whatever writes `tensor` for its largest magnitude too, if the pass uses FP8. */
vl_tensor vl_with_largest(vl_runner *run, vl_tensor tensor, vl_life life);

/* The life of a tensor that is kept up to the degree `last`. */
static inline vl_life vl_kept_until(const vl_runner *run, vl_keeping last)
{
    return run->keeping <= last ? VL_KEPT : VL_SCRATCH;
}

/* A tensor as the backward pass will find it. */
static inline vl_tensor vl_if_kept(vl_tensor tensor)
{
    return tensor.kept ? tensor : VL_NONE;
}

typedef struct {
    int64_t kept, scratch;
} vl_mark;

vl_mark vl_mark_arena(const vl_runner *run);
void vl_drop_scratch(vl_runner *run, vl_mark mark);

static inline bool vl_has_backward(const vl_runner *run, const vl_layer *layer)
{
    return run->training && (layer->trained || layer->trained_below);
}

/* A layer runs between these. Leaving drops its scratch and, going backward, all that it made again. */
typedef struct {
    const vl_layer *layer;
    vl_direction direction;
    vl_mark mark;
} vl_visit;

vl_visit vl_enter(vl_runner *run, const vl_layer *layer, vl_direction direction);
void vl_leave(vl_runner *run, vl_visit visit);

/* Both give none for a NULL parameter, and the second for a frozen one too. */
vl_tensor vl_weights_in(const vl_runner *run, const vl_parameter *parameter);
vl_accumulator vl_gradient_in(const vl_runner *run, const vl_parameter *parameter);

static inline bool vl_is_trained(const vl_parameter *parameter)
{
    return parameter && vl_parameter_trained(parameter);
}

static inline vl_accumulator vl_into(vl_tensor tensor)
{
    return (vl_accumulator){.tensor = tensor, .empty = true};
}

static inline vl_accumulator vl_onto(vl_tensor tensor)
{
    return (vl_accumulator){.tensor = tensor};
}

static inline void vl_copy(const vl_runner *run, vl_tensor to, vl_tensor from)
{
    if (to.data != from.data)
        vl_op_add(run->k, vl_into(to), from, 1);
}

/* The same elements in rows of another width, as a piecemeal view. The tensor must be dense. */
vl_tensor vl_reshape(vl_tensor tensor, int64_t columns);
