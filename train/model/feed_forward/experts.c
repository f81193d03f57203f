#include "train/model/feed_forward/experts.h"

#include "kernels/operations/gate.h"
#include "kernels/operations/gather.h"
#include "train/model/matrices/stack.h"

typedef struct {
    vl_linear up, down, gate;
    struct {
        vl_tensor inner, gates; /* `inner` is up's output, and none unless it was kept */
    } saved;
} shared_expert;

typedef struct {
    vl_feed_forward base;
    vl_experts_config sizes;
    const vl_balance *balance;
    vl_norm_layer norm;
    vl_linear router;
    vl_stack up, down;
    shared_expert shared;
    /* The choices are kept at every degree of recomputation, so that no rounding can change one. */
    struct {
        vl_tensor logits, inner;
        vl_routing routing;
    } saved;
} experts;

/* The shared expert. Its gate applies before its last layer, whose output therefore need not be kept. */

static void shared_forward(vl_runner *run, shared_expert *self, vl_tensor y, vl_tensor normed)
{
    vl_mark mark = vl_mark_arena(run);
    vl_tensor gates = self->saved.gates =
        vl_take(run, y.rows, self->gate.outputs, vl_kept_until(run, VL_KEEP_INPUT));
    vl_tensor inner = vl_linear_take_output(run, &self->up, y.rows, vl_kept_until(run, VL_KEEP_MATMULS));
    vl_tensor hidden = vl_piecemeal(vl_linear_take_input(run, &self->down, y.rows, VL_SCRATCH));
    vl_linear_forward(run, &self->gate, gates, normed, VL_NONE);
    vl_linear_activate(run, &self->up, inner, normed, VL_SWIGLU, hidden);
    vl_op_gate(run->k, vl_into(hidden), &(vl_gated){hidden, vl_columns(gates, 0, 1)});
    vl_linear_forward(run, &self->down, y, hidden, y);
    self->saved.inner = vl_if_kept(inner);
    vl_drop_scratch(run, mark);
}

/* Adds to d_normed. */
static void shared_backward(vl_runner *run, shared_expert *self, vl_tensor d_normed, vl_tensor dy,
                            vl_tensor normed)
{
    vl_mark mark = vl_mark_arena(run);
    vl_tensor inner = self->saved.inner, gates = self->saved.gates;
    if (!inner.data) {
        inner = vl_linear_take_output(run, &self->up, dy.rows, VL_SCRATCH);
        vl_linear_forward(run, &self->up, inner, normed, VL_NONE);
    }
    vl_gated gated = {vl_take(run, dy.rows, self->down.inputs, VL_SCRATCH), vl_columns(gates, 0, 1)};
    vl_tensor hidden = vl_take(run, dy.rows, self->down.inputs, VL_SCRATCH);
    vl_tensor d_hidden = vl_take(run, dy.rows, self->down.inputs, VL_SCRATCH);
    vl_op_swiglu(run->k, gated.x, inner);
    vl_op_gate(run->k, vl_into(hidden), &gated);
    vl_linear_backward(run, &self->down, d_hidden, dy, hidden);

    /* The gradients take the places of the gates, whose padding is zero, and of `inner`. */
    vl_op_gate_backward(run->k, &gated, &(vl_gate_gradients){d_hidden, d_hidden, gated.gate});
    vl_op_swiglu_backward(run->k, inner, d_hidden, VL_NONE);
    vl_tensor share = vl_take(run, dy.rows, d_normed.columns, VL_SCRATCH);
    vl_linear_backward(run, &self->up, share, inner, normed);
    vl_op_add(run->k, vl_onto(d_normed), share, 1);
    vl_linear_backward(run, &self->gate, share, gates, normed);
    vl_op_add(run->k, vl_onto(d_normed), share, 1);
    vl_drop_scratch(run, mark);
}

/* The routed experts */

