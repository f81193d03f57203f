/* RMS norm and layer norm. A row that is several times as wide as the norm is so many groups. */
#pragma once

#include "kernels/operations/norm.h"
#include "train/model/matrices/linear.h"
#include "train/model/run/inventory.h"

typedef struct {
    vl_norm_kind kind;
    double epsilon;
} vl_norm_design;

typedef struct {
    vl_norm_design design;
    vl_parameter *weight, *bias;
    struct {
        vl_tensor x;
        float *statistics;
    } saved;
} vl_norm_layer;

void vl_norm_declare(vl_norm_layer *norm, vl_inventory *inventory, const char *name, int64_t width,
                     vl_norm_design design);

/* `x` must stay until the backward pass. */
void vl_norm_forward(vl_runner *run, vl_norm_layer *norm, vl_tensor out, vl_tensor x);
/* The same, into a new tensor that is laid out as `next` wants its input. */
vl_tensor vl_norm_as_input(vl_runner *run, vl_norm_layer *norm, vl_linear *next, vl_tensor x);

/* dx = the norm's gradient + skip, which is optional. Without a `dx`, only the weights get theirs, and
 * `dy` is overwritten. */
void vl_norm_backward(vl_runner *run, const vl_norm_layer *norm, vl_tensor dx, vl_tensor dy, vl_tensor skip);

static inline bool vl_norm_trained(const vl_norm_layer *norm)
{
    return vl_is_trained(norm->weight) || vl_is_trained(norm->bias);
}
