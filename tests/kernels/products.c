/* Cases for the products. Sizes are rows, columns and depth, then flags. */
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
    GATED = 1 << 10,
    KEEP = 1 << 11,
    PEAK = 1 << 12,
    FP8 = 1 << 13,
    E5M2 = 1 << 14, /* for a, with FP8 */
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
    k->to_fp8(k, codes, (vl_tensor){0}, x);
    return codes;
}

/* All but the result. */
static vl_product operands(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1], depth = sizes[2], flags = sizes[3];
    vl_product p = {.transpose_a = flags & TRANSPOSE_A, .transpose_b = flags & TRANSPOSE_B};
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
static void check_by_definition(trial *t, const vl_product *p, const float *addend, const int64_t *sizes)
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

static void product(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t flags = sizes[3];
    vl_dtype dtype = flags & WIDE_OUT ? VL_F32 : k->dtype;
    double tolerance = flags & WIDE_OUT ? FLOAT_ERROR : BF16_ERROR;
    vl_product p = operands(t, k, sizes);
    if (flags & (ADDEND | IN_PLACE))
        p.addend = trial_input(t, dtype, sizes[0], sizes[1], 1);
    p.out = flags & IN_PLACE ? p.addend : trial_output(t, "out", dtype, sizes[0], sizes[1], tolerance);
    trial_changes(t, "out", p.out, tolerance);
    bool by_definition = !k->is_gpu && !trial_is_timed(t);
    const float *addend = by_definition && p.addend.data ? trial_read(t, p.addend) : NULL;
    while (trial_repeat(t, "", flops_of(sizes), 0))
        k->product(k, &p);
    if (by_definition)
        check_by_definition(t, &p, addend, sizes);
}

/* With the same noise on both tables, few roundings fall the other way, except that Hopper's fused kernel
 * rounds the product to nearest first. */
static void gradient(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t flags = sizes[3];
    vl_dtype dtype = flags & STOCHASTIC ? VL_BF16 : VL_F32;
    double tolerance = !(flags & STOCHASTIC) ? FLOAT_ERROR : sizes[1] < 256 ? 5e-4 : 1.4 * BF16_ERROR;
    vl_product p = operands(t, k, (int64_t[]){sizes[0], sizes[1], sizes[2], TRANSPOSE_A});
    vl_accumulator sum = {.empty = !(flags & IN_PLACE), .rounding_key = flags & STOCHASTIC ? 77 : 0};
    sum.tensor = sum.empty ? trial_output(t, "sum", dtype, sizes[0], sizes[1], tolerance)
                           : trial_input(t, dtype, sizes[0], sizes[1], 1);
    trial_changes(t, "sum", sum.tensor, tolerance);
    while (trial_repeat(t, "", flops_of(sizes), 0))
        k->accumulate_product(k, sum, p.a, p.b, flags & SCALED ? 0.5f : 1);
}

/* Products far below a bf16 sum's own steps add up, where rounding to nearest would lose every one. */
static void small_gradients(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t side = sizes[0];
    float *ones = trial_host(t, side * side * 4);
    for (int64_t i = 0; i < side * side; i++)
        ones[i] = 1;
    vl_tensor sum = trial_values(t, VL_BF16, side, side, ones), x = trial_values(t, k->dtype, 4, side, ones);
    trial_changes(t, "sum", sum, EXACT);
    for (uint64_t pass = 1; pass <= 8; pass++)
        k->accumulate_product(k, (vl_accumulator){sum, false, pass << 32}, x, x, 0x1p-12f);
    const float *values = trial_read(t, sum);
    double mean = 0;
    for (int64_t i = 0; i < side * side; i++)
        mean += values[i] / (double)(side * side);
    trial_expect(t, fabs(mean - (1 + 0x1p-7)) < 1e-4, "the mean is %.5f, not 1 + 1/128", mean);
}

