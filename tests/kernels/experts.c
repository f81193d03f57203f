/* Cases for routing and for grouped matmuls. */
#include "tests/kernels/trial.h"

#include "kernels/operations/grouped_matmul.h"
#include "kernels/operations/routing.h"

#include <math.h>

enum {
    ALIKE = 1 << 0,    /* all tokens choose the same experts, or one group has all rows */
    TIES = 1 << 1,     /* among the logits */
    BALANCED = 1 << 2, /* with the balance loss */
    NARROW = 1 << 3,   /* logits in the table's dtype; a gradient's sum in bf16 */
    ADDED = 1 << 4,
};

/* Each token's logits are distinct steps in a random order, so that no nudge changes a choice. */
static vl_tensor make_logits(trial *t, vl_dtype dtype, int64_t tokens, int64_t experts, int64_t flags)
{
    float *values = trial_host(t, tokens * experts * 4), step = experts > 64 ? 1.0f / 32 : 0.25f;
    for (int64_t token = 0; token < tokens; token++) {
        float *row = values + token * experts;
        for (int64_t i = 0; i < experts; i++) {
            uint64_t other = vl_random(flags & ALIKE ? 0 : (uint64_t)token, (uint64_t)i) % (uint64_t)(i + 1);
            int64_t rank = flags & TIES ? i % 3 : i - experts / 2;
            row[i] = row[other];
            row[other] = step * (float)rank;
        }
    }
    return trial_values(t, dtype, tokens, experts, values);
}

static int32_t *indices(trial *t, const char *name, int64_t count)
{
    return trial_output(t, name, VL_I32, 1, count, EXACT).data;
}

/* `weights` is the routing's array, as a tensor. */
static vl_routing make_routing(trial *t, int64_t tokens, int64_t experts, int64_t chosen, vl_tensor *weights)
{
    vl_routing routing = {(int)experts, (int)chosen, indices(t, "choices", tokens * chosen)};
    routing.places = indices(t, "places", tokens * chosen);
    routing.tokens = indices(t, "tokens", tokens * chosen);
    routing.offsets = indices(t, "offsets", experts + 1);
    *weights = trial_output(t, "weights", VL_F32, 1, tokens * chosen, FLOAT_ERROR);
    routing.weights = weights->data;
    return routing;
}

/* Three samples, in the last of three layers. */
static vl_balance make_balance(trial *t, const vl_kernels *k, const vl_routing *routing, vl_tensor logits)
{
    int32_t rows = (int32_t)logits.rows, third = rows / 3;
    vl_attention_span spans[] = {{0, 1}, {1, third}, {1 + third, rows - 1 - third}};
    vl_balance balance = {VL_COUNT(spans), 3, trial_upload(t, spans, sizeof spans)};
    balance.tallies = trial_input(t, VL_F32, balance.span_count, 2 * logits.columns, 2);
    trial_changes(t, "tallies", balance.tallies, FLOAT_ERROR);
    vl_tensor weights = trial_input(t, VL_F32, 1, balance.span_count, 100);
    vl_tensor losses = trial_output(t, "balance losses", VL_F32, 1, balance.span_count, FLOAT_ERROR);
    balance.weights = weights.data;
    vl_op_tally_routes(k, routing, logits, &balance);
    vl_op_balance_loss(k, &balance, losses.data);
    trial_objective(t, losses, weights);
    return balance;
}

/* tokens, experts, chosen, flags */
static void route(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t tokens = sizes[0], flags = sizes[3];
    vl_tensor logits = make_logits(t, flags & NARROW ? k->dtype : VL_F32, tokens, sizes[1], flags), weights;
    vl_routing routing = make_routing(t, tokens, sizes[1], sizes[2], &weights);
    while (trial_repeat(t, "forward", 0, vl_bytes_of(logits)))
        vl_op_route(k, &routing, logits);
    vl_balance balance = flags & BALANCED ? make_balance(t, k, &routing, logits) : (vl_balance){0};
    vl_tensor d_weights = trial_input(t, VL_F32, 1, weights.columns, 1);
    vl_tensor gradient = trial_output(t, "the logits' gradient", k->dtype, tokens, sizes[1], BF16_ERROR);
    while (trial_repeat(t, "backward", 0, vl_bytes_of(logits) + vl_bytes_of(gradient)))
        vl_op_route_backward(k, &routing, logits, d_weights.data, flags & BALANCED ? &balance : NULL,
                             gradient);
    trial_objective(t, weights, d_weights);
    if (!(flags & TIES) && sizes[1] <= 64)
        trial_gradient(t, logits, gradient);
}

