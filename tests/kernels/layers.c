/* Cases for patches, rotary positions, activations and dropout. */
#include "kernels/operations/dropped_matmul.h"
#include "tests/kernels/trial.h"

#include "shared/base/random.h"

#include <math.h>

/* frames, height, width, patch size, temporal patch size, merge size, spare columns */
static void patches(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_patching p = {NULL,          (int)sizes[0], (int)sizes[1],         (int)sizes[2],        (int)sizes[3],
                     (int)sizes[4], (int)sizes[5], {0.48f, 0.46f, 0.41f}, {0.27f, 0.26f, 0.28f}};
    int64_t bytes = 3 * sizes[0] * sizes[1] * sizes[2];
    uint8_t *pixels = trial_host(t, bytes);
    for (int64_t i = 0; i < bytes; i++)
        pixels[i] = (uint8_t)vl_random(3, (uint64_t)i);
    p.pixels = trial_upload(t, pixels, bytes);
    int64_t rows =
        vl_divide_up(p.frames, p.temporal_patch_size) * (p.height / p.patch_size) * (p.width / p.patch_size);
    vl_tensor out =
        trial_output(t, "patches", k->dtype, rows, 3 * sizes[4] * sizes[3] * sizes[3] + sizes[6], EXACT);
    while (trial_repeat(t, "", 0, vl_bytes_of(out) + (double)bytes))
        vl_op_patches(k, out, &p);
}

static vl_tensor make_angles(trial *t, const vl_kernels *k, int64_t rows, int64_t head_size)
{
    int64_t half = head_size / 2;
    int32_t *axes = trial_host(t, half * 4);
    float *frequencies = trial_host(t, half * 4);
    for (int64_t i = 0; i < half; i++) {
        axes[i] = (int32_t)(3 * i / half);
        frequencies[i] = powf(1e6f, -(float)i / (float)half);
    }
    vl_tensor positions = trial_input(t, VL_F32, 3, rows, 20000);
    vl_tensor angles = trial_output(t, "angles", VL_F32, rows, head_size, 1e-6);
    const int32_t *device_axes = trial_upload(t, axes, half * 4);
    vl_op_rotary_angles(k, angles, positions, device_axes, trial_upload(t, frequencies, half * 4));
    return angles;
}

/* rows, heads, head size, and the rotated columns if they are fewer */
static void rotary(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_tensor angles = make_angles(t, k, sizes[0], sizes[3] ? sizes[3] : sizes[2]);
    vl_tensor x = trial_input(t, k->dtype, sizes[0], sizes[1] * sizes[2], 1);
    vl_tensor gradient = trial_input(t, k->dtype, sizes[0], sizes[1] * sizes[2], 1);
    trial_changes(t, "x", x, BF16_ERROR);
    trial_changes(t, "x's gradient", gradient, BF16_ERROR);
    while (trial_repeat(t, "", 0, 2 * vl_bytes_of(x) + vl_bytes_of(angles)))
        vl_op_rotary(k, x, (int)sizes[2], angles, false);
    vl_op_rotary(k, gradient, (int)sizes[2], angles, true);
    trial_objective(t, x, gradient);
    trial_gradient(t, x, gradient);
}

/* rows, columns, the activation, the inputs' spread, whether to find the largest */
static void activate(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_activation kind = (vl_activation)sizes[2];
    vl_tensor x = trial_input(t, k->dtype, sizes[0], sizes[1], (float)sizes[3]);
    vl_tensor out = trial_output(t, "out", k->dtype, sizes[0], sizes[1], BF16_ERROR);
    vl_tensor gradient = trial_input(t, k->dtype, sizes[0], sizes[1], 1);
    trial_changes(t, "x's gradient", gradient, BF16_ERROR);
    if (sizes[4]) {
        out.largest = trial_largest(t, "the largest output");
        gradient.largest = trial_largest(t, "the largest gradient");
    }
    while (trial_repeat(t, "forward", 0, 2 * vl_bytes_of(x)))
        k->activation->forward(k, kind, out, x);
    while (trial_repeat(t, "backward", 0, 3 * vl_bytes_of(x)))
        vl_op_activate_backward(k, kind, gradient, x);
    trial_objective(t, out, gradient);
    if (sizes[3] < 10) /* beyond that, a step jumps over the bend */
        trial_gradient(t, x, gradient);
}

enum { NO_OUTPUT, OUTPUT_AGAIN, OUTPUT_IN_PLACE };

