/* Cases for the matmuls. Sizes are rows, columns and depth, then flags. */
#include "tests/kernels/trial.h"

#include <math.h>

enum {
    TRANSPOSE_A = 1 << 0,
    TRANSPOSE_B = 1 << 1,
    BIAS = 1 << 2,
    ADDEND = 1 << 3,
    IN_PLACE = 1 << 4, /* the addend, the sum or the activation */
    SCALED = 1 << 5,
    WIDE_OUT = 1 << 6, /* float32 */
    WIDE_A = 1 << 7,
    WIDE_B = 1 << 8,
    STOCHASTIC = 1 << 9,
    KEEP = 1 << 10,
    PEAK = 1 << 11,
    FP8 = 1 << 12,
    E5M2 = 1 << 13, /* for a, with FP8 */
    LINEAR = TRANSPOSE_B,
};

static vl_tensor operand(trial *t, vl_dtype dtype, int64_t rows, int64_t columns, bool transposed,
                         float spread)
{
    return trial_input(t, dtype, transposed ? columns : rows, transposed ? rows : columns, spread);
}

static vl_tensor in_fp8(trial *t, const vl_kernels *k, vl_tensor x, vl_dtype dtype)
{
    vl_tensor codes = vl_matrix(trial_scratch(t, x.rows * x.columns), dtype, x.rows, x.columns);
    codes.largest = trial_scratch(t, sizeof(float));
    vl_op_to_fp8(k, codes, (vl_tensor){0}, x);
    return codes;
}

/* All but the result. */
static vl_matmul operands(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1], depth = sizes[2], flags = sizes[3];
    vl_matmul p = {.transpose_a = flags & TRANSPOSE_A, .transpose_b = flags & TRANSPOSE_B};
    p.a = operand(t, flags & WIDE_A ? VL_F32 : k->dtype, rows, depth, p.transpose_a, 1);
    p.b = operand(t, flags & WIDE_B ? VL_F32 : k->dtype, depth, columns, p.transpose_b,
                  1 / sqrtf((float)depth + 1));
    p.scale = flags & SCALED ? -0.75f : 0;
    if (flags & BIAS)
        p.bias = trial_input(t, k->dtype, 1, columns, 1);
    if (flags & FP8) {
        trial_limit_layout(t, PADDED);
        p.a = in_fp8(t, k, p.a, flags & E5M2 ? VL_F8_E5M2 : VL_F8_E4M3);
        p.b = in_fp8(t, k, p.b, VL_F8_E4M3);
    }
    return p;
}

static double flops_of(const int64_t *sizes)
{
    return 2 * (double)sizes[0] * (double)sizes[1] * (double)sizes[2];
}

/* The definition, in double, for some of the elements. */
static void check_by_definition(trial *t, const vl_matmul *p, const float *addend, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1], depth = sizes[2];
    const float *a = trial_read(t, p->a), *b = trial_read(t, p->b), *out = trial_read(t, p->out);
    const float *bias = p->bias.data ? trial_read(t, p->bias) : NULL;
    double worst = 0;
    for (int64_t at = 0; at < rows * columns; at += 1 + rows * columns / 997) {
        int64_t row = at / columns, column = at % columns;
        double sum = 0;
        for (int64_t d = 0; d < depth; d++)
            sum += (double)a[p->transpose_a ? d * rows + row : row * depth + d] *
                   b[p->transpose_b ? column * depth + d : d * columns + column];
        sum = sum * (p->scale == 0 ? 1 : p->scale) + (bias ? bias[column] : 0) + (addend ? addend[at] : 0);
        worst = fmax(worst, fabs(sum - out[at]));
    }
    trial_expect(t, worst < 1e-5, "an element is %.2e from the definition", worst);
}

static void matmul(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t flags = sizes[3];
    vl_dtype dtype = flags & WIDE_OUT ? VL_F32 : k->dtype;
    double tolerance = flags & WIDE_OUT ? FLOAT_ERROR : BF16_ERROR;
    vl_matmul p = operands(t, k, sizes);
    if (flags & (ADDEND | IN_PLACE))
        p.addend = trial_input(t, dtype, sizes[0], sizes[1], 1);
    p.out = flags & IN_PLACE ? p.addend : trial_output(t, "out", dtype, sizes[0], sizes[1], tolerance);
    trial_changes(t, "out", p.out, tolerance);
    bool by_definition = !k->is_gpu && !trial_is_timed(t);
    const float *addend = by_definition && p.addend.data ? trial_read(t, p.addend) : NULL;
    while (trial_repeat(t, "", flops_of(sizes), 0))
        vl_op_matmul(k, &p);
    if (by_definition)
        check_by_definition(t, &p, addend, sizes);
}

/* With the same noise on both tables, few roundings fall the other way, except that Hopper's fused kernel
 * rounds the matmul to nearest first. */