static const vl_balance *balance_of(const experts *self)
{
    return self->balance->tallies.data ? self->balance : NULL;
}

static vl_row_groups groups_of(const experts *self)
{
    return (vl_row_groups){self->sizes.count, self->saved.routing.offsets};
}

static void route(vl_runner *run, experts *self, vl_tensor normed)
{
    vl_life life = vl_kept_until(run, VL_KEEP_INPUT);
    int64_t bytes = normed.rows * self->sizes.chosen * (int64_t)sizeof(int32_t);
    vl_routing *routing = &self->saved.routing;
    *routing = (vl_routing){self->sizes.count, self->sizes.chosen};
    routing->choices = vl_take_bytes(run, bytes, life);
    routing->places = vl_take_bytes(run, bytes, life);
    routing->tokens = vl_take_bytes(run, bytes, life);
    routing->weights = vl_take_bytes(run, bytes, life);
    routing->offsets = vl_take_as(run, VL_I32, 1, self->sizes.count + 1, life).data;
    self->saved.logits = vl_take_as(run, VL_F32, normed.rows, self->sizes.count, life);
    vl_linear_forward(run, &self->router, self->saved.logits, normed, VL_NONE);
    vl_op_route(run->k, routing, self->saved.logits);
    if (balance_of(self))
        vl_op_tally_routes(run->k, routing, self->saved.logits, self->balance);
}

/* Memory for each routed row. */
static vl_tensor take_routed(vl_runner *run, const experts *self, int64_t columns, vl_life life)
{
    return vl_take(run, self->saved.logits.rows * self->sizes.chosen, columns, life);
}

static void dispatch(const vl_runner *run, const experts *self, vl_tensor rows, vl_tensor x)
{
    vl_op_gather_rows(run->k, vl_into(rows), x, self->saved.routing.tokens, NULL);
}

static void forward(vl_runner *run, vl_feed_forward *half, vl_tensor y, vl_tensor x)
{
    experts *self = (experts *)half;
    vl_mark mark = vl_mark_arena(run);
    vl_tensor normed = vl_take(run, x.rows, x.columns, VL_SCRATCH);
    vl_norm_forward(run, &self->norm, normed, x);
    route(run, self, normed);

    vl_tensor rows = take_routed(run, self, x.columns, VL_SCRATCH);
    vl_tensor inner = take_routed(run, self, self->up.outputs, vl_kept_until(run, VL_KEEP_MATMULS));
    vl_tensor hidden = take_routed(run, self, self->down.inputs, VL_SCRATCH);
    dispatch(run, self, rows, normed);
    vl_stack_forward(run, &self->up, groups_of(self), inner, rows);
    vl_op_weighted_swiglu(run->k, hidden, inner, self->saved.routing.weights);
    vl_stack_forward(run, &self->down, groups_of(self), rows, hidden);
    if (y.data != x.data)
        vl_copy(run, y, x);
    vl_op_combine(run->k, &self->saved.routing, vl_onto(y), rows);
    if (self->sizes.shared_width)
        shared_forward(run, &self->shared, y, normed);

    self->saved.inner = vl_if_kept(inner);
    vl_drop_scratch(run, mark);
}

/* Overwrites d_normed. `rows` holds in turn the routed inputs, their outputs' gradients, the inputs again,
 * and their gradients. */