/* rows, columns of the output, what the backward pass writes besides, whether to find the largest */
static void swiglu(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_tensor gate_up = trial_input(t, k->dtype, sizes[0], 2 * sizes[1], 2);
    vl_tensor out = trial_output(t, "out", k->dtype, sizes[0], sizes[1], BF16_ERROR);
    vl_tensor gradient = trial_input(t, k->dtype, sizes[0], sizes[1], 1), again = {0};
    trial_changes(t, "the input's gradient", gate_up, BF16_ERROR);
    if (sizes[2] != NO_OUTPUT) {
        again = sizes[2] == OUTPUT_IN_PLACE ? gradient : trial_output(t, "", k->dtype, sizes[0], sizes[1], 0);
        trial_changes(t, "out, again", again, BF16_ERROR);
    }
    if (sizes[3]) {
        out.largest = trial_largest(t, "the largest output");
        again.largest = trial_largest(t, "the largest output, again");
        gate_up.largest = trial_largest(t, "the largest gradient");
    }
    while (trial_repeat(t, "forward", 0, 3 * vl_bytes_of(out)))
        vl_op_swiglu(k, out, gate_up);
    while (trial_repeat(t, "backward", 0, 5 * vl_bytes_of(out) + vl_bytes_of(again)))
        vl_op_swiglu_backward(k, gate_up, gradient, again);
    trial_objective(t, again.data ? again : out, gradient);
    trial_gradient(t, gate_up, gate_up);
}

static vl_dropout make_dropout(trial *t, int64_t rows, float probability)
{
    uint64_t *keys = trial_host(t, rows * 8);
    for (int64_t row = 0; row < rows; row++)
        keys[row] = vl_random(5, (uint64_t)row);
    return (vl_dropout){probability, 99, trial_upload(t, keys, rows * 8)};
}

/* rows, columns, percent dropped, whether to add */
static void dropout(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_dropout d = make_dropout(t, sizes[0], (float)sizes[2] / 100);
    vl_tensor x = trial_input(t, k->dtype, sizes[0], sizes[1], 1),
              out = trial_input(t, k->dtype, sizes[0], sizes[1], 1);
    trial_changes(t, "out", out, BF16_ERROR);
    while (trial_repeat(t, "", 0, (sizes[3] ? 3 : 2) * vl_bytes_of(x)))
        vl_op_dropout(k, &d, (vl_accumulator){out, !sizes[3]}, x);
}

static void dropout_share(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t count = sizes[0] * sizes[1], kept = 0;
    float *ones = trial_host(t, count * 4);
    for (int64_t i = 0; i < count; i++)
        ones[i] = 1;
    vl_dropout d = make_dropout(t, sizes[0], 0.75f);
    vl_tensor x = trial_values(t, k->dtype, sizes[0], sizes[1], ones);
    trial_changes(t, "x", x, EXACT);
    vl_op_dropout(k, &d, (vl_accumulator){x, true}, x);
    const float *values = trial_read(t, x);
    for (int64_t i = 0; i < count; i++)
        kept += values[i] == 4;
    trial_expect(t, fabs((double)kept / (double)count - 0.25) < 0.01, "%ld of %ld were kept", (long)kept,
                 (long)count);
}

/* rows, columns, rank, pieces, whether the masks are kept, whether to add to A's gradient */
static void dropped_matmuls(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1], ranks = sizes[2] * sizes[3];
    vl_dropped_layers layers = {
        trial_input(t, k->dtype, ranks, columns, 0.1f), (int)sizes[3], {make_dropout(t, rows, 0.3f)}};
    for (int i = 1; i < layers.pieces; i++)
        layers.dropouts[i] = (vl_dropout){0.3f, (uint64_t)i << 20, layers.dropouts[0].row_keys};
    layers.scratch = vl_matrix(trial_scratch(t, rows * columns * 4), k->dtype, rows, columns);
    layers.masks = sizes[4] ? trial_scratch(t, vl_dropped_mask_bytes(layers.pieces, rows, columns)) : NULL;
    /* In the worst layout, the forward pass takes other kernels than the backward pass. */
    vl_tensor low = trial_output(t, "low", k->dtype, rows, ranks, 1.4 * BF16_ERROR);
    trial_limit_layout(t, sizes[4] ? PADDED : SKEWED);
    vl_tensor x = trial_input(t, k->dtype, rows, columns, 1),
              d_low = trial_input(t, k->dtype, rows, ranks, 1);
    vl_tensor dx = trial_output(t, "x's gradient", k->dtype, rows, columns, 2 * BF16_ERROR);
    vl_accumulator da = {trial_input(t, VL_F32, ranks, columns, 1), !sizes[5]};
    trial_changes(t, "A's gradient", da.tensor, BF16_ERROR);
    while (trial_repeat(t, "forward", 0, vl_bytes_of(x)))
        vl_op_dropped_matmul(k, &layers, low, x, da.empty ? 1 : 0.5f);
    while (trial_repeat(t, "x's gradient", 0, vl_bytes_of(x)))
        vl_op_dropped_matmul_backward(k, &layers, dx, d_low);
    while (trial_repeat(t, "A's gradient", 0, vl_bytes_of(x)))
        vl_op_accumulate_dropped_matmul(k, &layers, da, d_low, x);
    if (!da.empty)
        return;
    trial_objective(t, low, d_low);
    trial_gradient(t, x, dx);
    trial_gradient(t, layers.a, da.tensor);
}

