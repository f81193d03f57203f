#include "train/model/feed_forward/mlp.h"

void vl_mlp_forward(vl_runner *run, vl_mlp *mlp, vl_tensor y, vl_tensor x, vl_tensor addend)
{
    vl_mark mark = vl_mark_arena(run);
    vl_life life = vl_kept_until(run, VL_KEEP_MATMULS);
    vl_tensor normed = vl_prenorm_forward(run, &mlp->norm, &mlp->up, x);
    vl_tensor hidden = vl_linear_take_input(run, &mlp->down, x.rows, vl_linear_input_life(run, &mlp->down));
    bool in_place = mlp->activation != VL_SWIGLU && life == VL_SCRATCH;
    vl_tensor inner = in_place ? hidden : vl_linear_take_output(run, &mlp->up, x.rows, life);
    vl_linear_activate(run, &mlp->up, inner, normed, mlp->activation, hidden);
    vl_linear_forward(run, &mlp->down, y, hidden, addend);

    mlp->saved.inner = vl_if_kept(inner);
    mlp->saved.hidden = vl_if_kept(hidden);
    vl_drop_scratch(run, mark);
}

void vl_mlp_backward(vl_runner *run, vl_mlp *mlp, vl_tensor dx, vl_tensor dy, vl_tensor x, vl_tensor skip)
{
    vl_mark mark = vl_mark_arena(run);
    vl_tensor inner = mlp->saved.inner;
    vl_tensor normed = vl_prenorm_restore(run, &mlp->norm, &mlp->up, x, !inner.data);
    if (!inner.data) {
        inner = vl_linear_take_output(run, &mlp->up, x.rows, VL_SCRATCH);
        vl_linear_forward(run, &mlp->up, inner, normed, VL_NONE);
    }
    vl_tensor d_inner =
        vl_linear_backward_activated(run, &mlp->down, mlp->activation, dy, inner, mlp->saved.hidden);
    vl_prenorm_backward(run, &mlp->norm, &mlp->up, dx, d_inner, skip);
    vl_drop_scratch(run, mark);
}

static void forward(vl_runner *run, vl_feed_forward *half, vl_tensor y, vl_tensor x)
{
    vl_mlp_forward(run, (vl_mlp *)half, y, x, x);
}

static void backward(vl_runner *run, vl_feed_forward *half, vl_tensor gradient, vl_tensor x)
{
    vl_mlp_backward(run, (vl_mlp *)half, gradient, gradient, x, gradient);
}

vl_mlp *vl_mlp_declare(vl_inventory *inventory, const vl_mlp_design *design)
{
    int64_t inputs = design->inputs, width = design->width;
    int64_t outputs = design->outputs ? design->outputs : inputs;
    const char *const *names = design->up_names;
    VL_ASSERT((design->activation == VL_SWIGLU) == (names[1] != NULL));
    vl_mlp *mlp = vl_inventory_allocate(inventory, 1, sizeof *mlp);
    mlp->base = (vl_feed_forward){&mlp->down, forward, backward};
    mlp->activation = design->activation;
    vl_norm_declare(&mlp->norm, inventory, design->norm_name,
                    design->norm_width ? design->norm_width : inputs, design->norm);
    vl_linear_declare(
        &mlp->up, inventory,
        &(vl_linear_design){{names[0], names[1]}, {width, width}, inputs, design->bias, .pad_outputs = true});
    vl_linear_declare(
        &mlp->down, inventory,
        &(vl_linear_design){{design->down_name}, {outputs}, width, design->bias, .pad_inputs = true});
    return mlp;
}
