/* A race decides which warps finish a fused matmul's tile, and each set has its own copy of the epilogue.
 * Deterministic runs need the same bits from both. */
#include "tests/kernels/trial.h"

#include <string.h>

/* Tiles of the same rows, one under another: over twice as many as an H100 has clusters. */
enum { PERIOD = 256, ROWS = 134 * PERIOD, COLUMNS = 256, DEPTH = 64, HEAD_SIZE = 64 };

static vl_tensor room(trial *t, vl_dtype dtype, int64_t columns)
{
    return vl_matrix(trial_scratch(t, ROWS * columns * 4), dtype, ROWS, columns);
}

static vl_tensor repeating(trial *t, const vl_kernels *k, vl_dtype dtype, int64_t columns)
{
    vl_tensor rows = trial_input(t, dtype, PERIOD, columns, 1), all = room(t, dtype, columns);
    for (int64_t first = 0; first < ROWS; first += PERIOD)
        vl_op_add(k, (vl_accumulator){vl_rows(all, first, PERIOD), true}, rows, 1);
    return all;
}

static void expect_repeating(trial *t, const char *name, vl_tensor x)
{
    const float *values = trial_read(t, x);
    int64_t size = PERIOD * x.columns, differing = 0;
    for (int64_t at = size; at < ROWS * x.columns; at += size)
        differing += memcmp((const char *)values, values + at, (size_t)size * sizeof *values) != 0;
    trial_expect(t, differing == 0, "%d tiles of %s differ from the first", (int)differing, name);
}

static vl_matmul product(trial *t, const vl_kernels *k, int64_t columns, bool forward)
{
    trial_limit_layout(t, DENSE);
    vl_tensor weights = trial_input(t, k->dtype, forward ? columns : DEPTH, forward ? DEPTH : columns, 0.2f);
    return (vl_matmul){room(t, k->dtype, columns), repeating(t, k, k->dtype, DEPTH), weights,
                       .transpose_b = forward};
}

/* the activation, and whether the backward pass makes it again */
static void activation(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_activation kind = (vl_activation)sizes[0];
    bool gated = kind == VL_SWIGLU;
    vl_matmul up = product(t, k, gated ? 2 * COLUMNS : COLUMNS, true), back = product(t, k, COLUMNS, false);
    vl_tensor activated = room(t, k->dtype, COLUMNS), spare = gated ? back.out : up.out;
    vl_op_matmul_activate(k, &up, kind, activated, true);
    expect_repeating(t, "the activation", activated);
    vl_op_matmul_activate_backward(k, &back, kind, up.out, sizes[1] ? spare : (vl_tensor){0});
    expect_repeating(t, "the gradient", gated ? up.out : back.out);
    if (sizes[1])
        expect_repeating(t, "the activation, again", spare);
}

static void rotation(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    (void)sizes;
    vl_matmul heads = product(t, k, 3 * COLUMNS, true);
    vl_op_matmul_rotary(k, &heads, repeating(t, k, VL_F32, HEAD_SIZE), 2 * COLUMNS);
    expect_repeating(t, "the heads", heads.out);
}

const kernel_case tile_cases[] = {
    {"equal tiles/GELU", LARGE, activation, {VL_GELU}},
    {"equal tiles/tanh GELU, again", LARGE, activation, {VL_GELU_TANH, true}},
    {"equal tiles/quick GELU", LARGE, activation, {VL_QUICK_GELU}},
    {"equal tiles/SwiGLU", LARGE, activation, {VL_SWIGLU}},
    {"equal tiles/SwiGLU, again", LARGE, activation, {VL_SWIGLU, true}},
    {"equal tiles/rotary", LARGE, rotation},
    {0},
};
