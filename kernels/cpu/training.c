/* The loss, the gradient's norm and the optimizer. */
#include "kernels/common/moments.h"
#include "kernels/cpu/operations.h"

#include <stdlib.h>

static void cross_entropy_row(const void *context, int64_t row)
{
    const vl_cross_entropy *loss = context;
    int64_t classes = loss->logits.columns, target = loss->targets[row];
    float *logits = vl_cpu_row(loss->logits, row), top = -INFINITY;
    VL_ASSERT(target < classes);
    if (target < 0) {
        loss->losses[row] = 0;
        if (loss->weights)
            memset(logits, 0, (size_t)classes * sizeof(float));
        return;
    }
    for (int64_t i = 0; i < classes; i++)
        top = VL_MAX(top, logits[i]);
    double total = 0, gaps = 0, target_gap = top - logits[target];
    for (int64_t i = 0; i < classes; i++) {
        float share = expf(logits[i] - top);
        gaps += top - logits[i];
        total += share;
        if (loss->weights)
            logits[i] = share;
    }
    vl_row_loss result =
        vl_row_loss_of(loss, (float)(log(total) + target_gap), (float)(log(total) + gaps / (double)classes),
                       loss->weights ? loss->weights[row] : 0);
    loss->losses[row] = result.loss;
    if (!loss->weights)
        return;
    float scale = (float)(result.softmax / total);
    for (int64_t i = 0; i < classes; i++)
        logits[i] = logits[i] * scale - result.uniform;
    logits[target] = result.target;
}

static void cross_entropy(const vl_kernels *k, const vl_cross_entropy *loss)
{
    vl_cpu_each_row(k, loss->logits, cross_entropy_row, loss);
}

typedef struct {
    vl_tensor x;
    double *sums; /* one for each run */
} squares_pass;

static void square_run(const void *context, vl_cpu_run run)
{
    const squares_pass *pass = context;
    float values[VL_RUN];
    double sum = 0;
    vl_cpu_load(values, pass->x, run);
    for (int i = 0; i < run.count; i++)
        sum += (double)values[i] * values[i];
    pass->sums[run.row * vl_divide_up(pass->x.columns, VL_RUN) + run.column / VL_RUN] = sum;
}

static void sum_squares(const vl_kernels *k, double *sum, vl_tensor x)
{
    int64_t runs = x.rows * vl_divide_up(x.columns, VL_RUN);
    squares_pass pass = {x, vl_allocate((size_t)runs + 1, sizeof(double))};
    vl_cpu_each_run(k, x, square_run, &pass);
    for (int64_t i = 0; i < runs; i++)
        *sum += pass.sums[i];
    free(pass.sums);
}

typedef struct {
    const vl_adamw *update;
    vl_adamw_factors factors;
} adamw_pass;

static void adamw_run(const void *context, vl_cpu_run run)
{
    const adamw_pass *pass = context;
    const vl_adamw *update = pass->update;
    float gradient[VL_RUN], master[VL_RUN], first[VL_RUN], second[VL_RUN];
    vl_cpu_load(gradient, update->gradient, run);
    vl_cpu_load(master, update->master, run);
    vl_cpu_load(first, update->first_moment, run);
    vl_cpu_load(second, update->second_moment, run);
    for (int i = 0; i < run.count; i++)
        vl_adamw_element(&pass->factors, gradient[i], &master[i], &first[i], &second[i]);
    for (int i = 0; vl_adamw_rounds(update) && i < run.count; i++)
        vl_adamw_round(update, run.column + i, &master[i], &first[i], &second[i]);
    vl_cpu_store(update->master, run, master);
    vl_cpu_store(update->first_moment, run, first);
    vl_cpu_store(update->second_moment, run, second);
    if (update->weights.data)
        vl_cpu_store(update->weights, run, master);
}

static void adamw(const vl_kernels *k, const vl_adamw *update)
{
    vl_cpu_each_run(k, update->master, adamw_run, &(adamw_pass){update, vl_adamw_factors_of(update)});
}

typedef struct {
    const vl_adamw_8bit *update;
    vl_adamw_factors factors;
    vl_moment_levels levels;
} coded_pass;

static void adamw_block(const coded_pass *pass, vl_cpu_run run)
{
    const vl_adamw *update = &pass->update->adamw;
    uint8_t *first_codes = vl_cpu_at(update->first_moment, 0, run.column);
    uint8_t *second_codes = vl_cpu_at(update->second_moment, 0, run.column);
    float *first_scale = &pass->update->first_scales[run.column / VL_MOMENT_BLOCK];
    float *second_scale = &pass->update->second_scales[run.column / VL_MOMENT_BLOCK];
    float gradient[VL_MOMENT_BLOCK], master[VL_MOMENT_BLOCK], first[VL_MOMENT_BLOCK], second[VL_MOMENT_BLOCK];
    float largest_first = 0, largest_second = 0;
    vl_cpu_load(gradient, update->gradient, run);
    vl_cpu_load(master, update->master, run);
    for (int i = 0; i < run.count; i++) {
        first[i] = vl_first_moment_of(&pass->levels, first_codes[i], *first_scale);
        second[i] = pass->levels.second[second_codes[i]] * *second_scale;
        vl_adamw_element(&pass->factors, gradient[i], &master[i], &first[i], &second[i]);
        if (vl_adamw_rounds(update))
            vl_adamw_round(update, run.column + i, &master[i], &first[i], &second[i]);
        largest_first = fmaxf(largest_first, fabsf(first[i]));
        largest_second = fmaxf(largest_second, second[i]);
    }
    *first_scale = largest_first;
    *second_scale = largest_second;
    for (int i = 0; i < run.count; i++) {
        first_codes[i] = vl_first_moment_code(&pass->levels, first[i], largest_first);
        second_codes[i] = vl_second_moment_code(&pass->levels, second[i], largest_second);
    }
    vl_cpu_store(update->master, run, master);
    if (update->weights.data)
        vl_cpu_store(update->weights, run, master);
}

static void adamw_8bit_run(const void *context, vl_cpu_run run)
{
    _Static_assert(VL_RUN % VL_MOMENT_BLOCK == 0, "a run starts with a block");
    for (int done = 0; done < run.count; done += VL_MOMENT_BLOCK)
        adamw_block(context, (vl_cpu_run){0, run.column + done, VL_MIN(run.count - done, VL_MOMENT_BLOCK)});
}

static void adamw_8bit(const vl_kernels *k, const vl_adamw_8bit *update)
{
    coded_pass pass = {update, vl_adamw_factors_of(&update->adamw)};
    vl_moment_levels_fill(&pass.levels);
    vl_cpu_each_run(k, update->adamw.master, adamw_8bit_run, &pass);
}

void vl_cpu_add_training(vl_kernels *k)
{
    static const vl_cross_entropy_kernels cross_entropy_kernels = {.run = cross_entropy};
    static const vl_optimizer_kernels optimizer_kernels = {
        .sum_squares = sum_squares, .adamw = adamw, .adamw_8bit = adamw_8bit};
    k->cross_entropy = &cross_entropy_kernels;
    k->optimizer = &optimizer_kernels;
}