static void gradient(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t flags = sizes[3];
    vl_dtype dtype = flags & STOCHASTIC ? VL_BF16 : VL_F32;
    double tolerance = !(flags & STOCHASTIC) ? FLOAT_ERROR : sizes[1] < 256 ? 5e-4 : 1.4 * BF16_ERROR;
    int64_t form = flags & FP8 ? LINEAR | FP8 | E5M2 : TRANSPOSE_A;
    vl_matmul p = operands(t, k, (int64_t[]){sizes[0], sizes[1], sizes[2], form});
    vl_accumulator sum = {.empty = !(flags & IN_PLACE), .rounding_key = flags & STOCHASTIC ? 77 : 0};
    sum.tensor = sum.empty ? trial_output(t, "sum", dtype, sizes[0], sizes[1], tolerance)
                           : trial_input(t, dtype, sizes[0], sizes[1], 1);
    trial_changes(t, "sum", sum.tensor, tolerance);
    vl_accumulator bias = {.empty = sum.empty};
    if (flags & BIAS) {
        bias.tensor = sum.empty ? trial_output(t, "bias", VL_F32, 1, sizes[0], FLOAT_ERROR)
                                : trial_input(t, VL_F32, 1, sizes[0], 1);
        trial_changes(t, "bias", bias.tensor, FLOAT_ERROR);
    }
    while (trial_repeat(t, "", flops_of(sizes), 0))
        if (flags & BIAS)
            vl_op_accumulate_with_bias(k, sum, bias, p.a, p.b);
        else
            vl_op_accumulate_matmul(k, sum, p.a, p.b, flags & SCALED ? 0.5f : 1);
}

/* Matmuls far below a bf16 sum's own steps add up, where rounding to nearest would lose every one. */
static void small_gradients(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t side = sizes[0];
    float *ones = trial_host(t, side * side * 4);
    for (int64_t i = 0; i < side * side; i++)
        ones[i] = 1;
    vl_tensor sum = trial_values(t, VL_BF16, side, side, ones), x = trial_values(t, k->dtype, 4, side, ones);
    trial_changes(t, "sum", sum, EXACT);
    for (uint64_t pass = 1; pass <= 8; pass++)
        vl_op_accumulate_matmul(k, (vl_accumulator){sum, false, pass << 32}, x, x, 0x1p-12f);
    const float *values = trial_read(t, sum);
    double mean = 0;
    for (int64_t i = 0; i < side * side; i++)
        mean += values[i] / (double)(side * side);
    trial_expect(t, fabs(mean - (1 + 0x1p-7)) < 1e-4, "the mean is %.5f, not 1 + 1/128", mean);
}

/* Hopper's FP8 tensor cores cut off what lies far below a sum, so terms of one sign need float32. */
static void steady_gradient(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t side = sizes[0], tokens = sizes[1];
    float *values = trial_host(t, side * tokens * 4);
    for (int64_t i = 0; i < side * tokens; i++)
        values[i] = vl_random_unit(1, (uint64_t)i);
    trial_limit_layout(t, PADDED);
    vl_tensor x = trial_values(t, k->dtype, side, tokens, values);
    vl_tensor sum = trial_output(t, "sum", VL_BF16, side, side, 1.4 * BF16_ERROR);
    vl_op_accumulate_matmul(k, (vl_accumulator){sum, true, 77}, in_fp8(t, k, x, VL_F8_E5M2),
                            in_fp8(t, k, x, VL_F8_E4M3), 1);
}

/* A linear layer's three matmuls belong together. */
static void linear(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_matmul forward = operands(t, k, (int64_t[]){sizes[0], sizes[1], sizes[2], LINEAR | BIAS});
    forward.out = trial_output(t, "out", k->dtype, sizes[0], sizes[1], BF16_ERROR);
    vl_matmul backward = {.a = trial_input(t, k->dtype, sizes[0], sizes[1], 1), .b = forward.b};
    backward.out = trial_output(t, "x's gradient", k->dtype, sizes[0], sizes[2], BF16_ERROR);
    vl_tensor of_weights = trial_output(t, "the weights' gradient", VL_F32, sizes[1], sizes[2], FLOAT_ERROR);
    vl_tensor of_bias = trial_output(t, "the bias's gradient", VL_F32, 1, sizes[1], FLOAT_ERROR);
    vl_op_matmul(k, &forward);
    vl_op_matmul(k, &backward);
    vl_op_accumulate_with_bias(k, (vl_accumulator){of_weights, true}, (vl_accumulator){of_bias, true},
                               backward.a, forward.a);
    trial_objective(t, forward.out, backward.a);
    trial_gradient(t, forward.a, backward.out);
    trial_gradient(t, forward.b, of_weights);
    trial_gradient(t, forward.bias, of_bias);
}

