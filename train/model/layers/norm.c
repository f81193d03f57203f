#include "train/model/layers/norm.h"

void vl_norm_declare(vl_norm_layer *norm, vl_inventory *inventory, const char *name, int64_t width,
                     vl_norm_design design)
{
    vl_module *module = vl_inventory_add_module(inventory, name);
    norm->design = design;
    norm->weight = module->weight =
        vl_layer_add_parameter(module->layer, design.weight_offset ? VL_BIAS : VL_NORM_WEIGHT, 1, width);
    vl_parameter_add_vector(norm->weight, module->name, ".weight", width);
    if (design.kind == VL_LAYER_NORM) {
        norm->weight->in_layer_norm = true;
        norm->bias = module->bias = vl_layer_add_parameter(module->layer, VL_BIAS, 1, width);
        vl_parameter_add_vector(norm->bias, module->name, ".bias", width);
    }
}

static vl_norm describe(const vl_runner *run, const vl_norm_layer *norm)
{
    return (vl_norm){norm->design.kind,
                     (float)norm->design.epsilon,
                     vl_weights_in(run, norm->weight),
                     vl_weights_in(run, norm->bias),
                     norm->saved.statistics,
                     norm->design.weight_offset};
}

void vl_norm_forward(vl_runner *run, vl_norm_layer *norm, vl_tensor out, vl_tensor x)
{
    int64_t groups = x.rows * (x.columns / norm->weight->columns);
    norm->saved.x = x;
    norm->saved.statistics =
        run->keeping == VL_KEEP_NOTHING ? NULL : vl_take_as(run, VL_F32, groups, 2, VL_KEPT).data;
    vl_norm operation = describe(run, norm);
    vl_op_norm(run->k, &operation, out, x);
}

static bool is_trained(const vl_norm_layer *norm)
{
    return vl_is_trained(norm->weight) || vl_is_trained(norm->bias);
}

void vl_norm_backward(vl_runner *run, const vl_norm_layer *norm, vl_tensor dx, vl_tensor dy, vl_tensor skip)
{
    if (!dx.data && !is_trained(norm))
        return;
    vl_norm operation = describe(run, norm);
    vl_norm_gradients gradients = {dy, skip, dx.data ? dx : dy, vl_gradient_in(run, norm->weight),
                                   vl_gradient_in(run, norm->bias)};
    vl_op_norm_backward(run->k, &operation, norm->saved.x, &gradients);
}

vl_tensor vl_prenorm_forward(vl_runner *run, vl_norm_layer *norm, const vl_linear *next, vl_tensor x)
{
    vl_tensor out = vl_linear_take_input(run, next, x.rows, vl_linear_input_life(run, next));
    vl_norm_forward(run, norm, out, x);
    norm->saved.out = vl_if_kept(out);
    return out;
}

vl_tensor vl_prenorm_restore(vl_runner *run, vl_norm_layer *norm, const vl_linear *next, vl_tensor x,
                             bool runs_again)
{
    if (runs_again || (!norm->saved.out.data && vl_linear_needs_input(next)))
        norm->saved.out = vl_prenorm_forward(run, norm, next, x);
    return norm->saved.out;
}

void vl_prenorm_backward(vl_runner *run, vl_norm_layer *norm, vl_linear *next, vl_tensor dx, vl_tensor dy,
                         vl_tensor skip)
{
    vl_tensor d_out = dx.data || is_trained(norm) ? vl_take(run, dy.rows, next->inputs, VL_SCRATCH) : VL_NONE;
    vl_linear_backward(run, next, d_out, dy, norm->saved.out);
    vl_norm_backward(run, norm, dx, d_out, skip);
}

vl_tensor vl_final_norm_forward(vl_runner *run, vl_final_norm *end, vl_tensor x)
{
    vl_tensor out = vl_take(run, x.rows, x.columns, VL_KEPT);
    vl_visit visit = vl_enter(run, end->layer, VL_FORWARD);
    vl_norm_forward(run, &end->norm, out, x);
    vl_leave(run, visit);
    return out;
}

void vl_final_norm_backward(vl_runner *run, const vl_final_norm *end, vl_tensor gradient)
{
    vl_visit visit = vl_enter(run, end->layer, VL_BACKWARD);
    vl_norm_backward(run, &end->norm, gradient, gradient, VL_NONE);
    vl_leave(run, visit);
}
