/* Moving, adding and summing rows of any floating dtype. */
#include "kernels/cpu/operations.h"

#include <stdlib.h>

typedef struct {
    vl_accumulator to;
    vl_tensor from;
    const int32_t *indices;
    const float *scales;
    float scale;
    const uint64_t *order; /* of a scatter: index << 32 | row, sorted */
    int64_t order_count;
} move;

/* values += scale * that run of `row` */
static void add_run(float *values, vl_tensor from, int64_t row, vl_cpu_run run, float scale)
{
    float added[VL_RUN];
    run.row = row;
    vl_cpu_load(added, from, run);
    for (int i = 0; i < run.count; i++)
        values[i] += scale * added[i];
}

static void move_run(const void *context, vl_cpu_run run)
{
    const move *work = context;
    int64_t row = work->indices ? work->indices[run.row] : run.row;
    if (row < 0 && !work->to.empty)
        return;
    VL_ASSERT(row < work->from.rows);
    float values[VL_RUN], scale = work->scales ? work->scales[run.row] : work->scale;
    if (row < 0) {
        memset(values, 0, (size_t)run.count * sizeof(float));
    } else {
        vl_cpu_load(values, work->from, (vl_cpu_run){row, run.column, run.count});
        for (int i = 0; i < run.count; i++)
            values[i] *= scale;
    }
    vl_cpu_accumulate(&work->to, run, values);
}

static void gather_rows(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                        const float *scales)
{
    VL_ASSERT(to.tensor.columns == from.columns);
    vl_cpu_each_run(k, to.tensor, move_run, &(move){to, from, indices, scales, 1});
}

static void add(const vl_kernels *k, vl_accumulator sum, vl_tensor x, float scale)
{
    VL_ASSERT(vl_same_shape(sum.tensor, x));
    vl_cpu_each_run(k, x, move_run, &(move){sum, x, .scale = scale});
}

static void copy(const vl_kernels *k, const vl_copies *copies)
{
    for (int i = 0; i < copies->count; i++)
        add(k, (vl_accumulator){copies->to[i], true}, copies->from[i], 1);
}

static void transpose_run(const void *context, vl_cpu_run run)
{
    const move *work = context;
    float values[VL_RUN];
    for (int i = 0; i < run.count; i++)
        vl_cpu_load(&values[i], work->from, (vl_cpu_run){run.column + i, run.row, 1});
    vl_cpu_accumulate(&work->to, run, values);
}

static void transpose(const vl_kernels *k, vl_accumulator to, vl_tensor from)
{
    VL_ASSERT(to.tensor.rows == from.columns && to.tensor.columns == from.rows);
    vl_cpu_each_run(k, to.tensor, transpose_run, &(move){to, from});
}

static void zero_run(const void *context, vl_cpu_run run)
{
    const vl_tensor *x = context;
    memset(vl_cpu_at(*x, run.row, run.column), 0, (size_t)run.count * vl_dtype_size(x->dtype));
}

static void zero(const vl_kernels *k, vl_tensor x)
{
    vl_cpu_each_run(k, x, zero_run, &x);
}

/* The first place in the order with a given index sums all the rows that have it. */
static void scatter_run(const void *context, vl_cpu_run run)
{
    const move *work = context;
    uint64_t index = work->order[run.row] >> 32;
    if (run.row > 0 && work->order[run.row - 1] >> 32 == index)
        return;
    float values[VL_RUN];
    memset(values, 0, (size_t)run.count * sizeof(float));
    for (int64_t i = run.row; i < work->order_count && work->order[i] >> 32 == index; i++) {
        uint32_t row = (uint32_t)work->order[i];
        add_run(values, work->from, row, run, work->scales ? work->scales[row] : 1);
    }
    run.row = (int64_t)index;
    vl_cpu_accumulate(&work->to, run, values);
}

static int compare_places(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static void scatter_rows(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                         const float *scales)
{
    VL_ASSERT(to.tensor.columns == from.columns);
    if (to.empty)
        zero(k, to.tensor);
    uint64_t *order = vl_allocate_raw((size_t)from.rows + 1, sizeof *order);
    int64_t count = 0;
    for (int64_t row = 0; row < from.rows; row++) {
        VL_ASSERT(indices[row] < to.tensor.rows);
        if (indices[row] >= 0)
            order[count++] = (uint64_t)indices[row] << 32 | (uint64_t)row;
    }
    qsort(order, (size_t)count, sizeof *order, compare_places);
    move work = {to, from, .scales = scales, .order = order, .order_count = count};
    vl_cpu_each_run(k, vl_rows(from, 0, count), scatter_run, &work);
    free(order);
}

static void sum_strip(const void *context, vl_cpu_run strip)
{
    const move *work = context;
    float values[VL_RUN] = {0};
    for (int64_t row = 0; row < work->from.rows; row++)
        add_run(values, work->from, row, strip, 1);
    vl_cpu_accumulate(&work->to, strip, values);
}

static void sum_rows(const vl_kernels *k, vl_accumulator sum, vl_tensor x)
{
    VL_ASSERT(sum.tensor.columns == x.columns);
    vl_cpu_each_strip(k, x.rows, x.columns, sum_strip, &(move){sum, x});
}

void vl_cpu_add_rows(vl_kernels *k)
{
    static const vl_gather_kernels gather_kernels = {.gather = gather_rows, .scatter = scatter_rows};
    static const vl_add_kernels add_kernels = {
        .zero = zero, .add = add, .copy = copy, .transpose = transpose, .sum_rows = sum_rows};
    k->gather = &gather_kernels;
    k->add = &add_kernels;
}