/* A linear layer's three products belong together. */
static void linear(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_product forward = operands(t, k, (int64_t[]){sizes[0], sizes[1], sizes[2], LINEAR | BIAS});
    forward.out = trial_output(t, "out", k->dtype, sizes[0], sizes[1], BF16_ERROR);
    vl_product backward = {.a = trial_input(t, k->dtype, sizes[0], sizes[1], 1), .b = forward.b};
    backward.out = trial_output(t, "x's gradient", k->dtype, sizes[0], sizes[2], BF16_ERROR);
    vl_tensor of_weights = trial_output(t, "the weights' gradient", VL_F32, sizes[1], sizes[2], FLOAT_ERROR);
    vl_tensor of_bias = trial_output(t, "the bias's gradient", VL_F32, 1, sizes[1], FLOAT_ERROR);
    k->product(k, &forward);
    k->product(k, &backward);
    k->accumulate_product(k, (vl_accumulator){of_weights, true}, backward.a, forward.a, 1);
    k->sum_rows(k, (vl_accumulator){of_bias, true}, backward.a);
    trial_objective(t, forward.out, backward.a);
    trial_gradient(t, forward.a, backward.out);
    trial_gradient(t, forward.b, of_weights);
    trial_gradient(t, forward.bias, of_bias);
}

/* The fifth size is the activation, which sees rounded values: two roundings, or three with a gate. */
static void activated(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1], flags = sizes[3];
    vl_product p = operands(t, k, sizes);
    vl_tensor result =
        trial_output(t, "activated", k->dtype, rows, flags & GATED ? columns / 2 : columns, 1.4 * BF16_ERROR);
    if (flags & KEEP)
        p.out = trial_output(t, "out", k->dtype, rows, columns, BF16_ERROR);
    else
        p.out = flags & IN_PLACE ? result
                                 : vl_matrix(trial_scratch(t, rows * columns * 4), k->dtype, rows, columns);
    if (flags & PEAK)
        result.largest = trial_output(t, "largest", VL_F32, 1, 1, 4 * BF16_ERROR).data;
    while (trial_repeat(t, "", flops_of(sizes), 0))
        k->product_activate(k, &p, (vl_activation)sizes[4], result, flags & KEEP);
}

/* With KEEP, the activation is made again, in the tensor that is free by then. */
static void activated_backward(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1], flags = sizes[3];
    bool gated = flags & GATED;
    vl_product p = operands(t, k, sizes);
    vl_tensor inner = trial_input(t, k->dtype, rows, gated ? 2 * columns : columns, 1), again = {0};
    p.out = gated && !(flags & KEEP)
                ? vl_matrix(trial_scratch(t, rows * columns * 4), k->dtype, rows, columns)
                : trial_output(t, "", k->dtype, rows, columns, 0);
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
        k->product_activate_backward(k, &p, (vl_activation)sizes[4], inner, again);
}

/* The last sizes are the head's, and the columns that turn. Any angles serve, and the product is rounded
 * before it turns. */
static void turned(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_product p = operands(t, k, sizes);
    vl_tensor angles = trial_input(t, VL_F32, sizes[0], sizes[4], 0.7f);
    p.out = trial_output(t, "out", k->dtype, sizes[0], sizes[1], 1.4 * BF16_ERROR);
    if (sizes[3] & ADDEND)
        p.addend = trial_input(t, k->dtype, sizes[0], sizes[1], 1);
    while (trial_repeat(t, "", flops_of(sizes), 0))
        k->product_rotary(k, &p, angles, sizes[5]);
}

static void two_gradients(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], rank = sizes[1], width = sizes[2], flags = sizes[3];
    vl_dtype dtype = flags & STOCHASTIC ? VL_BF16 : VL_F32;
    vl_product p = operands(t, k, sizes);
    p.out = trial_output(t, "out", k->dtype, rows, rank, BF16_ERROR);
    vl_tensor x = trial_input(t, k->dtype, rows, rank, 1);
    vl_accumulator sum = {.empty = !(flags & IN_PLACE), .rounding_key = flags & STOCHASTIC ? 77 : 0};
    sum.tensor =
        sum.empty ? trial_output(t, "sum", dtype, width, rank, 0) : trial_input(t, dtype, width, rank, 1);
    trial_changes(t, "sum", sum.tensor, flags & STOCHASTIC ? BF16_ERROR : FLOAT_ERROR);
    while (trial_repeat(t, "", 0, bytes_of(p.a)))
        k->product_and_gradient(k, &p, sum, x);
}

