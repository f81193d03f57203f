#include "kernels/cpu/operations.h"

/* Less work than this does not pay for waking a thread. */
enum { ELEMENTS_PER_ITEM = 32768 };

typedef struct {
    vl_cpu_row_task *row_task;
    vl_cpu_run_task *run_task;
    const void *context;
    int64_t count, per_item;
    int64_t columns, run_length;
} loop;

static void run_item(void *context, int64_t item, int worker)
{
    (void)worker;
    const loop *work = context;
    int64_t runs_per_row = vl_divide_up(work->columns, work->run_length);
    for (int64_t i = item * work->per_item; i < VL_MIN((item + 1) * work->per_item, work->count); i++) {
        if (work->row_task) {
            work->row_task(work->context, i);
            continue;
        }
        vl_cpu_run run = {i / runs_per_row, i % runs_per_row * work->run_length};
        run.count = (int)VL_MIN(work->run_length, work->columns - run.column);
        work->run_task(work->context, run);
    }
}

static void share(const vl_kernels *k, loop *work, int64_t elements_each)
{
    work->per_item = vl_divide_up(ELEMENTS_PER_ITEM, VL_MAX(elements_each, 1));
    vl_pool_run(vl_cpu_pool(k), vl_divide_up(work->count, work->per_item), run_item, work);
}

void vl_cpu_each_row(const vl_kernels *k, vl_tensor shape, vl_cpu_row_task *task, const void *context)
{
    loop work = {.row_task = task, .context = context, .count = shape.rows, .run_length = 1};
    share(k, &work, shape.columns);
}

void vl_cpu_each_run(const vl_kernels *k, vl_tensor shape, vl_cpu_run_task *task, const void *context)
{
    loop work = {.run_task = task, .context = context, .columns = shape.columns, .run_length = VL_RUN};
    work.count = shape.rows * vl_divide_up(shape.columns, VL_RUN);
    share(k, &work, VL_MIN(shape.columns, VL_RUN));
}

void vl_cpu_each_strip(const vl_kernels *k, int64_t rows, int64_t columns, vl_cpu_run_task *task,
                       const void *context)
{
    loop work = {.run_task = task, .context = context, .columns = columns, .run_length = VL_STRIP};
    work.count = vl_divide_up(columns, VL_STRIP);
    share(k, &work, rows * VL_STRIP);
}

void vl_cpu_load(float *values, vl_tensor x, vl_cpu_run run)
{
    if (vl_is_fp8(x.dtype))
        vl_cpu_from_fp8(values, x, run);
    else
        vl_convert(values, VL_F32, vl_cpu_at(x, run.row, run.column), x.dtype, (size_t)run.count);
}

void vl_cpu_store(vl_tensor x, vl_cpu_run run, const float *values)
{
    vl_convert(vl_cpu_at(x, run.row, run.column), x.dtype, values, VL_F32, (size_t)run.count);
}

void vl_cpu_accumulate(const vl_accumulator *sum, vl_cpu_run run, float *values)
{
    if (!sum->empty) {
        float before[VL_RUN];
        vl_cpu_load(before, sum->tensor, run);
        for (int i = 0; i < run.count; i++)
            values[i] += before[i];
    }
    if (sum->rounding_key && sum->tensor.dtype == VL_BF16) {
        uint64_t first = (uint64_t)(run.row * sum->tensor.columns + run.column);
        for (int i = 0; i < run.count; i++)
            values[i] = vl_round_stochastically(values[i], vl_rounding_noise(sum->rounding_key, first + i));
    }
    vl_cpu_store(sum->tensor, run, values);
}