const kernel_case layer_cases[] = {
    {"patches/picture", QUICK, patches, {1, 56, 84, 14, 2, 2}},
    {"patches/odd clip, spare columns", QUICK, patches, {3, 12, 18, 3, 2, 2, 11}},
    {"patches/no merging", FULL, patches, {2, 32, 48, 16, 1, 1}},
    {"rotary/80", QUICK, rotary, {45, 4, 80}},
    {"rotary/128", QUICK, rotary, {300, 3, 128}},
    {"rotary/72", FULL, rotary, {17, 2, 72}},
    {"rotary/6", QUICK, rotary, {13, 5, 6}},
    {"rotary/64 of 256", QUICK, rotary, {21, 3, 256, 64}},
    {"rotary/16 of 20", QUICK, rotary, {9, 2, 20, 16}},
    {"rotary/no rows", QUICK, rotary, {0, 2, 16}},
    {"activate/GELU", QUICK, activate, {33, 72, VL_GELU, 2, true}},
    {"activate/tanh GELU", QUICK, activate, {19, 45, VL_GELU_TANH, 2, true}},
    {"activate/quick GELU", QUICK, activate, {150, 520, VL_QUICK_GELU, 2, true}},
    {"activate/SiLU", FULL, activate, {7, 1031, VL_SILU, 2}},
    {"activate/outliers", FULL, activate, {40, 64, VL_QUICK_GELU, 300}},
    {"activate/outliers, tanh", FULL, activate, {40, 64, VL_GELU_TANH, 300}},
    {"activate/no rows", QUICK, activate, {0, 64, VL_GELU, 2, true}},
    {"swiglu/plain", QUICK, swiglu, {140, 264, NO_OUTPUT}},
    {"swiglu/ragged", QUICK, swiglu, {21, 43, OUTPUT_AGAIN, true}},
    {"swiglu/in place", QUICK, swiglu, {50, 96, OUTPUT_IN_PLACE, true}},
    {"dropped/rank 16", QUICK, dropped_matmuls, {301, 200, 16, 3, true}},
    {"dropped/rank 8, drawn again", QUICK, dropped_matmuls, {45, 72, 8, 2, false, true}},
    {"dropped/rank 64", QUICK, dropped_matmuls, {530, 264, 64, 2, true, true}},
    {"dropped/rank 88, drawn again", QUICK, dropped_matmuls, {70, 136, 88, 4}},
    {"dropped/rank 136", FULL, dropped_matmuls, {33, 456, 136, 1, true}},
    {"dropped/ragged", FULL, dropped_matmuls, {19, 45, 5, 2, true}},
    {"dropped/one row", FULL, dropped_matmuls, {1, 8, 24, 1, true}},
    {"dropped/no rows", FULL, dropped_matmuls, {0, 64, 16, 2, true}},
    {"dropped/2B qkv", LARGE, dropped_matmuls, {5003, 1536, 64, 3, true}},
    {"dropped/2B down", LARGE, dropped_matmuls, {4401, 8960, 16, 1, false, true}},
    {"dropped/8960, rank 64", TIMED, dropped_matmuls, {PACK_TOKENS, 8960, 64, 1, true, true}},
    {"dropped/8960, rank 16", TIMED, dropped_matmuls, {PACK_TOKENS, 8960, 16, 1, true, true}},
    {"dropped/1536, 3 of rank 64", TIMED, dropped_matmuls, {PACK_TOKENS, 1536, 64, 3, true, true}},
    {"dropped/1536, rank 64", TIMED, dropped_matmuls, {PACK_TOKENS, 1536, 64, 1, true, true}},
    {"dropout/first", QUICK, dropout, {35, 1048, 10}},
    {"dropout/added, ragged", QUICK, dropout, {22, 37, 50, true}},
    {"dropout/all", FULL, dropout, {4, 16, 100}},
    {"dropout/share", FULL, dropout_share, {200, 200}},

    {"patches/1288 x 728", TIMED, patches, {1, 728, 1288, 14, 2, 2}},
    {"rotary/tower", TIMED, rotary, {PACK_PATCHES, 32, 80}},
    {"rotary/2B decoder", TIMED, rotary, {PACK_TOKENS, 14, 128}},
    {"activate/tower", TIMED, activate, {PACK_PATCHES, 5120, VL_QUICK_GELU, 2}},
    {"activate/merger", TIMED, activate, {PACK_PATCHES / 4, 5120, VL_GELU, 2}},
    {"swiglu/2B", TIMED, swiglu, {PACK_TOKENS, 8960, OUTPUT_IN_PLACE}},
    {"swiglu/2B, for FP8", TIMED, swiglu, {PACK_TOKENS, 8960, OUTPUT_IN_PLACE, true}},
    {"dropout/2B", TIMED, dropout, {PACK_TOKENS, 8960, 5}},
    {0},
};