/* The fifth size is the activation, which sees rounded values: two roundings, or three with a gate. */
static void activated(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1], flags = sizes[3];
    vl_matmul p = operands(t, k, sizes);
    vl_tensor result = trial_output(t, "activated", k->dtype, rows,
                                    sizes[4] == VL_SWIGLU ? columns / 2 : columns, 1.4 * BF16_ERROR);
    if (flags & KEEP)
        p.out = trial_output(t, "out", k->dtype, rows, columns, BF16_ERROR);
    else
        p.out = flags & IN_PLACE ? result
                                 : vl_matrix(trial_scratch(t, rows * columns * 4), k->dtype, rows, columns);
    if (flags & PEAK)
        result.largest = trial_output(t, "largest", VL_F32, 1, 1, 4 * BF16_ERROR).data;
    while (trial_repeat(t, "", flops_of(sizes), 0))
        vl_op_matmul_activate(k, &p, (vl_activation)sizes[4], result, flags & KEEP);
}

/* With KEEP, the activation is made again, in the tensor that is free by then. */
static void activated_backward(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1], flags = sizes[3];
    bool gated = sizes[4] == VL_SWIGLU;
    vl_matmul p = operands(t, k, sizes);
    vl_tensor inner = trial_input(t, k->dtype, rows, gated ? 2 * columns : columns, 1), again = {0};
    p.out = (gated && !(flags & KEEP)) || flags & IN_PLACE
                ? vl_matrix(trial_scratch(t, rows * columns * 4), k->dtype, rows, columns)
                : trial_output(t, "", k->dtype, rows, columns, 0);
    if (flags & (ADDEND | IN_PLACE))
        p.addend = trial_input(t, k->dtype, rows, columns, 1);
    if (flags & IN_PLACE)
        p.out = p.addend;
    vl_tensor *gradient = gated ? &inner : &p.out;
    trial_changes(t, "the gradient", *gradient, BF16_ERROR);
    if (flags & KEEP) {
        again = gated ? p.out : inner;
        trial_changes(t, "the activation, again", again, BF16_ERROR);
    }
    if (flags & PEAK) {
        gradient->largest = trial_largest(t, "the largest gradient");
        again.largest = again.data ? trial_largest(t, "the largest activation") : NULL;
    }
    while (trial_repeat(t, "", flops_of(sizes), 0))
        vl_op_matmul_activate_backward(k, &p, (vl_activation)sizes[4], inner, again);
}

/* The last sizes are the head's, and the columns to rotate. Any angles serve, and the matmul is rounded
 * first. */
static void rotated(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_matmul p = operands(t, k, sizes);
    vl_tensor angles = trial_input(t, VL_F32, sizes[0], sizes[4], 0.7f);
    p.out = trial_output(t, "out", k->dtype, sizes[0], sizes[1], 1.4 * BF16_ERROR);
    if (sizes[3] & ADDEND)
        p.addend = trial_input(t, k->dtype, sizes[0], sizes[1], 1);
    while (trial_repeat(t, "", flops_of(sizes), 0))
        vl_op_matmul_rotary(k, &p, angles, sizes[5]);
}

static void two_gradients(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], rank = sizes[1], width = sizes[2], flags = sizes[3];
    vl_dtype dtype = flags & STOCHASTIC ? VL_BF16 : VL_F32;
    vl_matmul p = operands(t, k, sizes);
    p.out = trial_output(t, "out", k->dtype, rows, rank, BF16_ERROR);
    vl_tensor x = trial_input(t, k->dtype, rows, rank, 1);
    vl_accumulator sum = {.empty = !(flags & IN_PLACE), .rounding_key = flags & STOCHASTIC ? 77 : 0};
    sum.tensor =
        sum.empty ? trial_output(t, "sum", dtype, width, rank, 0) : trial_input(t, dtype, width, rank, 1);
    trial_changes(t, "sum", sum.tensor, flags & STOCHASTIC ? BF16_ERROR : FLOAT_ERROR);
    while (trial_repeat(t, "", 0, vl_bytes_of(p.a)))
        vl_op_matmul_and_gradient(k, &p, sum, x);
}

/* The mean result of the calls in which the CUDA table tries each algorithm. Nothing waits in between, and
 * the operations around each matmul overwrite its input and its result: one that started too early would
 * show. */
static void every_algorithm(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1], calls = k->is_gpu && !trial_is_timed(t) ? CONTEST_CALLS : 1;
    vl_matmul p = operands(t, k, sizes);
    vl_tensor given = p.a, mean = trial_output(t, "the mean", VL_F32, rows, columns, BF16_ERROR);
    p.a = vl_matrix(trial_scratch(t, rows * given.columns * 4), k->dtype, rows, given.columns);
    p.out = vl_matrix(trial_scratch(t, rows * columns * 4), k->dtype, rows, columns);
    if (sizes[3] & ADDEND)
        p.addend = trial_input(t, k->dtype, rows, columns, 1);
    while (trial_repeat(t, "", flops_of(sizes), 0))
        for (int call = 0; call < calls; call++) {
            vl_op_add(k, (vl_accumulator){p.a, true}, given, 1);
            vl_op_matmul(k, &p);
            vl_op_add(k, (vl_accumulator){mean, call == 0}, p.out, 1 / (float)calls);
            vl_op_add(k, (vl_accumulator){p.out, true}, p.out, -64);
            vl_op_add(k, (vl_accumulator){p.a, true}, given, -64);
        }
}