/* The mean result of the calls in which the CUDA table tries each algorithm. Nothing waits in between, and
 * the operations around each product overwrite its input and its result: one that started too early would
 * show. */
static void every_algorithm(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1], calls = k->is_gpu && !trial_is_timed(t) ? CONTEST_CALLS : 1;
    vl_product p = operands(t, k, sizes);
    vl_tensor given = p.a, mean = trial_output(t, "the mean", VL_F32, rows, columns, BF16_ERROR);
    p.a = vl_matrix(trial_scratch(t, rows * given.columns * 4), k->dtype, rows, given.columns);
    p.out = vl_matrix(trial_scratch(t, rows * columns * 4), k->dtype, rows, columns);
    if (sizes[3] & ADDEND)
        p.addend = trial_input(t, k->dtype, rows, columns, 1);
    while (trial_repeat(t, "", flops_of(sizes), 0))
        for (int call = 0; call < calls; call++) {
            k->add(k, (vl_accumulator){p.a, true}, given, 1);
            k->product(k, &p);
            k->add(k, (vl_accumulator){mean, call == 0}, p.out, 1 / (float)calls);
            k->add(k, (vl_accumulator){p.out, true}, p.out, -64);
            k->add(k, (vl_accumulator){p.a, true}, given, -64);
        }
}

/* Long enough for the CUDA table to try its algorithms, on packs of several sizes, and then to choose. */
static void many_packs(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_product whole = operands(t, k, sizes);
    whole.out = trial_output(t, "out", k->dtype, sizes[0], sizes[1], BF16_ERROR);
    vl_tensor tops = trial_output(t, "each call's first row", k->dtype, CONTEST_CALLS, sizes[1], BF16_ERROR);
    for (int call = 0; call < tops.rows; call++) {
        vl_product p = whole;
        int64_t rows = call == 0 ? sizes[0] : k->is_gpu ? sizes[0] - call : 1;
        p.a = vl_rows(p.a, 0, rows);
        p.out = vl_rows(p.out, 0, rows);
        k->zero(k, vl_rows(p.out, 0, 1));
        k->product(k, &p);
        k->add(k, (vl_accumulator){vl_rows(tops, call, 1), true}, vl_rows(p.out, 0, 1), 1);
        trial_read(t, vl_rows(tops, call, 1));
    }
}

