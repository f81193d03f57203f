/* Routing tokens to experts and back, and the balance loss. */
#include "kernels/operations/routing.h"
#include "kernels/cpu/operations.h"

typedef struct {
    const vl_routing *routing;
    vl_tensor logits;
    const float *weight_gradients;
    const vl_balance *balance;
    vl_tensor gradient;
} routing_pass;

static void softmax(float *values, int count)
{
    float highest = values[0];
    double total = 0;
    for (int i = 1; i < count; i++)
        highest = VL_MAX(highest, values[i]);
    for (int i = 0; i < count; i++)
        total += values[i] = expf(values[i] - highest);
    for (int i = 0; i < count; i++)
        values[i] = (float)(values[i] / total);
}

static void choose(const void *context, int64_t token)
{
    const routing_pass *pass = context;
    const float *logits = vl_cpu_row(pass->logits, token);
    bool taken[VL_MAX_EXPERTS] = {0};
    for (int choice = 0; choice < pass->routing->chosen; choice++) {
        int best = -1;
        for (int expert = 0; expert < pass->routing->experts; expert++)
            if (!taken[expert] && (best < 0 || logits[expert] > logits[best]))
                best = expert;
        VL_ASSERT(best >= 0);
        taken[best] = true;
        pass->routing->choices[token * pass->routing->chosen + choice] = best;
    }
}

static void weigh(const void *context, int64_t token)
{
    const routing_pass *pass = context;
    const vl_routing *r = pass->routing;
    float weights[VL_MAX_CHOSEN] = {0};
    for (int i = 0; i < r->chosen; i++)
        weights[i] = vl_cpu_row(pass->logits, token)[r->choices[token * r->chosen + i]];
    softmax(weights, r->chosen);
    for (int i = 0; i < r->chosen; i++)
        r->weights[r->places[token * r->chosen + i]] = weights[i];
}

static void route(const vl_kernels *k, const vl_routing *r, vl_tensor logits)
{
    VL_ASSERT(logits.columns == r->experts && r->experts <= VL_MAX_EXPERTS && r->chosen <= VL_MAX_CHOSEN);
    routing_pass pass = {r, logits};
    vl_cpu_each_row(k, logits, choose, &pass);
    int32_t next[VL_MAX_EXPERTS] = {0};
    for (int64_t i = 0; i < logits.rows * r->chosen; i++)
        next[r->choices[i]]++;
    r->offsets[0] = 0;
    for (int expert = 0; expert < r->experts; expert++) {
        r->offsets[expert + 1] = r->offsets[expert] + next[expert];
        next[expert] = r->offsets[expert];
    }
    for (int64_t i = 0; i < logits.rows * r->chosen; i++) {
        r->places[i] = next[r->choices[i]]++;
        r->tokens[r->places[i]] = (int32_t)(i / r->chosen);
    }
    vl_cpu_each_row(k, logits, weigh, &pass);
}

static void weigh_backward(const void *context, int64_t token)
{
    const routing_pass *pass = context;
    const vl_routing *r = pass->routing;
    const int32_t *places = r->places + token * r->chosen, *choices = r->choices + token * r->chosen;
    float *gradient = vl_cpu_row(pass->gradient, token), mean = 0;
    memset(gradient, 0, (size_t)r->experts * sizeof(float));
    for (int i = 0; i < r->chosen; i++)
        mean += r->weights[places[i]] * pass->weight_gradients[places[i]];
    for (int i = 0; i < r->chosen; i++)
        gradient[choices[i]] = r->weights[places[i]] * (pass->weight_gradients[places[i]] - mean);
}

static void load_probabilities(float *probabilities, vl_tensor logits, int64_t token)
{
    memcpy(probabilities, vl_cpu_row(logits, token), (size_t)logits.columns * sizeof(float));
    softmax(probabilities, (int)logits.columns);
}

/* What the product of a span's two tallies is multiplied by. */
static double balance_factor(const vl_balance *balance, int64_t span)
{
    double rows = (double)balance->layers * balance->spans[span].queries;
    return (double)balance->tallies.columns / 2 / (rows * rows);
}

static void balance_backward(void *context, int64_t span, int worker)
{
    (void)worker;
    const routing_pass *pass = context;
    const vl_balance *balance = pass->balance;
    vl_attention_span rows = balance->spans[span];
    const float *counts = vl_cpu_row(balance->tallies, span);
    double factor = balance->weights[span] * balance_factor(balance, span);
    for (int64_t token = rows.first_query; token < rows.first_query + rows.queries; token++) {
        float probabilities[VL_MAX_EXPERTS], *gradient = vl_cpu_row(pass->gradient, token);
        load_probabilities(probabilities, pass->logits, token);
        double mean = 0;
        for (int64_t expert = 0; expert < pass->logits.columns; expert++)
            mean += (double)probabilities[expert] * counts[expert];
        for (int64_t expert = 0; expert < pass->logits.columns; expert++)
            gradient[expert] += (float)(factor * probabilities[expert] * (counts[expert] - mean));
    }
}

static void route_backward(const vl_kernels *k, const vl_routing *routing, vl_tensor logits,
                           const float *weight_gradients, const vl_balance *balance, vl_tensor gradient)
{
    VL_ASSERT(vl_same_shape(gradient, logits));
    routing_pass pass = {routing, logits, weight_gradients, balance, gradient};
    vl_cpu_each_row(k, logits, weigh_backward, &pass);
    if (balance)
        vl_pool_run(vl_cpu_pool(k), balance->span_count, balance_backward, &pass);
}

