#include "train/model/layers/mlp.h"

void vl_mlp_declare(vl_mlp *mlp, vl_inventory *inventory, const vl_mlp_design *design)
{
    mlp->activation = design->up_names[1] ? VL_SWIGLU : design->activation;
    vl_norm_declare(&mlp->norm, inventory, design->norm_name, design->norm_width, design->norm);
    vl_linear_declare(&mlp->up, inventory,
                      &(vl_linear_design){{design->up_names[0], design->up_names[1]},
                                          {design->width, design->width},
                                          design->inputs,
                                          design->bias,
                                          .pad_outputs = true});
    vl_linear_declare(
        &mlp->down, inventory,
        &(vl_linear_design){
            {design->down_name}, {design->outputs}, design->width, design->bias, .pad_inputs = true});
}

static bool is_gated(const vl_mlp *mlp)
{
    return mlp->up.weight->piece_count == 2;
}

void vl_mlp_forward(vl_runner *run, vl_mlp *mlp, vl_tensor y, vl_tensor x, vl_tensor addend)
{
    vl_mark mark = vl_mark_arena(run);
    vl_life life = vl_kept_until(run, VL_KEEP_MATMULS);
    vl_tensor normed = vl_norm_as_input(run, &mlp->norm, &mlp->up, x);
    vl_tensor hidden = vl_linear_take_input(run, &mlp->down, x.rows);
    bool in_place = !is_gated(mlp) && life == VL_SCRATCH;
    vl_tensor inner = in_place ? hidden : vl_linear_take(run, &mlp->up, x.rows, mlp->up.outputs, life);
    vl_linear_activate(run, &mlp->up, inner, normed, mlp->activation, hidden);
    vl_linear_forward(run, &mlp->down, y, hidden, addend);

    mlp->saved.normed = vl_if_kept(run, normed);
    mlp->saved.inner = vl_if_kept(run, inner);
    mlp->saved.hidden = vl_if_kept(run, hidden);
    vl_drop_scratch(run, mark);
}

void vl_mlp_backward(vl_runner *run, vl_mlp *mlp, vl_tensor dx, vl_tensor dy, vl_tensor x, vl_tensor skip)
{
    vl_mark mark = vl_mark_arena(run);
    vl_tensor normed = mlp->saved.normed, inner = mlp->saved.inner;
    if (!inner.data || (!normed.data && vl_linear_needs_input(&mlp->up)))
        normed = vl_norm_as_input(run, &mlp->norm, &mlp->up, x);
    if (!inner.data) {
        inner = vl_linear_take(run, &mlp->up, x.rows, mlp->up.outputs, VL_SCRATCH);
        vl_linear_forward(run, &mlp->up, inner, normed, VL_NONE);
    }

    vl_tensor d_inner =
        vl_linear_backward_activated(run, &mlp->down, mlp->activation, dy, inner, mlp->saved.hidden);
    bool goes_on = dx.data || vl_norm_trained(&mlp->norm);
    vl_tensor d_normed = goes_on ? vl_take(run, x.rows, x.columns, VL_SCRATCH) : VL_NONE;
    vl_linear_backward(run, &mlp->up, d_normed, d_inner, normed);
    vl_norm_backward(run, &mlp->norm, dx, d_normed, skip);
    vl_drop_scratch(run, mark);
}