static void routed_backward(vl_runner *run, experts *self, vl_tensor d_normed, vl_tensor dy, vl_tensor normed)
{
    const vl_routing *routing = &self->saved.routing;
    vl_mark mark = vl_mark_arena(run);
    vl_tensor rows = take_routed(run, self, dy.columns, VL_SCRATCH), inner = self->saved.inner;
    if (!inner.data) {
        inner = take_routed(run, self, self->up.outputs, VL_SCRATCH);
        dispatch(run, self, rows, normed);
        vl_stack_forward(run, &self->up, groups_of(self), inner, rows);
    }
    vl_tensor hidden = take_routed(run, self, self->down.inputs, VL_SCRATCH), d_hidden = hidden;
    float *d_weights = vl_take_as(run, VL_F32, rows.rows, 1, VL_SCRATCH).data;
    if (vl_stack_needs_input(&self->down))
        vl_op_weighted_swiglu(run->k, hidden, inner, routing->weights);
    dispatch(run, self, rows, dy);
    vl_stack_backward(run, &self->down, groups_of(self), d_hidden, rows, hidden);
    vl_op_weighted_swiglu_backward(run->k, inner, routing->weights, d_hidden, d_weights);
    if (vl_stack_needs_input(&self->up))
        dispatch(run, self, rows, normed);
    vl_stack_backward(run, &self->up, groups_of(self), rows, inner, rows);

    vl_tensor d_logits = vl_take(run, dy.rows, self->sizes.count, VL_SCRATCH);
    vl_op_route_backward(run->k, routing, self->saved.logits, d_weights, balance_of(self), d_logits);
    vl_linear_backward(run, &self->router, d_normed, d_logits, normed);
    vl_op_combine(run->k, routing, vl_onto(d_normed), rows);
    vl_drop_scratch(run, mark);
}

static void backward(vl_runner *run, vl_feed_forward *half, vl_tensor gradient, vl_tensor x)
{
    experts *self = (experts *)half;
    vl_mark mark = vl_mark_arena(run);
    vl_tensor normed = vl_take(run, x.rows, x.columns, VL_SCRATCH);
    vl_tensor d_normed = vl_take(run, x.rows, x.columns, VL_SCRATCH);
    vl_norm_forward(run, &self->norm, normed, x);
    routed_backward(run, self, d_normed, gradient, normed);
    if (self->sizes.shared_width)
        shared_backward(run, &self->shared, d_normed, gradient, normed);
    vl_norm_backward(run, &self->norm, gradient, d_normed, gradient);
    vl_drop_scratch(run, mark);
}

static void declare_shared(shared_expert *self, vl_inventory *inventory, int64_t inputs, int64_t width)
{
    vl_linear_declare(&self->up, inventory,
                      &(vl_linear_design){{".mlp.shared_expert.gate_proj", ".mlp.shared_expert.up_proj"},
                                          {width, width},
                                          inputs,
                                          .pad_outputs = true});
    vl_linear_declare(
        &self->down, inventory,
        &(vl_linear_design){{".mlp.shared_expert.down_proj"}, {inputs}, width, .pad_inputs = true});
    vl_linear_declare(
        &self->gate, inventory,
        &(vl_linear_design){{".mlp.shared_expert_gate"}, {1}, inputs, .pad_outputs = true, .small = true});
}

vl_feed_forward *vl_experts_declare(vl_inventory *inventory, int64_t width, vl_experts_config sizes,
                                    vl_norm_design norm, const vl_balance *balance)
{
    static const char *const up_parts[2] = {"gate_proj", "up_proj"}, *const down_parts[2] = {"down_proj"};
    experts *self = vl_inventory_allocate(inventory, 1, sizeof *self);
    *self = (experts){{NULL, forward, backward}, sizes, balance};
    vl_norm_declare(&self->norm, inventory, ".post_attention_layernorm", width, norm);
    vl_linear_declare(
        &self->router, inventory,
        &(vl_linear_design){{".mlp.gate"}, {sizes.count}, width, .unadaptable = true, .small = true});
    vl_stack_declare(&self->up, inventory, ".mlp.experts.gate_up_proj", up_parts, sizes.count,
                     2 * (int64_t)sizes.width, width);
    vl_stack_declare(&self->down, inventory, ".mlp.experts.down_proj", down_parts, sizes.count, width,
                     sizes.width);
    if (sizes.shared_width)
        declare_shared(&self->shared, inventory, width, sizes.shared_width);
    return &self->base;
}