/* tokens, experts, chosen */
static void route_not_numbers(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t tokens = sizes[0], experts = sizes[1], routed = tokens * sizes[2];
    float *values = trial_host(t, tokens * experts * 4);
    for (int64_t i = 0; i < tokens * experts; i++)
        values[i] = i < experts ? NAN : i < 2 * experts ? -INFINITY : i % 3 ? NAN : INFINITY;
    vl_routing routing = {(int)experts, (int)sizes[2]};
    routing.choices = trial_scratch(t, routed * 4);
    routing.places = trial_scratch(t, routed * 4);
    routing.tokens = trial_scratch(t, routed * 4);
    routing.weights = trial_scratch(t, routed * 4);
    routing.offsets = trial_scratch(t, (experts + 1) * 4);
    vl_op_route(k, &routing, trial_values(t, VL_F32, tokens, experts, values));
    const float *offsets = trial_read(t, vl_matrix(routing.offsets, VL_I32, 1, experts + 1));
    const float *places = trial_read(t, vl_matrix(routing.places, VL_I32, 1, routed));
    const float *owners = trial_read(t, vl_matrix(routing.tokens, VL_I32, 1, routed));
    bool whole = offsets[0] == 0 && (int64_t)offsets[experts] == routed;
    for (int64_t i = 0; i < routed; i++)
        whole = whole && places[i] >= 0 && (int64_t)places[i] < routed &&
                (int64_t)owners[(int64_t)places[i]] == i / sizes[2];
    trial_expect(t, whole, "some routed row has no token, or some choice no row");
}

/* tokens, experts, chosen, flags, columns */
static void combine(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t tokens = sizes[0], routed = tokens * sizes[2], columns = sizes[4];
    vl_tensor weights;
    vl_routing routing = make_routing(t, tokens, sizes[1], sizes[2], &weights);
    vl_op_route(k, &routing, make_logits(t, VL_F32, tokens, sizes[1], sizes[3]));
    vl_tensor rows = trial_input(t, k->dtype, routed, columns, 1);
    vl_tensor out = sizes[3] & ADDED ? trial_input(t, k->dtype, tokens, columns, 1)
                                     : trial_output(t, "", k->dtype, tokens, columns, BF16_ERROR);
    trial_changes(t, "out", out, BF16_ERROR);
    while (trial_repeat(t, "", 0, vl_bytes_of(rows) + vl_bytes_of(out)))
        vl_op_combine(k, &routing, (vl_accumulator){out, !(sizes[3] & ADDED)}, rows);
    vl_tensor d_out = trial_input(t, k->dtype, tokens, columns, 1);
    vl_tensor d_rows = trial_output(t, "the rows' gradient", k->dtype, routed, columns, EXACT);
    vl_op_gather_rows(k, (vl_accumulator){d_rows, true}, d_out, routing.tokens, NULL);
    trial_objective(t, out, d_out);
    trial_gradient(t, rows, d_rows);
}

/* rows, columns */
static void weighted_swiglu(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1];
    vl_tensor gate_up = trial_input(t, k->dtype, rows, 2 * columns, 2);
    vl_tensor weights = trial_input(t, VL_F32, 1, rows, 1),
              d_out = trial_input(t, k->dtype, rows, columns, 1);
    vl_tensor out = trial_output(t, "out", k->dtype, rows, columns, BF16_ERROR);
    vl_tensor d_weights = trial_output(t, "the weights' gradient", VL_F32, 1, rows, FLOAT_ERROR);
    trial_changes(t, "the input's gradient", gate_up, BF16_ERROR);
    while (trial_repeat(t, "forward", 0, 3 * vl_bytes_of(out)))
        vl_op_weighted_swiglu(k, out, gate_up, weights.data);
    while (trial_repeat(t, "backward", 0, 5 * vl_bytes_of(out)))
        vl_op_weighted_swiglu_backward(k, gate_up, weights.data, d_out, d_weights.data);
    trial_objective(t, out, d_out);
    trial_gradient(t, gate_up, gate_up);
    trial_gradient(t, weights, d_weights);
}

/* Of uneven sizes, and every fifth is empty. */
static vl_row_groups make_groups(trial *t, int64_t rows, int64_t count, int64_t flags)
{
    int32_t *offsets = trial_host(t, (count + 1) * 4);
    for (int64_t row = 0; row < rows; row++) {
        int64_t group = flags & ALIKE ? count / 2 : (int64_t)(vl_random(9, (uint64_t)row) % (uint64_t)count);
        offsets[group + (group % 5 != 4)]++;
    }
    for (int64_t group = 0; group < count; group++)
        offsets[group + 1] += offsets[group];
    return (vl_row_groups){(int)count, trial_upload(t, offsets, (count + 1) * 4)};
}

static vl_accumulator make_sum(trial *t, const char *name, vl_dtype dtype, int64_t rows, int64_t columns,
                               bool added, double tolerance)
{
    vl_tensor x =
        added ? trial_input(t, dtype, rows, columns, 1) : trial_output(t, "", dtype, rows, columns, 0);
    trial_changes(t, name, x, tolerance);
    return (vl_accumulator){x, !added};
}

