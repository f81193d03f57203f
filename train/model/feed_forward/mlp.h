/* y = down(activate(up(norm(x)))): the feed-forward of a dense block, and all of a merger. */
#pragma once

#include "train/model/layers/block.h"
#include "train/model/layers/norm.h"

typedef struct {
    const char *norm_name, *up_names[2], *down_name; /* SwiGLU takes two up names: gate and up */
    int64_t inputs, width;
    int64_t norm_width, outputs; /* 0 for as many as the inputs */
    vl_norm_design norm;
    vl_activation activation;
    bool bias;
} vl_mlp_design;

typedef struct {
    vl_feed_forward base;
    vl_norm_layer norm;
    vl_linear up, down;
    vl_activation activation;
    struct {
        vl_tensor inner, hidden; /* `inner` is up's output; each is none unless it was kept */
    } saved;
} vl_mlp;

/* The inventory owns the result. */
vl_mlp *vl_mlp_declare(vl_inventory *inventory, const vl_mlp_design *design);

/* y = mlp(x) + addend, which is optional. All three may be one tensor, if the caller can make x again. */
void vl_mlp_forward(vl_runner *run, vl_mlp *mlp, vl_tensor y, vl_tensor x, vl_tensor addend);

/* dx = the MLP's gradient + skip. Both are optional, and dx, dy and skip may be one tensor. */
void vl_mlp_backward(vl_runner *run, vl_mlp *mlp, vl_tensor dx, vl_tensor dy, vl_tensor x, vl_tensor skip);