/* Long enough for the CUDA table to try its algorithms, on packs of several sizes, and then to choose. */
static void many_packs(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_matmul whole = operands(t, k, sizes);
    whole.out = trial_output(t, "out", k->dtype, sizes[0], sizes[1], BF16_ERROR);
    vl_tensor tops = trial_output(t, "each call's first row", k->dtype, CONTEST_CALLS, sizes[1], BF16_ERROR);
    for (int call = 0; call < tops.rows; call++) {
        vl_matmul p = whole;
        int64_t rows = call == 0 ? sizes[0] : k->is_gpu ? sizes[0] - call : 1;
        p.a = vl_rows(p.a, 0, rows);
        p.out = vl_rows(p.out, 0, rows);
        vl_op_zero(k, vl_rows(p.out, 0, 1));
        vl_op_matmul(k, &p);
        vl_op_add(k, (vl_accumulator){vl_rows(tops, call, 1), true}, vl_rows(p.out, 0, 1), 1);
        trial_read(t, vl_rows(tops, call, 1));
    }
}

const kernel_case matmul_cases[] = {
    {"matmul/plain", QUICK, matmul, {37, 29, 51}},
    {"matmul/linear, bias", QUICK, matmul, {130, 72, 40, LINEAR | BIAS}},
    {"matmul/ragged, bias, addend", QUICK, matmul, {67, 45, 33, LINEAR | BIAS | ADDEND | SCALED}},
    {"matmul/onto itself", QUICK, matmul, {70, 64, 96, LINEAR | IN_PLACE}},
    {"matmul/both transposed", FULL, matmul, {24, 56, 19, TRANSPOSE_A | TRANSPOSE_B | ADDEND}},
    {"matmul/one row", QUICK, matmul, {1, 398, 64, LINEAR | BIAS}},
    {"matmul/one column", FULL, matmul, {90, 1, 64, LINEAR | BIAS | WIDE_OUT}},
    {"matmul/depth one", FULL, matmul, {90, 64, 1}},
    {"matmul/no rows", QUICK, matmul, {0, 16, 16, LINEAR | BIAS}},
    {"matmul/no depth", QUICK, matmul, {9, 21, 0, BIAS | ADDEND}},
    {"matmul/float32 out", QUICK, matmul, {33, 40, 72, LINEAR | BIAS | ADDEND | WIDE_OUT}},
    {"matmul/float32", FULL, matmul, {33, 41, 27, LINEAR | WIDE_A | WIDE_B | WIDE_OUT}},
    {"matmul/float32 to bf16", FULL, matmul, {33, 40, 24, WIDE_A | WIDE_B}},
    {"matmul/two dtypes", QUICK, matmul, {13, 42, 5, WIDE_A | BIAS | SCALED}},
    {"matmul/several tiles", FULL, matmul, {300, 530, 70, LINEAR | BIAS | ADDEND}},
    {"matmul/2B qkv", LARGE, matmul, {1211, 2048, 1536, LINEAR | BIAS}},
    {"matmul/2B down", LARGE, matmul, {777, 1536, 8960, LINEAR | ADDEND}},
    {"matmul/2B tower", LARGE, matmul, {1196, 1280, 1280, LINEAR | BIAS | IN_PLACE}},
    {"matmul/2B adapter", LARGE, matmul, {1501, 16, 8960, LINEAR | SCALED}},
    {"matmul/many packs", LARGE, many_packs, {4090, 2048, 1536, LINEAR | BIAS}},
    {"matmul/every algorithm", LARGE, every_algorithm, {5001, 1288, 1600, LINEAR | BIAS | ADDEND}},
    {"matmul/few rows", QUICK, matmul, {8, 41, 1800, LINEAR | BIAS | ADDEND | SCALED}},
    {"matmul/few rows, two eights", QUICK, matmul, {13, 48, 200, LINEAR | IN_PLACE}},
    {"activated/few rows, gated", QUICK, activated, {9, 80, 328, LINEAR | BIAS, VL_SWIGLU}},
    {"matmul/linear layer", QUICK, linear, {45, 38, 27}},
    {"gradient/first", QUICK, gradient, {40, 24, 77}},
    {"gradient/added", QUICK, gradient, {43, 29, 130, IN_PLACE | SCALED}},
    {"gradient/no rows, first", QUICK, gradient, {24, 19, 0}},
    {"gradient/no rows, first, bf16", QUICK, gradient, {24, 19, 0, STOCHASTIC}},
    {"gradient/no rows, added", QUICK, gradient, {24, 19, 0, IN_PLACE}},
    {"gradient/stochastic", QUICK, gradient, {136, 264, 75, IN_PLACE | STOCHASTIC | SCALED}},
    {"gradient/stochastic, ragged", FULL, gradient, {301, 275, 33, STOCHASTIC}},
    {"gradient/stochastic, narrow", FULL, gradient, {136, 72, 75, IN_PLACE | STOCHASTIC}},
    {"gradient/stochastic, first", FULL, gradient, {392, 648, 200, STOCHASTIC}},
    {"gradient/stochastic, small steps", FULL, small_gradients, {264}},
    {"gradient/stochastic, fp8", QUICK, gradient, {136, 272, 144, IN_PLACE | STOCHASTIC | SCALED | FP8}},
    {"gradient/stochastic, fp8, one sign", LARGE, steady_gradient, {256, 12288}},
    {"gradient/stochastic, fp8, two slabs", LARGE, gradient, {262400, 256, 16, IN_PLACE | STOCHASTIC | FP8}},
    {"gradient/one step, bias", QUICK, gradient, {248, 232, 5, BIAS}},
    {"gradient/pieces, bias", QUICK, gradient, {248, 504, 777, BIAS}},
    {"gradient/pieces, added", QUICK, gradient, {504, 248, 600, IN_PLACE | SCALED}},
    {"gradient/no rows, bias", FULL, gradient, {256, 256, 0, BIAS}},
    {"gradient/stochastic, bias", FULL, gradient, {256, 256, 70, IN_PLACE | STOCHASTIC | BIAS}},
    {"gradient/slices cut again", LARGE, gradient, {5120, 1280, 3001, BIAS}},
    {"gradient/slices, wide", LARGE, gradient, {1144, 4088, 2100, BIAS}},
    {"gradient/slices, added", LARGE, gradient, {1280, 1280, 9000, IN_PLACE | BIAS}},
    {"gradient/many short tiles", LARGE, gradient, {20008, 1024, 70, IN_PLACE | BIAS}},
    {"gradient/7B, stochastic, fp8", LARGE, gradient, {1024, 3584, 4608, IN_PLACE | STOCHASTIC | FP8}},
    {"gradient/2B qkv", LARGE, gradient, {2048, 1536, 1211, IN_PLACE}},
    {"gradient/2B qkv, stochastic", LARGE, gradient, {2048, 1536, 1211, IN_PLACE | STOCHASTIC}},
    {"gradient/stochastic, two slabs", LARGE, gradient, {135000, 248, 9, IN_PLACE | STOCHASTIC}},
    {"gradient/2B adapter", LARGE, gradient, {16, 1536, 6001, IN_PLACE}},
    {"activated/quick GELU", QUICK, activated, {150, 264, 72, LINEAR | BIAS | KEEP | PEAK, VL_QUICK_GELU}},
    {"activated/in place", QUICK, activated, {300, 520, 328, LINEAR | BIAS | IN_PLACE, VL_QUICK_GELU}},
    {"activated/half of a last step", FULL, activated, {130, 256, 96, LINEAR | KEEP, VL_SILU}},
    {"activated/tanh GELU", FULL, activated, {260, 256, 64, LINEAR | SCALED, VL_GELU_TANH}},
    {"activated/GELU, ragged", FULL, activated, {31, 45, 23, LINEAR | BIAS | KEEP, VL_GELU}},
    {"activated/gated", QUICK, activated, {270, 400, 136, LINEAR | KEEP | BIAS | PEAK, VL_SWIGLU}},
    {"activated/gated, not kept", QUICK, activated, {129, 256, 64, LINEAR, VL_SWIGLU}},
    {"activated/gated, ragged", FULL, activated, {19, 54, 21, LINEAR | KEEP, VL_SWIGLU}},
    {"activated/2B tower", LARGE, activated, {2392, 5120, 1280, LINEAR | BIAS | IN_PLACE, VL_QUICK_GELU}},
    {"activated/2B decoder", LARGE, activated, {601, 17920, 1536, LINEAR | KEEP, VL_SWIGLU}},
    {"activated/many short tiles", LARGE, activated, {5003, 2056, 40, LINEAR | BIAS | KEEP, VL_SILU}},
    {"activated/fp8", QUICK, activated, {200, 272, 144, LINEAR | FP8 | BIAS | PEAK, VL_QUICK_GELU}},
    {"activated/fp8, 2B decoder", LARGE, activated, {300, 17920, 1536, LINEAR | FP8 | KEEP, VL_SWIGLU}},
    {"activated back/gated", QUICK, activated_backward, {270, 328, 136, KEEP | PEAK, VL_SWIGLU}},
    {"activated back/gated, once", FULL, activated_backward, {128, 400, 72, 0, VL_SWIGLU}},
    {"activated back/quick GELU", QUICK, activated_backward, {131, 520, 200, KEEP | PEAK, VL_QUICK_GELU}},
    {"activated back/GELU, once", QUICK, activated_backward, {131, 520, 200, PEAK, VL_GELU_TANH}},
    {"activated back/fp8, gated, once",
     QUICK,
     activated_backward,
     {140, 272, 160, LINEAR | FP8 | E5M2 | PEAK, VL_SWIGLU}},
    {"activated back/fp8, once",
     FULL,
     activated_backward,
     {140, 272, 160, LINEAR | FP8 | E5M2 | PEAK, VL_QUICK_GELU}},
    {"activated back/gated, addend", QUICK, activated_backward, {140, 328, 72, ADDEND, VL_SWIGLU}},
    {"activated back/gated, in place", QUICK, activated_backward, {270, 264, 72, IN_PLACE | KEEP, VL_SWIGLU}},
    {"activated back/few rows, addend", QUICK, activated_backward, {3, 264, 72, ADDEND, VL_SWIGLU}},
    {"activated back/GELU, in place", FULL, activated_backward, {131, 520, 200, IN_PLACE, VL_GELU_TANH}},
    {"activated back/ragged", FULL, activated_backward, {21, 37, 19, SCALED, VL_GELU}},
    {"activated back/fp8", QUICK, activated_backward, {140, 272, 160, LINEAR | FP8 | E5M2 | KEEP, VL_SWIGLU}},
    {"activated back/2B decoder", LARGE, activated_backward, {1100, 8960, 1536, KEEP, VL_SWIGLU}},
    /* More tiles than a card has clusters: the finishing warps take all but a cluster's last. */
    {"many tiles/scaled", QUICK, activated, {900, 5128, 40, LINEAR | SCALED | PEAK, VL_GELU_TANH}},
    {"many tiles/gated", FULL, activated, {900, 8976, 72, LINEAR | BIAS | KEEP | PEAK, VL_SWIGLU}},
    {"many tiles/fp8", FULL, activated, {900, 8976, 144, LINEAR | FP8 | BIAS | PEAK, VL_QUICK_GELU}},
    {"many tiles/back, gated", QUICK, activated_backward, {900, 5128, 72, PEAK, VL_SWIGLU}},
    {"many tiles/back, GELU", FULL, activated_backward, {4100, 2056, 72, PEAK, VL_QUICK_GELU}},
    {"many tiles/back, again", FULL, activated_backward, {900, 8968, 72, KEEP | PEAK, VL_QUICK_GELU}},
    {"many tiles/back, gated, addend", FULL, activated_backward, {900, 8968, 72, ADDEND, VL_SWIGLU}},
    {"many tiles/back, GELU, addend", FULL, activated_backward, {900, 8968, 72, ADDEND, VL_GELU_TANH}},
    {"many tiles/back, again, addend", FULL, activated_backward, {900, 8968, 72, IN_PLACE | KEEP, VL_SWIGLU}},
    {"many tiles/back, fp8",
     FULL,
     activated_backward,
     {900, 8976, 144, LINEAR | FP8 | E5M2 | PEAK, VL_SWIGLU}},
    {"many tiles/back, fp8, GELU",
     FULL,
     activated_backward,
     {900, 5136, 144, LINEAR | FP8 | E5M2, VL_QUICK_GELU}},
    {"many tiles/back, fp8, again",
     FULL,
     activated_backward,
     {900, 5136, 144, LINEAR | FP8 | E5M2 | KEEP | PEAK, VL_SWIGLU}},
    {"many tiles/high bands", LARGE, activated, {2700, 1600, 4400, LINEAR | BIAS, VL_SILU}},
    {"many tiles/rotated", FULL, rotated, {3300, 3840, 72, LINEAR | BIAS, 80, 2560}},
    {"many tiles/bf16 gradient", FULL, gradient, {904, 8968, 70, IN_PLACE | STOCHASTIC}},
    {"rotated/heads of 80", QUICK, rotated, {150, 720, 72, LINEAR | BIAS, 80, 480}},
    {"rotated/heads of 128", QUICK, rotated, {270, 640, 136, LINEAR | BIAS, 128, 512}},
    {"rotated/heads of 64", FULL, rotated, {129, 576, 64, LINEAR | SCALED, 64, 576}},
    {"rotated/heads of 16", FULL, rotated, {129, 272, 64, LINEAR | BIAS, 16, 48}},
    {"rotated/heads of 144", FULL, rotated, {129, 432, 64, LINEAR | BIAS, 144, 288}},
    {"rotated/heads of 256", FULL, rotated, {129, 768, 64, LINEAR, 256, 512}},
    {"rotated/heads of 72", FULL, rotated, {129, 432, 64, LINEAR | BIAS, 72, 288}},
    {"rotated/ragged, addend", FULL, rotated, {19, 30, 21, LINEAR | ADDEND, 10, 20}},
    {"rotated/2B tower", LARGE, rotated, {2392, 3840, 1280, LINEAR | BIAS, 80, 2560}},
    {"rotated/2B decoder", LARGE, rotated, {3500, 2048, 1552, LINEAR | BIAS, 128, 1792}},
    {"thin/rank 16", QUICK, two_gradients, {301, 16, 584, IN_PLACE | SCALED}},
    {"thin/rank 8, first", QUICK, two_gradients, {45, 8, 552}},
    {"thin/one row", FULL, two_gradients, {1, 16, 512, IN_PLACE}},
    {"thin/no rows, first", FULL, two_gradients, {0, 16, 512}},
    {"thin/stochastic", FULL, two_gradients, {530, 16, 520, IN_PLACE | STOCHASTIC}},
    {"thin/rank 24", FULL, two_gradients, {70, 24, 520, IN_PLACE}},
    {"thin/rank 64", QUICK, two_gradients, {301, 64, 712, IN_PLACE | SCALED}},
    {"thin/rank 40, first", QUICK, two_gradients, {129, 40, 568}},
    {"thin/rank 24, uneven blocks", QUICK, two_gradients, {8500, 24, 896, IN_PLACE}},
    {"thin/rank 64, one row", FULL, two_gradients, {1, 64, 512, IN_PLACE}},
    {"thin/rank 64, no rows, first", FULL, two_gradients, {0, 64, 512}},
    {"thin/rank 64, narrow", FULL, two_gradients, {130, 64, 256, IN_PLACE}},
    {"thin/rank 72", FULL, two_gradients, {70, 72, 520, IN_PLACE}},
    {"thin/narrow", FULL, two_gradients, {130, 16, 8, IN_PLACE}},
    {"thin/2B gate", LARGE, two_gradients, {4001, 16, 8960, IN_PLACE | SCALED}},
    {"thin/2B gate, rank 64", LARGE, two_gradients, {4001, 64, 8960, SCALED}},

    {"rotated/tower", TIMED, rotated, {PACK_PATCHES, 3840, 1280, LINEAR | BIAS, 80, 2560}},
    {"rotated/tower, 2 pictures", TIMED, rotated, {PACK_PATCHES / 4, 3840, 1280, LINEAR | BIAS, 80, 2560}},
    {"rotated/2B", TIMED, rotated, {PACK_TOKENS, 2048, 1536, LINEAR | BIAS, 128, 1792}},
    {"rotated/3B", TIMED, rotated, {PACK_TOKENS / 2, 2560, 2048, LINEAR | BIAS, 128, 2304}},
    {"rotated/7B", TIMED, rotated, {PACK_TOKENS / 4, 4608, 3584, LINEAR | BIAS, 128, 4096}},
    {"thin/8960", TIMED, two_gradients, {PACK_TOKENS, 16, 8960, IN_PLACE}},
    {"thin/8960, ample pack", TIMED, two_gradients, {2 * PACK_TOKENS, 16, 8960, IN_PLACE}},
    {"thin/8960, rank 64", TIMED, two_gradients, {PACK_TOKENS, 64, 8960, IN_PLACE}},
    {"thin/1536, rank 64", TIMED, two_gradients, {PACK_TOKENS, 64, 1536, IN_PLACE}},
    {"thin/1536, small step", TIMED, two_gradients, {2304, 16, 1536, IN_PLACE}},
    {"thin/1536", TIMED, two_gradients, {PACK_TOKENS, 16, 1536, IN_PLACE}},
    {"matmul/among short kernels", TIMED, every_algorithm, {PACK_TOKENS / 4, 1536, 1536, LINEAR}},
    {"matmul/3B tower out", TIMED, matmul, {PACK_PATCHES / 2, 1280, 1280, LINEAR | BIAS | IN_PLACE}},
    {"matmul/3B out", TIMED, matmul, {PACK_TOKENS / 2, 2048, 2048, LINEAR | ADDEND}},
    {"matmul/3B qkv, back", TIMED, matmul, {PACK_TOKENS / 2, 2048, 2560}},
    {"matmul/7B out", TIMED, matmul, {PACK_TOKENS / 4, 3584, 3584, LINEAR | ADDEND}},
    {"matmul/7B qkv, back", TIMED, matmul, {PACK_TOKENS / 4, 3584, 4608}},
    {"matmul/7B gate and up, back", TIMED, matmul, {PACK_TOKENS / 4, 3584, 37888}},
    {"gradient/3B out", TIMED, gradient, {2048, 2048, PACK_TOKENS / 2, IN_PLACE}},
    {"gradient/3B down", TIMED, gradient, {2048, 11008, PACK_TOKENS / 2, IN_PLACE}},
    {"matmul/tower qkv", TIMED, matmul, {PACK_PATCHES, 3840, 1280, LINEAR | BIAS}},
    {"matmul/tower out", TIMED, matmul, {PACK_PATCHES, 1280, 1280, LINEAR | BIAS | ADDEND}},
    {"matmul/tower up", TIMED, matmul, {PACK_PATCHES, 5120, 1280, LINEAR | BIAS}},
    {"matmul/tower down", TIMED, matmul, {PACK_PATCHES, 1280, 5120, LINEAR | BIAS | ADDEND}},
    {"matmul/2B qkv", TIMED, matmul, {PACK_TOKENS, 2048, 1536, LINEAR | BIAS}},
    {"matmul/2B gate and up", TIMED, matmul, {PACK_TOKENS, 17920, 1536, LINEAR}},
    {"matmul/2B down", TIMED, matmul, {PACK_TOKENS, 1536, 8960, LINEAR | ADDEND}},
    {"matmul/2B gate and up, back", TIMED, matmul, {PACK_TOKENS, 1536, 17920}},
    {"matmul/2B down, back", TIMED, matmul, {PACK_TOKENS, 8960, 1536}},
    {"matmul/decoding one, 2B head", TIMED, matmul, {1, 151936, 1536, LINEAR}},
    {"matmul/decoding 16, 7B down", TIMED, matmul, {16, 3584, 18944, LINEAR | ADDEND}},
    {"matmul/decoding 32, 7B down", TIMED, matmul, {32, 3584, 18944, LINEAR | ADDEND}},
    {"matmul/adapter, in", TIMED, matmul, {PACK_TOKENS, 16, 8960, LINEAR}},
    {"matmul/adapter, back", TIMED, matmul, {PACK_TOKENS, 32, 17920}},
    {"matmul/adapter, narrow", TIMED, matmul, {PACK_TOKENS, 48, 1536, LINEAR}},
    {"gradient/adapter A", TIMED, gradient, {16, 8960, PACK_TOKENS, IN_PLACE}},
    {"gradient/adapter B", TIMED, gradient, {8960, 16, PACK_TOKENS, IN_PLACE}},
    {"gradient/adapter, narrow", TIMED, gradient, {48, 1536, PACK_TOKENS, IN_PLACE}},
    {"gradient/tower qkv", TIMED, gradient, {3840, 1280, PACK_PATCHES / 2, IN_PLACE | BIAS}},
    {"gradient/tower out", TIMED, gradient, {1280, 1280, PACK_PATCHES / 2, IN_PLACE | BIAS}},
    {"gradient/tower up", TIMED, gradient, {5120, 1280, PACK_PATCHES / 2, IN_PLACE | BIAS}},
    {"gradient/tower down", TIMED, gradient, {1280, 5120, PACK_PATCHES / 2, IN_PLACE | BIAS}},
    {"gradient/2B qkv", TIMED, gradient, {2048, 1536, PACK_TOKENS, IN_PLACE}},
    {"gradient/2B gate and up", TIMED, gradient, {17920, 1536, PACK_TOKENS, IN_PLACE}},
    {"gradient/2B down", TIMED, gradient, {1536, 8960, PACK_TOKENS, IN_PLACE}},
    {"gradient/7B gate and up", TIMED, gradient, {37888, 3584, PACK_TOKENS / 4, IN_PLACE}},
    {"gradient/7B gate and up, stochastic",
     TIMED,
     gradient,
     {37888, 3584, PACK_TOKENS / 4, IN_PLACE | STOCHASTIC}},
    {"activated/tower up",
     TIMED,
     activated,
     {PACK_PATCHES, 5120, 1280, LINEAR | BIAS | IN_PLACE, VL_QUICK_GELU}},
    {"activated/tower up, kept",
     TIMED,
     activated,
     {PACK_PATCHES, 5120, 1280, LINEAR | BIAS | KEEP, VL_QUICK_GELU}},
    {"activated/2B gate and up, kept",
     TIMED,
     activated,
     {PACK_TOKENS, 17920, 1536, LINEAR | KEEP, VL_SWIGLU}},
    {"activated/7B gate and up, kept",
     TIMED,
     activated,
     {PACK_TOKENS / 2, 37888, 3584, LINEAR | KEEP, VL_SWIGLU}},
    {"activated/fp8, tower up",
     TIMED,
     activated,
     {PACK_PATCHES, 5120, 1280, LINEAR | FP8 | BIAS | IN_PLACE | PEAK, VL_QUICK_GELU}},
    {"activated/fp8, 2B gate and up, kept",
     TIMED,
     activated,
     {PACK_TOKENS, 17920, 1536, LINEAR | FP8 | KEEP | PEAK, VL_SWIGLU}},
    {"activated back/tower", TIMED, activated_backward, {PACK_PATCHES, 5120, 1280, 0, VL_QUICK_GELU}},
    {"activated back/2B", TIMED, activated_backward, {PACK_TOKENS, 8960, 1536, 0, VL_SWIGLU}},
    {"activated back/2B, addend", TIMED, activated_backward, {PACK_TOKENS, 8960, 1536, ADDEND, VL_SWIGLU}},
    {"activated back/2B, again", TIMED, activated_backward, {PACK_TOKENS, 8960, 1536, KEEP, VL_SWIGLU}},
    {"activated back/7B", TIMED, activated_backward, {PACK_TOKENS / 2, 18944, 3584, 0, VL_SWIGLU}},
    {"activated back/fp8, tower",
     TIMED,
     activated_backward,
     {PACK_PATCHES, 5120, 1280, LINEAR | FP8 | E5M2, VL_QUICK_GELU}},
    {"activated back/fp8, 2B",
     TIMED,
     activated_backward,
     {PACK_TOKENS, 8960, 1536, LINEAR | FP8 | E5M2, VL_SWIGLU}},
    {0},
};