/* A layer and its two gradients: rows, groups, inputs, outputs, flags */
static void grouped(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], inputs = sizes[2], outputs = sizes[3], flags = sizes[4];
    bool added = flags & ADDED, narrow = flags & NARROW;
    float scale = added ? 0.5f : 0;
    vl_row_groups groups = make_groups(t, rows, sizes[1], flags);
    vl_tensor x = trial_input(t, k->dtype, rows, inputs, 1), dy = trial_input(t, k->dtype, rows, outputs, 1);
    vl_tensor weights = trial_input(t, k->dtype, sizes[1] * outputs, inputs, 1 / sqrtf((float)inputs));
    vl_accumulator y = make_sum(t, "out", k->dtype, rows, outputs, added, BF16_ERROR);
    vl_accumulator dx = make_sum(t, "x's gradient", k->dtype, rows, inputs, added, BF16_ERROR);
    vl_accumulator d_weights = make_sum(t, "the weights' gradient", narrow ? VL_BF16 : VL_F32, weights.rows,
                                        inputs, added, narrow ? 2 * BF16_ERROR : FLOAT_ERROR);
    d_weights.rounding_key = narrow ? 77 : 0;
    double flops = 2 * (double)(rows * inputs * outputs);
    while (trial_repeat(t, "forward", flops, 0))
        vl_op_grouped_matmul(k, &(vl_grouped_matmul){groups, y, x, weights, true, scale});
    while (trial_repeat(t, "input's gradient", flops, 0))
        vl_op_grouped_matmul(k, &(vl_grouped_matmul){groups, dx, dy, weights, false, scale});
    while (trial_repeat(t, "weights' gradient", flops, 0))
        vl_op_accumulate_grouped_matmul(k, groups, d_weights, dy, x, scale);
    trial_objective(t, y.tensor, dy);
    if (!added && !narrow) {
        trial_gradient(t, x, dx.tensor);
        trial_gradient(t, weights, d_weights.tensor);
    }
}

enum { ROUTED = 8 * 6144 };

const kernel_case expert_cases[] = {
    {"route/plain", QUICK, route, {70, 16, 4}},
    {"route/ragged, balanced", QUICK, route, {23, 7, 3, BALANCED}},
    {"route/all alike", QUICK, route, {300, 32, 2, ALIKE | NARROW}},
    {"route/ties", QUICK, route, {19, 12, 5, TIES}},
    {"route/8 of 256", FULL, route, {67, 256, 8, BALANCED | NARROW}},
    {"route/no rows", QUICK, route, {0, 16, 4}},
    {"route/not numbers", QUICK, route_not_numbers, {9, 40, 8}},
    {"route/many tokens", LARGE, route, {20011, 128, 8, BALANCED}},
    {"combine/plain", QUICK, combine, {33, 16, 8, ADDED, 264}},
    {"combine/ragged", QUICK, combine, {19, 5, 2, 0, 45}},
    {"combine/no rows", QUICK, combine, {0, 5, 2, 0, 64}},
    {"weighted_swiglu/plain", QUICK, weighted_swiglu, {37, 768}},
    {"weighted_swiglu/ragged", QUICK, weighted_swiglu, {21, 43}},
    {"weighted_swiglu/no rows", QUICK, weighted_swiglu, {0, 64}},
    {"grouped/plain", QUICK, grouped, {300, 6, 64, 128}},
    {"grouped/ragged", QUICK, grouped, {41, 11, 21, 13}},
    {"grouped/one has all, added", QUICK, grouped, {290, 4, 72, 40, ALIKE | ADDED}},
    {"grouped/into bf16", QUICK, grouped, {90, 5, 64, 64, NARROW | ADDED}},
    {"grouped/no rows", QUICK, grouped, {0, 3, 64, 64}},
    {"grouped/30B, gate and up", LARGE, grouped, {3001, 16, 2048, 1536}},
    {"grouped/35B, down", LARGE, grouped, {2003, 64, 512, 2048, NARROW}},
    {"grouped/adapter A", LARGE, grouped, {5003, 128, 2048, 16}},
    {"grouped/adapter B", LARGE, grouped, {5003, 128, 16, 1536, ADDED}},
    {"grouped/fewer rows than groups", LARGE, grouped, {24, 128, 768, 512}},

    {"route/30B", TIMED, route, {ROUTED / 8, 128, 8}},
    {"combine/30B", TIMED, combine, {ROUTED / 8, 128, 8, ADDED, 2048}},
    {"weighted_swiglu/30B", TIMED, weighted_swiglu, {ROUTED, 768}},
    {"grouped/30B, gate and up", TIMED, grouped, {ROUTED, 128, 2048, 1536}},
    {"grouped/30B, down", TIMED, grouped, {ROUTED, 128, 768, 2048}},
    {"grouped/adapter A", TIMED, grouped, {ROUTED, 128, 2048, 16}},
    {0},
};