const kernel_case product_cases[] = {
    {"product/plain", QUICK, product, {37, 29, 51}},
    {"product/linear, bias", QUICK, product, {130, 72, 40, LINEAR | BIAS}},
    {"product/ragged, bias, addend", QUICK, product, {67, 45, 33, LINEAR | BIAS | ADDEND | SCALED}},
    {"product/onto itself", QUICK, product, {70, 64, 96, LINEAR | IN_PLACE}},
    {"product/both transposed", FULL, product, {24, 56, 19, TRANSPOSE_A | TRANSPOSE_B | ADDEND}},
    {"product/one row", QUICK, product, {1, 398, 64, LINEAR | BIAS}},
    {"product/one column", FULL, product, {90, 1, 64, LINEAR | BIAS | WIDE_OUT}},
    {"product/depth one", FULL, product, {90, 64, 1}},
    {"product/no rows", QUICK, product, {0, 16, 16, LINEAR | BIAS}},
    {"product/no depth", QUICK, product, {9, 21, 0, BIAS | ADDEND}},
    {"product/float32 out", QUICK, product, {33, 40, 72, LINEAR | BIAS | ADDEND | WIDE_OUT}},
    {"product/float32", FULL, product, {33, 41, 27, LINEAR | WIDE_A | WIDE_B | WIDE_OUT}},
    {"product/float32 to bf16", FULL, product, {33, 40, 24, WIDE_A | WIDE_B}},
    {"product/two dtypes", QUICK, product, {13, 42, 5, WIDE_A | BIAS | SCALED}},
    {"product/several tiles", FULL, product, {300, 530, 70, LINEAR | BIAS | ADDEND}},
    {"product/2B qkv", LARGE, product, {1211, 2048, 1536, LINEAR | BIAS}},
    {"product/2B down", LARGE, product, {777, 1536, 8960, LINEAR | ADDEND}},
    {"product/2B tower", LARGE, product, {1196, 1280, 1280, LINEAR | BIAS | IN_PLACE}},
    {"product/2B adapter", LARGE, product, {1501, 16, 8960, LINEAR | SCALED}},
    {"product/many packs", LARGE, many_packs, {4090, 2048, 1536, LINEAR | BIAS}},
    {"product/every algorithm", LARGE, every_algorithm, {5001, 1288, 1600, LINEAR | BIAS | ADDEND}},
    {"product/linear layer", QUICK, linear, {45, 38, 27}},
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
    {"gradient/2B qkv", LARGE, gradient, {2048, 1536, 1211, IN_PLACE}},
    {"gradient/2B qkv, stochastic", LARGE, gradient, {2048, 1536, 1211, IN_PLACE | STOCHASTIC}},
    {"gradient/stochastic, two slabs", LARGE, gradient, {135000, 248, 9, IN_PLACE | STOCHASTIC}},
    {"gradient/2B adapter", LARGE, gradient, {16, 1536, 6001, IN_PLACE}},
    {"activated/quick GELU", QUICK, activated, {150, 264, 72, LINEAR | BIAS | KEEP | PEAK, VL_QUICK_GELU}},
    {"activated/in place", QUICK, activated, {300, 520, 328, LINEAR | BIAS | IN_PLACE, VL_QUICK_GELU}},
    {"activated/tanh GELU", FULL, activated, {260, 256, 64, LINEAR | SCALED, VL_GELU_TANH}},
    {"activated/GELU, ragged", FULL, activated, {31, 45, 23, LINEAR | BIAS | KEEP, VL_GELU}},
    {"activated/gated", QUICK, activated, {270, 400, 136, LINEAR | GATED | KEEP | BIAS | PEAK, VL_SILU}},
    {"activated/gated, not kept", QUICK, activated, {129, 256, 64, LINEAR | GATED, VL_SILU}},
    {"activated/gated, ragged", FULL, activated, {19, 54, 21, LINEAR | GATED | KEEP, VL_SILU}},
    {"activated/2B tower", LARGE, activated, {2392, 5120, 1280, LINEAR | BIAS | IN_PLACE, VL_QUICK_GELU}},
    {"activated/2B decoder", LARGE, activated, {601, 17920, 1536, LINEAR | GATED | KEEP, VL_SILU}},
    {"activated/many short tiles", LARGE, activated, {5003, 2056, 40, LINEAR | BIAS | KEEP, VL_SILU}},
    {"activated/fp8", QUICK, activated, {200, 272, 144, LINEAR | FP8 | BIAS | PEAK, VL_QUICK_GELU}},
    {"activated/fp8, 2B decoder", LARGE, activated, {300, 17920, 1536, LINEAR | FP8 | GATED | KEEP, VL_SILU}},
    {"activated back/gated", QUICK, activated_backward, {270, 328, 136, GATED | KEEP | PEAK, VL_SILU}},
    {"activated back/gated, once", FULL, activated_backward, {128, 400, 72, GATED, VL_SILU}},
    {"activated back/quick GELU", QUICK, activated_backward, {131, 520, 200, KEEP | PEAK, VL_QUICK_GELU}},
    {"activated back/GELU, once", QUICK, activated_backward, {131, 520, 200, PEAK, VL_GELU_TANH}},
    {"activated back/fp8, gated, once",
     QUICK,
     activated_backward,
     {140, 272, 160, LINEAR | FP8 | E5M2 | GATED | PEAK, VL_SILU}},
    {"activated back/fp8, once",
     FULL,
     activated_backward,
     {140, 272, 160, LINEAR | FP8 | E5M2 | PEAK, VL_QUICK_GELU}},
    {"activated back/ragged", FULL, activated_backward, {21, 37, 19, SCALED, VL_GELU}},
    {"activated back/fp8",
     QUICK,
     activated_backward,
     {140, 272, 160, LINEAR | FP8 | E5M2 | GATED | KEEP, VL_SILU}},
    {"activated back/2B decoder", LARGE, activated_backward, {1100, 8960, 1536, GATED | KEEP, VL_SILU}},
    {"turned/heads of 80", QUICK, turned, {150, 720, 72, LINEAR | BIAS, 80, 480}},
    {"turned/heads of 128", QUICK, turned, {270, 640, 136, LINEAR | BIAS, 128, 512}},
    {"turned/heads of 64", FULL, turned, {129, 576, 64, LINEAR | SCALED, 64, 576}},
    {"turned/heads of 16", FULL, turned, {129, 272, 64, LINEAR | BIAS, 16, 48}},
    {"turned/heads of 144", FULL, turned, {129, 432, 64, LINEAR | BIAS, 144, 288}},
    {"turned/heads of 256", FULL, turned, {129, 768, 64, LINEAR, 256, 512}},
    {"turned/heads of 72", FULL, turned, {129, 432, 64, LINEAR | BIAS, 72, 288}},
    {"turned/ragged, addend", FULL, turned, {19, 30, 21, LINEAR | ADDEND, 10, 20}},
    {"turned/2B tower", LARGE, turned, {2392, 3840, 1280, LINEAR | BIAS, 80, 2560}},
    {"turned/2B decoder", LARGE, turned, {2500, 2048, 1552, LINEAR | BIAS, 128, 1792}},
    {"thin/rank 16", QUICK, two_gradients, {301, 16, 584, IN_PLACE | SCALED}},
    {"thin/rank 8, first", QUICK, two_gradients, {45, 8, 552}},
    {"thin/one row", FULL, two_gradients, {1, 16, 512, IN_PLACE}},
    {"thin/no rows, first", FULL, two_gradients, {0, 16, 512}},
    {"thin/stochastic", FULL, two_gradients, {530, 16, 520, IN_PLACE | STOCHASTIC}},
    {"thin/rank 24", FULL, two_gradients, {70, 24, 520, IN_PLACE}},
    {"thin/2B gate", LARGE, two_gradients, {4001, 16, 8960, IN_PLACE | SCALED}},

    {"turned/tower", TIMED, turned, {PACK_PATCHES, 3840, 1280, LINEAR | BIAS, 80, 2560}},
    {"turned/tower, 2 pictures", TIMED, turned, {PACK_PATCHES / 4, 3840, 1280, LINEAR | BIAS, 80, 2560}},
    {"turned/2B", TIMED, turned, {PACK_TOKENS, 2048, 1536, LINEAR | BIAS, 128, 1792}},
    {"turned/3B", TIMED, turned, {PACK_TOKENS / 2, 2560, 2048, LINEAR | BIAS, 128, 2304}},
    {"turned/7B", TIMED, turned, {PACK_TOKENS / 4, 4608, 3584, LINEAR | BIAS, 128, 4096}},
    {"thin/8960", TIMED, two_gradients, {PACK_TOKENS, 16, 8960, IN_PLACE}},
    {"thin/1536", TIMED, two_gradients, {PACK_TOKENS, 16, 1536, IN_PLACE}},
    {"product/among short kernels", TIMED, every_algorithm, {PACK_TOKENS / 4, 1536, 1536, LINEAR}},
    {"product/3B tower out", TIMED, product, {PACK_PATCHES / 2, 1280, 1280, LINEAR | BIAS | IN_PLACE}},
    {"product/3B out", TIMED, product, {PACK_TOKENS / 2, 2048, 2048, LINEAR | ADDEND}},
    {"product/3B qkv, back", TIMED, product, {PACK_TOKENS / 2, 2048, 2560}},
    {"product/7B out", TIMED, product, {PACK_TOKENS / 4, 3584, 3584, LINEAR | ADDEND}},
    {"product/7B qkv, back", TIMED, product, {PACK_TOKENS / 4, 3584, 4608}},
    {"product/7B gate and up, back", TIMED, product, {PACK_TOKENS / 4, 3584, 37888}},
    {"gradient/3B out", TIMED, gradient, {2048, 2048, PACK_TOKENS / 2, IN_PLACE}},
    {"gradient/3B down", TIMED, gradient, {2048, 11008, PACK_TOKENS / 2, IN_PLACE}},
    {"product/tower qkv", TIMED, product, {PACK_PATCHES, 3840, 1280, LINEAR | BIAS}},
    {"product/tower out", TIMED, product, {PACK_PATCHES, 1280, 1280, LINEAR | BIAS | ADDEND}},
    {"product/tower up", TIMED, product, {PACK_PATCHES, 5120, 1280, LINEAR | BIAS}},
    {"product/tower down", TIMED, product, {PACK_PATCHES, 1280, 5120, LINEAR | BIAS | ADDEND}},
    {"product/2B qkv", TIMED, product, {PACK_TOKENS, 2048, 1536, LINEAR | BIAS}},
    {"product/2B gate and up", TIMED, product, {PACK_TOKENS, 17920, 1536, LINEAR}},
    {"product/2B down", TIMED, product, {PACK_TOKENS, 1536, 8960, LINEAR | ADDEND}},
    {"product/2B gate and up, back", TIMED, product, {PACK_TOKENS, 1536, 17920}},
    {"product/2B down, back", TIMED, product, {PACK_TOKENS, 8960, 1536}},
    {"product/adapter, in", TIMED, product, {PACK_TOKENS, 16, 8960, LINEAR}},
    {"product/adapter, back", TIMED, product, {PACK_TOKENS, 32, 17920}},
    {"product/adapter, narrow", TIMED, product, {PACK_TOKENS, 48, 1536, LINEAR}},
    {"gradient/adapter A", TIMED, gradient, {16, 8960, PACK_TOKENS, IN_PLACE}},
    {"gradient/adapter B", TIMED, gradient, {8960, 16, PACK_TOKENS, IN_PLACE}},
    {"gradient/adapter, narrow", TIMED, gradient, {48, 1536, PACK_TOKENS, IN_PLACE}},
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
     {PACK_TOKENS, 17920, 1536, LINEAR | GATED | KEEP, VL_SILU}},
    {"activated/7B gate and up, kept",
     TIMED,
     activated,
     {PACK_TOKENS / 2, 37888, 3584, LINEAR | GATED | KEEP, VL_SILU}},
    {"activated/fp8, tower up",
     TIMED,
     activated,
     {PACK_PATCHES, 5120, 1280, LINEAR | FP8 | BIAS | IN_PLACE | PEAK, VL_QUICK_GELU}},
    {"activated/fp8, 2B gate and up, kept",
     TIMED,
     activated,
     {PACK_TOKENS, 17920, 1536, LINEAR | FP8 | GATED | KEEP | PEAK, VL_SILU}},
    {"activated back/tower", TIMED, activated_backward, {PACK_PATCHES, 5120, 1280, 0, VL_QUICK_GELU}},
    {"activated back/2B", TIMED, activated_backward, {PACK_TOKENS, 8960, 1536, GATED, VL_SILU}},
    {"activated back/2B, again", TIMED, activated_backward, {PACK_TOKENS, 8960, 1536, GATED | KEEP, VL_SILU}},
    {"activated back/7B", TIMED, activated_backward, {PACK_TOKENS / 2, 18944, 3584, GATED, VL_SILU}},
    {"activated back/fp8, tower",
     TIMED,
     activated_backward,
     {PACK_PATCHES, 5120, 1280, LINEAR | FP8 | E5M2, VL_QUICK_GELU}},
    {"activated back/fp8, 2B",
     TIMED,
     activated_backward,
     {PACK_TOKENS, 8960, 1536, LINEAR | FP8 | E5M2 | GATED, VL_SILU}},
    {0},
};
