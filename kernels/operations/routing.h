/* A mixture of experts, around its grouped matmuls. Each token chooses some experts and gets a routed row for
 * each. Routed rows are sorted by expert, and then by token. Their number is fixed and all else stays on the
 * device, so the host never waits, and no choice of experts needs more memory than another.
 *
 *     rows = gather_rows(x, tokens)
 *     hidden = weighted_swiglu(grouped_matmul(rows, gate_up), weights)
 *     y = combine(grouped_matmul(hidden, down))
 *
 * The weights apply before the second matmul, so the backward pass needs no expert's output. */
#pragma once

#include "kernels/operations/attention.h"

enum { VL_MAX_EXPERTS = 1024, VL_MAX_CHOSEN = 32 };

/* vl_op_route() fills the arrays, from a softmax over each token's highest logits. Of equal logits the first
 * wins. Whatever the logits hold, NaN included, a token gets `chosen` different experts. */
typedef struct {
    int experts, chosen;
    int32_t *choices; /* tokens x chosen: the experts, the best first */
    int32_t *places;  /* tokens x chosen: their routed rows */
    int32_t *tokens;  /* for each routed row */
    float *weights;   /* for each routed row */
    int32_t *offsets; /* experts + 1: expert e has the routed rows from offsets[e] up to offsets[e + 1] */
} vl_routing;

/* The Switch Transformer's load-balancing loss, of each sample alone and over all its layers together:
 *
 *     experts * sum over e of (choices of e / n) * (summed probability of e / n), with n = layers * tokens
 *
 * A probability is from the softmax over all experts. */
typedef struct {
    int span_count, layers;
    const vl_attention_span *spans; /* a sample's tokens are a span's queries */
    vl_tensor tallies;              /* float32, spans x (2 * experts): the choices, then the probabilities */
    const float *weights;           /* for each span: its loss's factor, in the backward pass */
} vl_balance;

typedef struct vl_routing_kernels {
    void (*route)(const vl_kernels *k, const vl_routing *routing, vl_tensor logits);
    void (*route_backward)(const vl_kernels *k, const vl_routing *routing, vl_tensor logits,
                           const float *weight_gradients, const vl_balance *balance, vl_tensor gradient);
    void (*swiglu)(const vl_kernels *k, vl_tensor out, vl_tensor gate_up, const float *weights);
    void (*swiglu_backward)(const vl_kernels *k, vl_tensor gate_up, const float *weights,
                            vl_tensor out_gradient, float *weight_gradients);
    void (*combine)(const vl_kernels *k, const vl_routing *routing, vl_accumulator out, vl_tensor routed);
    void (*tally)(const vl_kernels *k, const vl_routing *routing, vl_tensor logits,
                  const vl_balance *balance);
    void (*balance_loss)(const vl_kernels *k, const vl_balance *balance, float *losses);
} vl_routing_kernels;

/* `logits` is tokens x experts, in float32 or the table's dtype. */
static inline void vl_op_route(const vl_kernels *k, const vl_routing *routing, vl_tensor logits)
{
    if (!vl_begin_pass(k, "route", logits, vl_bytes_of(logits)))
        return;
    k->routing->route(k, routing, logits);
    vl_end(k);
}

/* Overwrites `gradient`, which has the logits' shape and the table's dtype, from the gradient of each routed
 * row's weight. `balance` may be NULL; its tallies must hold all layers. */
static inline void vl_op_route_backward(const vl_kernels *k, const vl_routing *routing, vl_tensor logits,
                                        const float *weight_gradients, const vl_balance *balance,
                                        vl_tensor gradient)
{
    if (!vl_begin_pass(k, "route_backward", logits, vl_bytes_of(logits) + vl_bytes_of(gradient)))
        return;
    k->routing->route_backward(k, routing, logits, weight_gradients, balance, gradient);
    vl_end(k);
}

/* swiglu(), times each row's weight. */
static inline void vl_op_weighted_swiglu(const vl_kernels *k, vl_tensor out, vl_tensor gate_up,
                                         const float *weights)
{
    if (!vl_begin_pass(k, "weighted_swiglu", out, vl_bytes_of(out) + vl_bytes_of(gate_up)))
        return;
    k->routing->swiglu(k, out, gate_up, weights);
    vl_end(k);
}

/* Overwrites `gate_up` with its gradient, and `weight_gradients` with one number for each row. */
static inline void vl_op_weighted_swiglu_backward(const vl_kernels *k, vl_tensor gate_up,
                                                  const float *weights, vl_tensor out_gradient,
                                                  float *weight_gradients)
{
    if (!vl_begin_pass(k, "weighted_swiglu_backward", out_gradient,
                       2 * vl_bytes_of(gate_up) + vl_bytes_of(out_gradient)))
        return;
    k->routing->swiglu_backward(k, gate_up, weights, out_gradient, weight_gradients);
    vl_end(k);
}

/* Adds up each token's routed rows, in the order of its choices. It is also the gathering's backward pass. */
static inline void vl_op_combine(const vl_kernels *k, const vl_routing *routing, vl_accumulator out,
                                 vl_tensor routed)
{
    if (!vl_begin_pass(k, "combine", routed, vl_traffic_of(out) + vl_bytes_of(routed)))
        return;
    k->routing->combine(k, routing, out, routed);
    vl_end(k);
}

/* Adds one layer to the tallies. */
static inline void vl_op_tally_routes(const vl_kernels *k, const vl_routing *routing, vl_tensor logits,
                                      const vl_balance *balance)
{
    if (!vl_begin_pass(k, "tally_routes", logits, vl_bytes_of(logits)))
        return;
    k->routing->tally(k, routing, logits, balance);
    vl_end(k);
}

/* One for each span, without its weight. */
static inline void vl_op_balance_loss(const vl_kernels *k, const vl_balance *balance, float *losses)
{
    if (!vl_begin(k, 0, vl_bytes_of(balance->tallies), "balance_loss"))
        return;
    k->routing->balance_loss(k, balance, losses);
    vl_end(k);
}
