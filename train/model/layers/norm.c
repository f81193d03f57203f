#include "train/model/layers/norm.h"

void vl_norm_declare(vl_norm_layer *norm, vl_inventory *inventory, const char *name, int64_t width,
                     vl_norm_design design)
{
    vl_module *module = vl_inventory_add_module(inventory, name);
    norm->design = design;
    norm->weight = module->weight = vl_layer_add_parameter(module->layer, VL_NORM_WEIGHT, 1, width);
    vl_parameter_add_vector(norm->weight, module->name, ".weight", width);
    if (design.kind == VL_LAYER_NORM) {
        norm->weight->in_layer_norm = true;
        norm->bias = module->bias = vl_layer_add_parameter(module->layer, VL_BIAS, 1, width);
        vl_parameter_add_vector(norm->bias, module->name, ".bias", width);
    }
}

static vl_norm describe(const vl_runner *run, const vl_norm_layer *norm)
{
    return (vl_norm){norm->design.kind, (float)norm->design.epsilon, vl_weights_in(run, norm->weight),
                     vl_weights_in(run, norm->bias), norm->saved.statistics};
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

vl_tensor vl_norm_as_input(vl_runner *run, vl_norm_layer *norm, vl_linear *next, vl_tensor x)
{
    vl_tensor normed = vl_linear_take_input(run, next, x.rows);
    vl_norm_forward(run, norm, normed, x);
    return normed;
}

void vl_norm_backward(vl_runner *run, const vl_norm_layer *norm, vl_tensor dx, vl_tensor dy, vl_tensor skip)
{
    if (!dx.data && !vl_norm_trained(norm))
        return;
    vl_norm operation = describe(run, norm);
    vl_norm_gradients gradients = {dy, skip, dx.data ? dx : dy, vl_gradient_in(run, norm->weight),
                                   vl_gradient_in(run, norm->bias)};
    vl_op_norm_backward(run->k, &operation, norm->saved.x, &gradients);
}
