/* Cases for quantised weights and FP8. test_codes.py compares the codes with bitsandbytes' and PyTorch's. */
#include "tests/kernels/trial.h"

#include <math.h>

static double relative_error(const float *found, const float *wanted, int64_t count)
{
    double error = 0, size = 1e-60;
    for (int64_t i = 0; i < count; i++) {
        error += ((double)found[i] - wanted[i]) * ((double)found[i] - wanted[i]);
        size += (double)wanted[i] * wanted[i];
    }
    return sqrt(error / size);
}

/* rows, columns, the kind, nested, whether all are zero */
static void quantise(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    static const double most_error[] = {[VL_NF4] = 0.10, [VL_FP4] = 0.13, [VL_INT8] = 0.008};
    vl_quantised matrix = {(vl_quantisation)sizes[2], sizes[3], sizes[0], sizes[1]};
    matrix.data = trial_scratch(t, vl_quantised_bytes(&matrix));
    vl_tensor weights = trial_input(t, VL_BF16, sizes[0], sizes[1], sizes[4] ? 0 : 0.02f);
    vl_tensor out = trial_output(t, "out", k->dtype, sizes[0], sizes[1], EXACT);
    double bytes = vl_bytes_of(out) + (double)vl_quantised_bytes(&matrix);
    while (trial_repeat(t, "quantise", 0, bytes))
        vl_op_quantise(k, &matrix, weights);
    while (trial_repeat(t, "dequantise", 0, bytes))
        vl_op_dequantise(k, out, &matrix, (vl_submatrix){0, sizes[1]});
    if (trial_is_timed(t))
        return;
    double error = relative_error(trial_read(t, out), trial_read(t, weights), sizes[0] * sizes[1]);
    trial_expect(t, error < most_error[matrix.kind], "the weights came back %.3f away", error);
}

/* rows, columns, the kind; and the part's first element, stride, rows and columns */
static void dequantise_part(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_quantised matrix = {(vl_quantisation)sizes[2], true, sizes[0], sizes[1]};
    matrix.data = trial_scratch(t, vl_quantised_bytes(&matrix));
    vl_submatrix part = {sizes[3], sizes[4]};
    vl_tensor whole = trial_output(t, "whole", k->dtype, sizes[0], sizes[1], EXACT);
    vl_tensor out = trial_output(t, "out", k->dtype, sizes[5], sizes[6], EXACT);
    vl_op_quantise(k, &matrix, trial_input(t, VL_BF16, sizes[0], sizes[1], 0.02f));
    vl_op_dequantise(k, whole, &matrix, (vl_submatrix){0, sizes[1]});
    vl_op_dequantise(k, out, &matrix, part);
    const float *found = trial_read(t, out), *wanted = trial_read(t, whole) + part.first;
    for (int64_t row = 0; row < out.rows; row++)
        trial_expect(t,
                     relative_error(found + row * out.columns, wanted + row * part.stride, out.columns) == 0,
                     "row %d is not the whole matrix's", (int)row);
}

enum { PLAIN = 1 << 0, TRANSPOSED = 1 << 1, KNOWN = 1 << 2, E5M2 = 1 << 3, ZEROS = 1 << 4, BIAS = 1 << 5 };

/* A little too low, as from an operation whose result was then rounded up. */
static float *largest_before_rounding(trial *t, vl_tensor x)
{
    const float *values = trial_read(t, x);
    float largest = 0;
    for (int64_t i = 0; i < x.rows * x.columns; i++)
        largest = fmaxf(largest, fabsf(values[i]));
    return trial_upload(t, &(float){0.996f * largest}, sizeof(float));
}

