/* y = x * W^T, where each group of rows has a W of its own: one projection of a layer's experts. The Ws are
 * one parameter, groups x outputs x inputs, which may be frozen, trained, adapted or quantised. */
#pragma once

#include "kernels/operations/grouped_matmul.h"
#include "train/model/matrices/adapter.h"

typedef struct vl_stack {
    vl_parameter *weight;
    int64_t groups, inputs, outputs;
    /* An adapter for each group, in peft's shapes: A is groups x rank x inputs, and B outputs x rank x
     * groups. */
    vl_adapter_design design;
    vl_parameter *a, *b; /* NULL without one */
    vl_tensor saved_low;
} vl_stack;

/* `name` is the whole tensor's. `parts` name the one or two layers that it stands for in each expert, whose
 * outputs lie side by side; it must outlive the inventory. */
void vl_stack_declare(vl_stack *stack, vl_inventory *inventory, const char *name, const char *const parts[2],
                      int64_t groups, int64_t outputs, int64_t inputs);

/* peft wraps the experts' module once for each of its adapted tensors, and so names the first adapter's
 * matrices as those of a base layer. `is_wrapped` says that another follows. */
void vl_stack_adapt(vl_stack *stack, const vl_module *module, vl_adapter_design design, bool is_wrapped);

/* Whether the backward pass reads x. */
static inline bool vl_stack_needs_input(const vl_stack *stack)
{
    return vl_is_trained(stack->weight) || stack->a;
}

void vl_stack_forward(vl_runner *run, vl_stack *stack, vl_row_groups groups, vl_tensor y, vl_tensor x);

/* Overwrites dx, which may be x, and adds to the gradients of all that is trained. */
void vl_stack_backward(vl_runner *run, vl_stack *stack, vl_row_groups groups, vl_tensor dx, vl_tensor dy,
                       vl_tensor x);
