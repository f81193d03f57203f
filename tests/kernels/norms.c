/* Cases for the norms. Sizes are rows, the weight's width, groups in a row, and flags. */
#include "tests/kernels/trial.h"

enum {
    LAYER = 1 << 0, /* with a bias */
    SKIP = 1 << 1,
    IN_PLACE = 1 << 2,
    FROZEN = 1 << 3,
    ADDED = 1 << 4, /* to the parameters' gradients */
    PEAK = 1 << 5,
    ZERO_CENTRED = 1 << 6,
};

static vl_norm make_norm(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    bool layer = sizes[3] & LAYER;
    vl_norm norm = {layer ? VL_LAYER_NORM : VL_RMS_NORM, 1e-2f, trial_input(t, k->dtype, 1, sizes[1], 1)};
    norm.weight_offset = sizes[3] & ZERO_CENTRED ? 1 : 0;
    if (layer)
        norm.bias = trial_input(t, k->dtype, 1, sizes[1], 1);
    return norm;
}

static void forward(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1] * sizes[2], flags = sizes[3];
    vl_norm norm = make_norm(t, k, sizes);
    vl_tensor x = trial_input(t, k->dtype, rows, columns, 2);
    vl_tensor out = trial_output(t, "out", k->dtype, rows, columns, BF16_ERROR);
    out.largest = flags & PEAK ? trial_largest(t, "largest") : NULL;
    while (trial_repeat(t, "forward", 0, 2 * vl_bytes_of(x)))
        vl_op_norm(k, &norm, out, x);
}

static vl_accumulator parameter_gradient(trial *t, const char *name, vl_tensor parameter, int64_t flags)
{
    if (!parameter.data || flags & FROZEN)
        return (vl_accumulator){0};
    vl_tensor sum = flags & ADDED ? trial_input(t, VL_F32, 1, parameter.columns, 1)
                                  : trial_output(t, name, VL_F32, 1, parameter.columns, FLOAT_ERROR);
    trial_changes(t, name, sum, FLOAT_ERROR);
    if (!(flags & ADDED))
        trial_gradient(t, parameter, sum);
    return (vl_accumulator){sum, !(flags & ADDED)};
}

static void both_ways(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], columns = sizes[1] * sizes[2], flags = sizes[3];
    vl_norm norm = make_norm(t, k, sizes);
    norm.statistics = trial_output(t, "statistics", VL_F32, 1, 2 * rows * sizes[2], FLOAT_ERROR).data;
    vl_tensor x = trial_input(t, k->dtype, rows, columns, 2);
    vl_tensor out = trial_output(t, "out", k->dtype, rows, columns, BF16_ERROR);
    vl_norm_gradients gradients = {trial_input(t, k->dtype, rows, columns, 1)};
    if (flags & SKIP)
        gradients.skip = trial_input(t, k->dtype, rows, columns, 0.5f);
    if (flags & IN_PLACE)
        gradients.x = flags & SKIP ? gradients.skip : gradients.out;
    else
        gradients.x = trial_output(t, "x's gradient", k->dtype, rows, columns, BF16_ERROR);
    trial_changes(t, "x's gradient", gradients.x, BF16_ERROR);
    gradients.x.largest = flags & PEAK ? trial_largest(t, "largest") : NULL;
    gradients.weight = parameter_gradient(t, "the weight's gradient", norm.weight, flags);
    gradients.bias = parameter_gradient(t, "the bias's gradient", norm.bias, flags);

    while (trial_repeat(t, "forward", 0, 2 * vl_bytes_of(x)))
        vl_op_norm(k, &norm, out, x);
    while (trial_repeat(t, "backward", 0, 3 * vl_bytes_of(x) + vl_bytes_of(gradients.skip)))
        vl_op_norm_backward(k, &norm, x, &gradients);

    trial_objective(t, out, gradients.out);
    trial_gradient(t, x, gradients.x);
    if (flags & SKIP) {
        vl_tensor around = trial_output(t, "x, around the branch", k->dtype, rows, columns, EXACT);
        vl_op_add(k, (vl_accumulator){around, true}, x, 1);
        trial_objective(t, around, gradients.skip);
    }
}

const kernel_case norm_cases[] = {
    {"norm/rms", QUICK, both_ways, {37, 64, 1, SKIP | PEAK}},
    {"norm/rms, ragged", QUICK, both_ways, {23, 51, 1, IN_PLACE}},
    {"norm/layer", QUICK, both_ways, {19, 1280, 1, LAYER | SKIP | IN_PLACE | PEAK}},
    {"norm/layer, ragged", QUICK, both_ways, {21, 603, 1, LAYER | SKIP | PEAK}},
    {"norm/narrow", FULL, both_ways, {300, 5, 1, LAYER | ADDED}},
    {"norm/each head", QUICK, both_ways, {29, 128, 6, IN_PLACE}},
    {"norm/each head, ragged", FULL, both_ways, {11, 12, 3, LAYER | SKIP}},
    {"norm/zero-centred", QUICK, both_ways, {13, 256, 3, ZERO_CENTRED | SKIP}},
    {"norm/zero-centred, ragged", QUICK, both_ways, {7, 21, 1, ZERO_CENTRED}},
    {"norm/frozen", QUICK, both_ways, {9, 3584, 1, FROZEN | SKIP}},
    {"norm/frozen, many rows", FULL, both_ways, {301, 128, 3, FROZEN | LAYER | IN_PLACE | PEAK}},
    {"norm/whole rows, part of a warp", QUICK, both_ways, {10, 296, 1, ZERO_CENTRED | IN_PLACE | PEAK}},
    {"norm/whole rows, widest", FULL, both_ways, {7, 4096, 1, LAYER | SKIP}},
    {"norm/whole rows, none", FULL, both_ways, {0, 256, 1, LAYER}},
    {"norm/wide", FULL, both_ways, {5, 9000, 1, LAYER}},
    {"norm/no rows", QUICK, both_ways, {0, 40, 1, LAYER}},
    {"norm/many rows", FULL, both_ways, {1100, 72, 1, ADDED}},
    {"norm/no statistics", QUICK, forward, {33, 1536, 1, PEAK}},
    {"norm/no statistics, ragged", QUICK, forward, {17, 45, 1, LAYER | PEAK}},
    {"norm/2B decoder", LARGE, both_ways, {2111, 1536, 1, SKIP | IN_PLACE | ADDED}},
    {"norm/2B tower", LARGE, both_ways, {4783, 1280, 1, LAYER | SKIP | IN_PLACE | PEAK}},
    {"norm/many heads", LARGE, both_ways, {1003, 128, 16, LAYER}},

    {"norm/tower", TIMED, both_ways, {PACK_PATCHES, 1280, 1, LAYER | SKIP | IN_PLACE}},
    {"norm/tower, for FP8", TIMED, forward, {PACK_PATCHES, 1280, 1, LAYER | PEAK}},
    {"norm/2B decoder", TIMED, both_ways, {PACK_TOKENS, 1536, 1, SKIP | IN_PLACE}},
    {"norm/7B decoder", TIMED, both_ways, {PACK_TOKENS, 3584, 1, SKIP | IN_PLACE}},
    {0},
};