/* rows, columns, flags */
static void to_fp8(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t flags = sizes[2];
    vl_dtype dtype = flags & E5M2 ? VL_F8_E5M2 : VL_F8_E4M3;
    vl_tensor x = trial_input(t, k->dtype, sizes[0], sizes[1], flags & ZEROS ? 0 : 3), out = {0},
              transposed = {0};
    if (flags & KNOWN)
        x.largest = largest_before_rounding(t, x);
    if (flags & PLAIN)
        out = trial_output(t, "codes", dtype, sizes[0], sizes[1], EXACT);
    if (flags & TRANSPOSED)
        transposed = trial_output(t, "transposed codes", dtype, sizes[1], vl_round_up(sizes[0], 16), EXACT);
    out.largest = transposed.largest = trial_output(t, "largest", VL_F32, 1, 1, EXACT).data;
    while (trial_repeat(
        t, "", 0, (flags & KNOWN ? 1 : 2) * vl_bytes_of(x) + vl_bytes_of(out) + vl_bytes_of(transposed)))
        vl_op_to_fp8(k, out, transposed, x);
}

typedef struct {
    vl_tensor original, plain, transposed;
} fp8_operand;

static fp8_operand make_operand(trial *t, const vl_kernels *k, vl_dtype dtype, int64_t rows, int64_t columns,
                                float spread)
{
    int64_t padded = vl_round_up(rows, 16);
    fp8_operand x = {trial_input(t, k->dtype, rows, columns, spread)};
    x.plain = vl_matrix(trial_scratch(t, rows * columns), dtype, rows, columns);
    x.transposed = vl_matrix(trial_scratch(t, columns * padded), dtype, columns, padded);
    x.plain.largest = x.transposed.largest = trial_scratch(t, sizeof(float));
    vl_op_to_fp8(k, x.plain, x.transposed, x.original);
    return x;
}

static void expect_near(trial *t, const vl_kernels *k, vl_tensor found, vl_matmul exact, double most_error)
{
    exact.out =
        vl_matrix(trial_scratch(t, found.rows * found.columns * 4), k->dtype, found.rows, found.columns);
    vl_op_matmul(k, &exact);
    double error = relative_error(trial_read(t, found), trial_read(t, exact.out), found.rows * found.columns);
    trial_expect(t, error < most_error, "an FP8 matmul is %.3f from the exact one", error);
}

/* rows, outputs, inputs, flags. Hopper's FP8 tensor cores keep about 14 bits of a partial sum. */
static void fp8_linear(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], outputs = sizes[1], inputs = sizes[2];
    double flops = 2 * (double)rows * (double)outputs * (double)inputs;
    trial_limit_layout(t, PADDED);
    fp8_operand x = make_operand(t, k, VL_F8_E4M3, rows, inputs, 1);
    fp8_operand weights = make_operand(t, k, VL_F8_E4M3, outputs, inputs, 0.02f);
    fp8_operand gradient =
        make_operand(t, k, sizes[3] & E5M2 ? VL_F8_E5M2 : VL_F8_E4M3, rows, outputs, 1e-6f);
    vl_matmul forward = {trial_output(t, "out", k->dtype, rows, outputs, BF16_ERROR), x.plain, weights.plain,
                         false, true};
    if (sizes[3] & BIAS) {
        forward.bias = trial_input(t, k->dtype, 1, outputs, 0.1f);
        forward.addend = trial_input(t, k->dtype, rows, outputs, 0.1f);
    }
    vl_matmul backward = {trial_output(t, "x's gradient", k->dtype, rows, inputs, BF16_ERROR), gradient.plain,
                          weights.transposed, false, true};
    vl_tensor sum = trial_output(t, "the weights' gradient", VL_F32, outputs, inputs, 5e-4);
    vl_op_accumulate_matmul(k, (vl_accumulator){sum, true}, gradient.transposed, x.transposed, 0.25f);
    while (trial_repeat(t, "forward", flops, 0))
        vl_op_matmul(k, &forward);
    while (trial_repeat(t, "backward", flops, 0))
        vl_op_matmul(k, &backward);
    while (trial_repeat(t, "gradient", flops, 0))
        vl_op_accumulate_matmul(k, (vl_accumulator){sum}, gradient.transposed, x.transposed, 0.75f);
    if (trial_is_timed(t))
        return;
    forward.a = x.original;
    forward.b = weights.original;
    expect_near(t, k, forward.out, forward, 0.04);
    expect_near(t, k, backward.out, (vl_matmul){.a = gradient.original, .b = weights.original}, 0.065);
    expect_near(t, k, sum, (vl_matmul){.a = gradient.original, .b = x.original, .transpose_a = true}, 0.065);
}

