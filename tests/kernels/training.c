/* Cases for the loss, the gradient's norm and the optimizer. */
#include "tests/kernels/trial.h"

#include "shared/base/random.h"

#include <math.h>

enum { WIDE = 1 << 0, SMOOTHED = 1 << 1, FOCAL = 1 << 2, LOSSES_ONLY = 1 << 3, EXTREME = 1 << 4 };

/* rows, classes, flags. The third row is ignored, and the first two have the first and the last class. */
static void cross_entropy(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t rows = sizes[0], classes = sizes[1], flags = sizes[2];
    int32_t *targets = trial_host(t, rows * 4);
    for (int64_t row = 1; row < rows; row++)
        targets[row] = (int32_t)(row == 1   ? classes - 1
                                 : row == 2 ? -1
                                            : (int64_t)vl_random_below(4, row, classes));
    vl_cross_entropy loss = {
        trial_input(t, flags & WIDE ? VL_F32 : k->dtype, rows, classes, flags & EXTREME ? 200 : 2)};
    loss.targets = trial_upload(t, targets, rows * 4);
    loss.label_smoothing = flags & SMOOTHED ? 0.1f : 0;
    loss.focal_gamma = flags & FOCAL ? 1.5f : 0;
    vl_tensor losses = trial_output(t, "losses", VL_F32, 1, rows, FLOAT_ERROR);
    loss.losses = losses.data;
    if (!(flags & LOSSES_ONLY)) {
        vl_tensor weights = trial_input(t, VL_F32, 1, rows, 1);
        loss.weights = weights.data;
        trial_changes(t, "the logits' gradient", loss.logits, flags & WIDE ? FLOAT_ERROR : BF16_ERROR);
        trial_objective(t, losses, weights);
        if (!(flags & EXTREME))
            trial_gradient(t, loss.logits, loss.logits);
    }
    while (trial_repeat(t, "", 0, 2 * vl_bytes_of(loss.logits)))
        vl_op_cross_entropy(k, &loss);
}

/* rows, columns, flags */
static void sum_squares(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_tensor x = trial_input(t, sizes[2] & WIDE ? VL_F32 : VL_BF16, sizes[0], sizes[1], 1);
    double *sum = trial_scratch(t, sizeof *sum), *found = trial_host(t, 2 * sizeof *found), wanted = 5;
    found[0] = wanted;
    k->copy(k, VL_COMPUTE_STREAM, sum, &found[0], sizeof *sum);
    while (trial_repeat(t, "", 0, vl_bytes_of(x)))
        vl_op_sum_squares(k, sum, x);
    if (trial_is_timed(t))
        return;
    k->copy(k, VL_COMPUTE_STREAM, &found[1], sum, sizeof *sum);
    const float *values = trial_read(t, x);
    for (int64_t i = 0; i < sizes[0] * sizes[1]; i++)
        wanted += (double)values[i] * values[i];
    trial_expect(t, fabs(found[1] - wanted) < 1e-7 * wanted, "the sum is %.9g, not %.9g", found[1], wanted);
}

/* length, flags. Three updates from zero moments. In bf16, few roundings fall the other way. */
static void adamw(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    bool wide = sizes[1] & WIDE;
    vl_dtype dtype = wide ? VL_F32 : VL_BF16;
    double tolerance = wide ? 1e-6 : 3e-4;
    vl_adamw update = {.learning_rate = 0.01,
                       .beta1 = 0.9,
                       .beta2 = 0.95,
                       .epsilon = 1e-3,
                       .weight_decay = 0.1,
                       .gradient_scale = 0.7f,
                       .first_element = 12345};
    update.master = trial_input(t, dtype, 1, sizes[0], 0.05f);
    trial_changes(t, "master", update.master, tolerance);
    update.first_moment = trial_output(t, "the first moment", dtype, 1, sizes[0], tolerance);
    update.second_moment = trial_output(t, "the second moment", dtype, 1, sizes[0], tolerance);
    if (wide)
        update.weights = trial_output(t, "weights", k->dtype, 1, sizes[0], BF16_ERROR);
    vl_op_zero(k, update.first_moment);
    vl_op_zero(k, update.second_moment);
    for (update.update = 1; update.update <= (trial_is_timed(t) ? 1 : 3); update.update++) {
        update.gradient = trial_input(t, dtype, 1, sizes[0], 0.01f);
        update.rounding_key = vl_random(6, (uint64_t)update.update);
        while (trial_repeat(t, "", 0, 7 * vl_bytes_of(update.master) + vl_bytes_of(update.weights)))
            vl_op_adamw(k, &update);
    }
}

/* A range updated in two parts, as two ranks would, ends as it does in one. */
static void adamw_in_shards(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    int64_t length = sizes[0], cut = sizes[1];
    vl_tensor gradient = trial_input(t, VL_BF16, 1, length, 1), start = trial_input(t, VL_BF16, 1, length, 1);
    const float *results[2];
    for (int sharded = 0; sharded < 2; sharded++) {
        vl_tensor state = trial_output(t, "state", VL_BF16, 3, length, 3e-4);
        vl_op_zero(k, state);
        vl_op_add(k, (vl_accumulator){vl_rows(state, 0, 1), true}, start, 1);
        int64_t edges[] = {0, sharded ? cut : 0, length};
        for (int part = 0; part < 2; part++) {
            vl_tensor range = vl_columns(state, edges[part], edges[part + 1] - edges[part]);
            vl_op_adamw(k, &(vl_adamw){vl_rows(range, 0, 1),
                                       {0},
                                       vl_columns(gradient, edges[part], range.columns),
                                       vl_rows(range, 1, 1),
                                       vl_rows(range, 2, 1),
                                       1e-3,
                                       0.9,
                                       0.999,
                                       1e-8,
                                       0,
                                       1,
                                       1,
                                       42,
                                       edges[part]});
        }
        results[sharded] = trial_read(t, state);
    }
    int64_t different = 0;
    for (int64_t i = 0; i < 3 * length; i++)
        different += results[0][i] != results[1][i];
    trial_expect(t, different == 0, "%ld values depend on the sharding", (long)different);
}

