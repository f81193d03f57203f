#include "train/model/matrices/stack.h"

#include "train/model/matrices/operands.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

void vl_stack_declare(vl_stack *stack, vl_inventory *inventory, const char *name, const char *const parts[2],
                      int64_t groups, int64_t outputs, int64_t inputs)
{
    vl_module *module = vl_inventory_add_module(inventory, name);
    *stack = (vl_stack){vl_layer_add_parameter(module->layer, VL_MATRIX, groups * outputs, inputs), groups,
                        inputs, outputs};
    module->weight = stack->weight;
    module->stack = stack;
    vl_piece *piece = vl_parameter_add_matrix(stack->weight, module->name, "", groups * outputs, inputs);
    *piece = (vl_piece){
        piece->name,          3, {groups, outputs, inputs}, .rows = groups * outputs, .columns = inputs,
        .expert_parts = parts};
}

void vl_stack_adapt(vl_stack *stack, const vl_module *module, vl_adapter_design design, bool is_wrapped)
{
    int length = (int)(strrchr(module->name, '.') - module->name);
    char *name = vl_format("%.*s%s", length, module->name, is_wrapped ? ".base_layer" : "");
    vl_module wrapper = {name, module->layer, module->weight};
    int64_t ranks = design.rank * stack->groups;
    stack->design = design;
    stack->a = vl_layer_add_parameter(module->layer, VL_ADAPTER, ranks, stack->inputs);
    vl_adapter_add_piece(stack->a, &wrapper, VL_LORA_A, ranks, stack->inputs,
                         (vl_initial){VL_UNIFORM, 1 / sqrtf((float)stack->inputs)});
    stack->b = vl_layer_add_parameter(module->layer, VL_ADAPTER, stack->outputs,
                                      vl_padded_rank(&design) * stack->groups);
    vl_adapter_add_piece(stack->b, &wrapper, VL_LORA_B, stack->outputs, ranks, (vl_initial){VL_CONSTANT, 0});
    free(name);
}

/* In scratch: those rows of each group's matrix going forward, and those columns going backward. */
static vl_tensor dequantised_slab(vl_runner *run, const vl_stack *stack, vl_direction direction, vl_slab slab)
{
    int64_t inputs = stack->inputs;
    if (direction == VL_BACKWARD) {
        vl_tensor columns = vl_take(run, stack->weight->rows, slab.count, VL_SCRATCH);
        vl_dequantise(run, stack->weight, 0, (vl_submatrix){slab.first, inputs}, columns);
        return columns;
    }
    vl_tensor rows = vl_take(run, stack->groups, slab.count * inputs, VL_SCRATCH);
    vl_dequantise(run, stack->weight, 0, (vl_submatrix){slab.first * inputs, stack->outputs * inputs}, rows);
    return vl_reshape(rows, inputs);
}

/* out = x * W^T going forward, and x * W going backward. */
static void multiply(vl_runner *run, const vl_stack *stack, vl_row_groups groups, vl_tensor out, vl_tensor x,
                     vl_direction direction)
{
    int64_t width = vl_slab_width(run, stack->weight, out.columns);
    for (int64_t first = 0; first < out.columns; first += width) {
        vl_mark mark = vl_mark_arena(run);
        vl_slab slab = {first, VL_MIN(width, out.columns - first)};
        vl_tensor matrices = stack->weight->quantised ? dequantised_slab(run, stack, direction, slab)
                                                      : vl_weights_in(run, stack->weight);
        vl_op_grouped_matmul(run->k, &(vl_grouped_matmul){groups, vl_into(vl_columns(out, first, slab.count)),
                                                          x, matrices, direction == VL_FORWARD});
        vl_drop_scratch(run, mark);
    }
}

/* Grouped matmuls take each group's A and B whole, with a padded rank. These are such copies, in scratch. */

/* A row for each group, without the padding. */
static vl_tensor rows_of_a(const vl_stack *stack, vl_tensor a)
{
    return vl_columns(vl_reshape(a, a.rows / stack->groups * stack->inputs), 0,
                      stack->design.rank * stack->inputs);
}

static vl_tensor take_a(vl_runner *run, const vl_stack *stack, vl_dtype dtype)
{
    return vl_take_as(run, dtype, stack->groups * vl_padded_rank(&stack->design), stack->inputs, VL_SCRATCH);
}