static void tally_span(void *context, int64_t span, int worker)
{
    (void)worker;
    const routing_pass *pass = context;
    const vl_routing *r = pass->routing;
    vl_attention_span rows = pass->balance->spans[span];
    float *counts = vl_cpu_row(pass->balance->tallies, span);
    double sums[VL_MAX_EXPERTS] = {0};
    for (int64_t token = rows.first_query; token < rows.first_query + rows.queries; token++) {
        float probabilities[VL_MAX_EXPERTS];
        load_probabilities(probabilities, pass->logits, token);
        for (int64_t expert = 0; expert < pass->logits.columns; expert++)
            sums[expert] += probabilities[expert];
        for (int i = 0; i < r->chosen; i++)
            counts[r->choices[token * r->chosen + i]]++;
    }
    for (int expert = 0; expert < r->experts; expert++)
        counts[r->experts + expert] += (float)sums[expert];
}

static void tally(const vl_kernels *k, const vl_routing *routing, vl_tensor logits, const vl_balance *balance)
{
    VL_ASSERT(balance->tallies.columns == 2 * logits.columns && balance->tallies.rows >= balance->span_count);
    vl_pool_run(vl_cpu_pool(k), balance->span_count, tally_span,
                &(routing_pass){routing, logits, .balance = balance});
}

static void balance_loss(const vl_kernels *k, const vl_balance *balance, float *losses)
{
    (void)k;
    int64_t experts = balance->tallies.columns / 2;
    for (int span = 0; span < balance->span_count; span++) {
        const float *counts = vl_cpu_row(balance->tallies, span);
        double sum = 0;
        for (int64_t expert = 0; expert < experts; expert++)
            sum += (double)counts[expert] * counts[experts + expert];
        losses[span] = (float)(sum * balance_factor(balance, span));
    }
}

typedef struct {
    vl_tensor out, gate_up; /* `out` is the output's gradient on the way back */
    const float *weights;
    float *weight_gradients;
} swiglu_pass;

static void swiglu_row(const void *context, int64_t row)
{
    const swiglu_pass *pass = context;
    float *out = vl_cpu_row(pass->out, row), *gate = vl_cpu_row(pass->gate_up, row);
    for (int64_t i = 0; i < pass->out.columns; i++)
        out[i] = vl_activation_at(VL_SILU, gate[i]).value * gate[pass->out.columns + i] * pass->weights[row];
}

static void swiglu(const vl_kernels *k, vl_tensor out, vl_tensor gate_up, const float *weights)
{
    VL_ASSERT(out.rows == gate_up.rows && 2 * out.columns == gate_up.columns);
    vl_cpu_each_row(k, out, swiglu_row, &(swiglu_pass){out, gate_up, weights});
}

static void swiglu_backward_row(const void *context, int64_t row)
{
    const swiglu_pass *pass = context;
    const float *d_out = vl_cpu_row(pass->out, row);
    float *gate = vl_cpu_row(pass->gate_up, row), *up = gate + pass->out.columns;
    double d_weight = 0;
    for (int64_t i = 0; i < pass->out.columns; i++) {
        vl_activated silu = vl_activation_at(VL_SILU, gate[i]);
        d_weight += (double)d_out[i] * silu.value * up[i];
        gate[i] = d_out[i] * pass->weights[row] * up[i] * silu.slope;
        up[i] = d_out[i] * pass->weights[row] * silu.value;
    }
    pass->weight_gradients[row] = (float)d_weight;
}

static void swiglu_backward(const vl_kernels *k, vl_tensor gate_up, const float *weights,
                            vl_tensor out_gradient, float *weight_gradients)
{
    VL_ASSERT(out_gradient.rows == gate_up.rows && 2 * out_gradient.columns == gate_up.columns);
    vl_cpu_each_row(k, gate_up, swiglu_backward_row,
                    &(swiglu_pass){out_gradient, gate_up, weights, weight_gradients});
}

typedef struct {
    const vl_routing *routing;
    vl_accumulator out;
    vl_tensor routed;
} combining;

static void combine_run(const void *context, vl_cpu_run run)
{
    const combining *pass = context;
    const vl_routing *r = pass->routing;
    float sums[VL_RUN] = {0};
    for (int choice = 0; choice < r->chosen; choice++) {
        const float *values = vl_cpu_row(pass->routed, r->places[run.row * r->chosen + choice]) + run.column;
        for (int i = 0; i < run.count; i++)
            sums[i] += values[i];
    }
    vl_cpu_accumulate(&pass->out, run, sums);
}

static void combine(const vl_kernels *k, const vl_routing *routing, vl_accumulator out, vl_tensor routed)
{
    VL_ASSERT(routed.rows == out.tensor.rows * routing->chosen && routed.columns == out.tensor.columns);
    vl_cpu_each_run(k, out.tensor, combine_run, &(combining){routing, out, routed});
}

void vl_cpu_add_routing(vl_kernels *k)
{
    static const vl_routing_kernels routing_kernels = {.route = route,
                                                       .route_backward = route_backward,
                                                       .swiglu = swiglu,
                                                       .swiglu_backward = swiglu_backward,
                                                       .combine = combine,
                                                       .tally = tally,
                                                       .balance_loss = balance_loss};
    k->routing = &routing_kernels;
}
