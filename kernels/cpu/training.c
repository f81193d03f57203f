/* The loss, the gradient's norm and the optimizer. */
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

void vl_cpu_add_training(vl_kernels *k)
{
    static const vl_cross_entropy_kernels cross_entropy_kernels = {.run = cross_entropy};
    static const vl_optimizer_kernels optimizer_kernels = {.sum_squares = sum_squares, .adamw = adamw};
    k->cross_entropy = &cross_entropy_kernels;
    k->optimizer = &optimizer_kernels;
}