static vl_tensor take_b(vl_runner *run, const vl_stack *stack, vl_dtype dtype)
{
    return vl_take_as(run, dtype, stack->groups * stack->outputs, vl_padded_rank(&stack->design), VL_SCRATCH);
}

static vl_tensor grouped_a(vl_runner *run, const vl_stack *stack)
{
    vl_tensor a = take_a(run, stack, run->k->dtype);
    vl_op_zero(run->k, a);
    vl_copy(run, rows_of_a(stack, a), rows_of_a(stack, vl_weights_in(run, stack->a)));
    return a;
}

static vl_tensor grouped_b(vl_runner *run, const vl_stack *stack)
{
    vl_tensor b = take_b(run, stack, run->k->dtype);
    vl_op_transpose(run->k, vl_into(vl_reshape(b, stack->outputs * b.columns)),
                    vl_reshape(vl_weights_in(run, stack->b), stack->groups));
    return b;
}

static void add_a_gradient(vl_runner *run, const vl_stack *stack, vl_row_groups groups, vl_tensor d_low,
                           vl_tensor x)
{
    vl_tensor gradient = take_a(run, stack, VL_F32);
    vl_op_accumulate_grouped_matmul(run->k, groups, vl_into(gradient), d_low, x, 1);
    vl_accumulator sum = vl_gradient_in(run, stack->a);
    sum.tensor = rows_of_a(stack, sum.tensor);
    vl_op_add(run->k, sum, rows_of_a(stack, gradient), 1);
}

static void add_b_gradient(vl_runner *run, const vl_stack *stack, vl_row_groups groups, vl_tensor dy,
                           vl_tensor low)
{
    vl_tensor gradient = take_b(run, stack, VL_F32);
    vl_op_accumulate_grouped_matmul(run->k, groups, vl_into(gradient), dy, low, 1);
    vl_accumulator sum = vl_gradient_in(run, stack->b);
    sum.tensor = vl_reshape(sum.tensor, stack->groups);
    vl_op_transpose(run->k, sum, vl_reshape(gradient, stack->outputs * gradient.columns));
}

void vl_stack_forward(vl_runner *run, vl_stack *stack, vl_row_groups groups, vl_tensor y, vl_tensor x)
{
    multiply(run, stack, groups, y, x, VL_FORWARD);
    if (!stack->a || run->without_adapters)
        return;
    vl_mark mark = vl_mark_arena(run);
    vl_tensor low = stack->saved_low =
        vl_take(run, x.rows, vl_padded_rank(&stack->design), vl_kept_until(run, VL_KEEP_INPUT));
    vl_op_grouped_matmul(run->k, &(vl_grouped_matmul){groups, vl_into(low), x, grouped_a(run, stack), true,
                                                      stack->design.scale});
    vl_op_grouped_matmul(run->k, &(vl_grouped_matmul){groups, vl_onto(y), low, grouped_b(run, stack), true});
    vl_drop_scratch(run, mark);
}

void vl_stack_backward(vl_runner *run, vl_stack *stack, vl_row_groups groups, vl_tensor dx, vl_tensor dy,
                       vl_tensor x)
{
    vl_mark mark = vl_mark_arena(run);
    vl_tensor d_low = stack->a ? vl_take(run, dy.rows, stack->saved_low.columns, VL_SCRATCH) : VL_NONE;
    vl_mark after_low = vl_mark_arena(run);
    if (vl_is_trained(stack->weight))
        vl_op_accumulate_grouped_matmul(run->k, groups, vl_gradient_in(run, stack->weight), dy, x, 1);
    if (stack->a) {
        vl_op_grouped_matmul(run->k, &(vl_grouped_matmul){groups, vl_into(d_low), dy, grouped_b(run, stack),
                                                          .scale = stack->design.scale});
        add_b_gradient(run, stack, groups, dy, stack->saved_low);
        add_a_gradient(run, stack, groups, d_low, x);
        vl_drop_scratch(run, after_low);
    }
    multiply(run, stack, groups, dx, dy, VL_BACKWARD);
    if (stack->a)
        vl_op_grouped_matmul(run->k, &(vl_grouped_matmul){groups, vl_onto(dx), d_low, grouped_a(run, stack)});
    vl_drop_scratch(run, mark);
}