/* length, flags. Later updates show the codes of earlier ones, of which few fall the other way. A float32
 * master must also stay near that of plain AdamW. */
static void adamw_8bit(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    bool wide = sizes[1] & WIDE;
    vl_dtype dtype = wide ? VL_F32 : VL_BF16;
    int64_t length = sizes[0], blocks = vl_divide_up(length, VL_MOMENT_BLOCK);
    vl_adamw_8bit coded = {{.learning_rate = 0.01,
                            .beta1 = 0.9,
                            .beta2 = 0.95,
                            .epsilon = 1e-4,
                            .weight_decay = 0.1,
                            .gradient_scale = 0.7f,
                            .first_element = 512}};
    vl_adamw *update = &coded.adamw;
    update->master = trial_output(t, "master", dtype, 1, length, 1e-3);
    if (wide)
        update->weights = trial_output(t, "weights", k->dtype, 1, length, BF16_ERROR);
    vl_tensor scales = trial_output(t, "scales", VL_F32, 2, blocks, 1e-3);
    coded.first_scales = scales.data;
    coded.second_scales = vl_rows(scales, 1, 1).data;
    vl_op_zero(k, update->master);
    vl_op_zero(k, scales);
    const void *zeros = trial_host(t, length);
    vl_tensor *moments[] = {&update->first_moment, &update->second_moment};
    for (size_t i = 0; i < VL_COUNT(moments); i++) {
        *moments[i] = vl_matrix(trial_scratch(t, length), VL_U8, 1, length);
        k->copy(k, VL_COMPUTE_STREAM, moments[i]->data, zeros, length);
    }
    int64_t compared = wide && !trial_is_timed(t) ? length : 0;
    vl_tensor exact = vl_matrix(trial_scratch(t, 3 * compared * 4), VL_F32, 3, compared);
    vl_op_zero(k, exact);
    for (update->update = 1; update->update <= (trial_is_timed(t) ? 1 : 4); update->update++) {
        update->gradient = trial_input(t, dtype, 1, length, 0.01f);
        update->rounding_key = vl_random(6, (uint64_t)update->update);
        while (trial_repeat(t, "", 0, vl_adamw_traffic(update)))
            vl_op_adamw_8bit(k, &coded);
        vl_adamw plain = *update;
        plain.master = vl_rows(exact, 0, 1);
        plain.first_moment = vl_rows(exact, 1, 1);
        plain.second_moment = vl_rows(exact, 2, 1);
        plain.weights.data = NULL;
        if (compared)
            vl_op_adamw(k, &plain);
    }
    if (!compared)
        return;
    const float *found = trial_read(t, update->master), *wanted = trial_read(t, vl_rows(exact, 0, 1));
    double error = 0, size = 0;
    for (int64_t i = 0; i < length; i++) {
        error += pow(found[i] - wanted[i], 2);
        size += pow(wanted[i], 2);
    }
    trial_expect(t, sqrt(error / size) < 0.02, "the master is %.3g from plain AdamW's", sqrt(error / size));
}

const kernel_case training_cases[] = {
    {"cross_entropy/plain", QUICK, cross_entropy, {24, 400}},
    {"cross_entropy/ragged, smoothed", QUICK, cross_entropy, {20, 9001, SMOOTHED}},
    {"cross_entropy/focal", QUICK, cross_entropy, {30, 3, FOCAL | WIDE}},
    {"cross_entropy/focal, smoothed", FULL, cross_entropy, {30, 5, FOCAL | SMOOTHED | WIDE}},
    {"cross_entropy/losses alone", QUICK, cross_entropy, {9, 398, LOSSES_ONLY}},
    {"cross_entropy/extreme logits", FULL, cross_entropy, {40, 4, EXTREME | FOCAL}},
    {"cross_entropy/no rows", QUICK, cross_entropy, {0, 16}},
    {"cross_entropy/Qwen's vocabulary", LARGE, cross_entropy, {24, 151936}},
    {"sum_squares/float32", QUICK, sum_squares, {1, 100003, WIDE}},
    {"sum_squares/rows", QUICK, sum_squares, {13, 1029}},
    {"sum_squares/nothing", QUICK, sum_squares, {1, 0}},
    {"sum_squares/long", LARGE, sum_squares, {1, 5000001, WIDE}},
    {"adamw/float32", QUICK, adamw, {40003, WIDE}},
    {"adamw/bf16", QUICK, adamw, {40000}},
    {"adamw/bf16, ragged", FULL, adamw, {20011}},
    {"adamw/in shards", QUICK, adamw_in_shards, {4000, 1237}},
    {"adamw_8bit/float32, ragged", QUICK, adamw_8bit, {10003, WIDE}},
    {"adamw_8bit/bf16", QUICK, adamw_8bit, {10240}},
    {"adamw_8bit/several blocks for a warp", LARGE, adamw_8bit, {4000003, WIDE}},

    {"cross_entropy/Qwen's vocabulary", TIMED, cross_entropy, {1024, 151936}},
    {"sum_squares/2B layer", TIMED, sum_squares, {1, 46800000, WIDE}},
    {"adamw/2B layer", TIMED, adamw, {46800000, WIDE}},
    {"adamw/7B layer, bf16", TIMED, adamw, {233000000}},
    {"adamw_8bit/2B layer", TIMED, adamw_8bit, {46800000, WIDE}},
    {0},
};
