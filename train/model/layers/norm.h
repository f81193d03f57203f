/* RMS norm and layer norm. A row that is several times as wide as the norm is so many groups. */
#pragma once

#include "kernels/operations/norm.h"
#include "train/model/matrices/linear.h"

typedef struct {
    vl_norm_kind kind;
    double epsilon;
    float weight_offset; /* the norm multiplies by this plus its weight */
} vl_norm_design;

typedef struct {
    vl_norm_design design;
    vl_parameter *weight, *bias;
    struct {
        vl_tensor x, out; /* `out` of a pre-norm, if it was kept */
        float *statistics;
    } saved;
} vl_norm_layer;

void vl_norm_declare(vl_norm_layer *norm, vl_inventory *inventory, const char *name, int64_t width,
                     vl_norm_design design);

/* `x` must stay until the backward pass. */
void vl_norm_forward(vl_runner *run, vl_norm_layer *norm, vl_tensor out, vl_tensor x);

/* dx = the norm's gradient + skip, which is optional. Without a `dx`, only the weights get theirs, and
 * `dy` is overwritten. */
void vl_norm_backward(vl_runner *run, const vl_norm_layer *norm, vl_tensor dx, vl_tensor dy, vl_tensor skip);

/* A pre-norm, whose result only the linear layer `next` reads. The first returns that result. */
vl_tensor vl_prenorm_forward(vl_runner *run, vl_norm_layer *norm, const vl_linear *next, vl_tensor x);
/* Starts the backward pass. Makes the result again if `next` needs it there, or is to run forward again. */
vl_tensor vl_prenorm_restore(vl_runner *run, vl_norm_layer *norm, const vl_linear *next, vl_tensor x,
                             bool runs_again);
/* Takes the gradient of next's output back through both, as vl_norm_backward() does. */
void vl_prenorm_backward(vl_runner *run, vl_norm_layer *norm, vl_linear *next, vl_tensor dx, vl_tensor dy,
                         vl_tensor skip);

/* The norm after a stack of blocks, which is a layer of its own. */
typedef struct {
    vl_layer *layer;
    vl_norm_layer norm;
} vl_final_norm;

vl_tensor vl_final_norm_forward(vl_runner *run, vl_final_norm *end, vl_tensor x); /* the result is kept */
void vl_final_norm_backward(vl_runner *run, const vl_final_norm *end, vl_tensor gradient);
