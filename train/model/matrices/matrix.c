/* A linear layer's matrix: how it is declared, and how it is read from the store. */
#include "train/model/matrices/operands.h"

static int64_t padded(int64_t width, bool pad)
{
    return pad ? vl_round_up(width, VL_PADDED_WIDTH) : width;
}

void vl_linear_declare(vl_linear *linear, vl_inventory *inventory, const vl_linear_design *design)
{
    const vl_layer *layer = inventory->layers.items[inventory->layers.count - 1];
    int count = 0;
    int64_t rows = 0;
    for (; count < VL_MAX_PIECES && design->names[count]; count++)
        rows += padded(design->outputs[count], design->pad_outputs);
    linear->layer = layer;
    linear->place = design->place;
    linear->stack_depth = vl_inventory_depth(inventory, layer->part);
    linear->in_block = layer->from_top > 0 && !design->small;
    linear->inputs = padded(design->inputs, design->pad_inputs);
    linear->outputs = rows;
    linear->adapter.row_keys = design->row_keys;
    linear->number = vl_parameters_count(inventory->parameters);
    linear->weight = vl_layer_add_parameter(layer, VL_MATRIX, rows, linear->inputs);
    if (design->bias)
        linear->bias = vl_layer_add_parameter(layer, VL_BIAS, 1, rows);

    int64_t first = 0;
    for (int i = 0; i < count; i++) {
        vl_module *module = vl_inventory_add_module(inventory, design->names[i]);
        module->weight = linear->weight;
        module->bias = linear->bias;
        module->piece = i;
        module->linear = design->unadaptable ? NULL : linear;
        vl_parameter_add_matrix(linear->weight, module->name, ".weight", design->outputs[i], design->inputs)
            ->first_row = first;
        if (design->bias)
            vl_parameter_add_vector(linear->bias, module->name, ".bias", design->outputs[i])->first_column =
                first;
        first += padded(design->outputs[i], design->pad_outputs);
    }
}

void vl_linear_declare_tied(vl_linear *linear, vl_inventory *inventory, const char *name,
                            vl_parameter *weight)
{
    vl_module *module = vl_inventory_add_module(inventory, name);
    *linear = (vl_linear){weight, .inputs = weight->columns, .outputs = weight->rows};
    module->weight = weight;
    module->linear = linear;
}

vl_tensor vl_linear_matrix(vl_runner *run, const vl_linear *linear)
{
    if (linear->weight->quantised)
        return vl_dequantised_slab(run, linear, VL_FORWARD, (vl_slab){0, linear->outputs}, VL_NONE);
    return vl_columns(vl_rows(vl_weights_in(run, linear->weight), 0, linear->outputs), 0, linear->inputs);
}
