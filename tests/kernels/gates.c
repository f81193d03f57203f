/* Cases for output gates. */
#include "tests/kernels/trial.h"

#include "kernels/operations/gate.h"

enum { IN_PLACE = 1 << 0, FROZEN = 1 << 1, ADDED = 1 << 2 };

static vl_gate_gradients make_gradients(trial *t, vl_tensor x, vl_tensor gate, int64_t flags)
{
    vl_gate_gradients g = {trial_input(t, x.dtype, x.rows, x.columns, 1)};
    g.x = flags & IN_PLACE ? g.out : trial_output(t, "", x.dtype, x.rows, x.columns, BF16_ERROR);
    g.gate = flags & IN_PLACE ? gate : trial_output(t, "", x.dtype, x.rows, gate.columns, BF16_ERROR);
    trial_changes(t, "x's gradient", g.x, BF16_ERROR);
    trial_changes(t, "the gate's gradient", g.gate, BF16_ERROR);
    trial_gradient(t, x, g.x);
    trial_gradient(t, gate, g.gate);
    return g;
}

/* rows, columns, the gate's columns, flags */
static void gate(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_gated gated = {trial_input(t, k->dtype, sizes[0], sizes[1], 1)};
    gated.gate = trial_input(t, k->dtype, sizes[0], sizes[2], 2);
    vl_tensor out = sizes[3] & ADDED ? trial_input(t, k->dtype, sizes[0], sizes[1], 1)
                                     : trial_output(t, "", k->dtype, sizes[0], sizes[1], BF16_ERROR);
    trial_changes(t, "out", out, BF16_ERROR);
    vl_gate_gradients g = make_gradients(t, gated.x, gated.gate, sizes[3]);
    while (trial_repeat(t, "forward", 0, 3 * vl_bytes_of(out)))
        vl_op_gate(k, (vl_accumulator){out, !(sizes[3] & ADDED)}, &gated);
    while (trial_repeat(t, "backward", 0, 5 * vl_bytes_of(out)))
        vl_op_gate_backward(k, &gated, &g);
    trial_objective(t, out, g.out);
}

/* rows, heads, head size, flags */
static void gated_norm(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1] * sizes[2];
    vl_gated_norm norm = {trial_input(t, k->dtype, rows, columns, 1), .epsilon = 1e-2f};
    norm.gate = trial_input(t, k->dtype, rows, columns, 2);
    norm.weight = trial_input(t, k->dtype, 1, sizes[2], 1);
    vl_tensor out = trial_output(t, "out", k->dtype, rows, columns, BF16_ERROR);
    vl_gate_gradients g = make_gradients(t, norm.x, norm.gate, sizes[3]);
    if (!(sizes[3] & FROZEN)) {
        g.weight = (vl_accumulator){
            trial_output(t, "the weight's gradient", VL_F32, 1, sizes[2], FLOAT_ERROR), true};
        trial_gradient(t, norm.weight, g.weight.tensor);
    }
    while (trial_repeat(t, "forward", 0, 3 * vl_bytes_of(out)))
        vl_op_gated_norm(k, out, &norm);
    while (trial_repeat(t, "backward", 0, 5 * vl_bytes_of(out)))
        vl_op_gated_norm_backward(k, &norm, &g);
    trial_objective(t, out, g.out);
}

/* rows, heads, head size */
static void part_gates(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_tensor x = trial_input(t, k->dtype, sizes[0], 2 * sizes[1] * sizes[2], 1);
    vl_tensor gradient = trial_input(t, k->dtype, sizes[0], x.columns, 1);
    trial_changes(t, "x", x, EXACT);
    trial_changes(t, "x's gradient", gradient, EXACT);
    while (trial_repeat(t, "", 0, 2 * vl_bytes_of(x)))
        vl_op_part_gates(k, x, (int)sizes[2], false);
    vl_op_part_gates(k, gradient, (int)sizes[2], true);
    trial_objective(t, x, gradient);
    trial_gradient(t, x, gradient);
}

const kernel_case gate_cases[] = {
    {"gate/each element", QUICK, gate, {33, 512, 512, IN_PLACE}},
    {"gate/ragged", QUICK, gate, {19, 45, 45}},
    {"gate/each row", QUICK, gate, {21, 2048, 1, ADDED}},
    {"gate/each row, ragged", FULL, gate, {70, 37, 1, IN_PLACE}},
    {"gate/no rows", QUICK, gate, {0, 64, 1}},
    {"gated_norm/heads of 128", QUICK, gated_norm, {29, 3, 128, IN_PLACE}},
    {"gated_norm/ragged", QUICK, gated_norm, {17, 4, 10}},
    {"gated_norm/frozen", FULL, gated_norm, {9, 2, 16, FROZEN}},
    {"gated_norm/no rows", QUICK, gated_norm, {0, 2, 128}},
    {"gated_norm/27B", LARGE, gated_norm, {1003, 48, 128}},
    {"part_gates/heads of 256", QUICK, part_gates, {9, 3, 256}},
    {"part_gates/ragged", QUICK, part_gates, {13, 5, 6}},
    {"part_gates/no rows", QUICK, part_gates, {0, 2, 256}},
    {"part_gates/wide", LARGE, part_gates, {300, 32, 256}},

    {"gate/2B", TIMED, gate, {PACK_TOKENS, 2048, 2048, IN_PLACE}},
    {"gated_norm/2B", TIMED, gated_norm, {PACK_TOKENS, 16, 128, IN_PLACE}},
    {"part_gates/2B", TIMED, part_gates, {PACK_TOKENS, 8, 256}},
    {0},
};