const kernel_case coding_cases[] = {
    {"quantise/nf4", QUICK, quantise, {48, 136, VL_NF4}},
    {"quantise/nf4, nested", QUICK, quantise, {130, 264, VL_NF4, true}},
    {"quantise/nf4, nested, ragged", QUICK, quantise, {37, 51, VL_NF4, true}},
    {"quantise/fp4, nested", FULL, quantise, {70, 256, VL_FP4, true}},
    {"quantise/fp4, ragged", QUICK, quantise, {33, 7, VL_FP4}},
    {"quantise/int8", QUICK, quantise, {20, 1096, VL_INT8}},
    {"quantise/int8, ragged", QUICK, quantise, {19, 45, VL_INT8, true}},
    {"quantise/nf4, some columns", QUICK, dequantise_part, {130, 264, VL_NF4, 200, 264, 130, 64}},
    {"quantise/nf4, a ragged part", QUICK, dequantise_part, {37, 51, VL_NF4, 109, 51, 30, 40}},
    {"quantise/int8, rows of each group", QUICK, dequantise_part, {60, 72, VL_INT8, 360, 1440, 3, 720}},
    {"quantise/int8, a ragged part", QUICK, dequantise_part, {60, 45, VL_INT8, 360, 1080, 2, 720}},
    {"quantise/zeros", FULL, quantise, {8, 64, VL_NF4, true, true}},
    {"quantise/int8 zeros", FULL, quantise, {8, 64, VL_INT8, false, true}},
    {"fp8/both", QUICK, to_fp8, {300, 136, PLAIN | TRANSPOSED}},
    {"fp8/ragged, e5m2", QUICK, to_fp8, {37, 51, PLAIN | TRANSPOSED | E5M2}},
    {"fp8/known largest", QUICK, to_fp8, {64, 80, PLAIN | KNOWN}},
    {"fp8/transposed alone", FULL, to_fp8, {21, 64, TRANSPOSED | KNOWN | E5M2}},
    {"fp8/zeros", FULL, to_fp8, {16, 16, PLAIN | TRANSPOSED | ZEROS}},
    {"fp8/no rows", QUICK, to_fp8, {0, 16, PLAIN | TRANSPOSED}},
    {"fp8/linear", QUICK, fp8_linear, {75, 96, 64, BIAS}},
    {"fp8/linear, e5m2", FULL, fp8_linear, {130, 48, 112, E5M2}},
    {"fp8/linear, no rows", FULL, fp8_linear, {0, 48, 32}},
    {"fp8/linear, 2B qkv", LARGE, fp8_linear, {701, 2048, 1536, BIAS}},

    {"quantise/7B down, nf4, nested", TIMED, quantise, {3584, 18944, VL_NF4, true}},
    {"quantise/7B down, int8", TIMED, quantise, {3584, 18944, VL_INT8}},
    {"fp8/tower hidden", TIMED, to_fp8, {PACK_PATCHES, 5120, PLAIN | KNOWN}},
    {"fp8/tower attention, measured", TIMED, to_fp8, {PACK_PATCHES, 1280, PLAIN}},
    {"fp8/2B gate and up, both", TIMED, to_fp8, {PACK_TOKENS, 17920, PLAIN | TRANSPOSED | KNOWN}},
    {"fp8/linear, tower up", TIMED, fp8_linear, {PACK_PATCHES, 5120, 1280}},
    {"fp8/linear, 2B gate and up", TIMED, fp8_linear, {PACK_TOKENS, 17920, 1536}},
    {"fp8/linear, 2B down", TIMED, fp8_linear, {PACK_TOKENS, 1536, 8960, BIAS}},
    {0},
};
