/* The CPU table's operations, and the loops and conversions that they are made of. Private to kernels/cpu. */
#pragma once

#include "kernels/cpu/state.h"
#include "kernels/shapes.h"

/* A piece of one row, short enough for buffers on the stack. */
enum { VL_RUN = 1024 };
typedef struct {
    int64_t row, column;
    int count;
} vl_run;

typedef void vl_row_task(const void *context, int64_t row);
typedef void vl_run_task(const void *context, vl_run run);

/* Each shares the tensor's shape among the threads. */
void vl_cpu_each_row(const vl_kernels *k, vl_tensor shape, vl_row_task *task, const void *context);
void vl_cpu_each_run(const vl_kernels *k, vl_tensor shape, vl_run_task *task, const void *context);
/* For sums down the columns of `rows` rows: narrow runs of row 0. */
void vl_cpu_each_strip(const vl_kernels *k, int64_t rows, int64_t columns, vl_run_task *task,
                       const void *context);

static inline void *vl_cpu_at(vl_tensor x, int64_t row, int64_t column)
{
    return vl_columns(vl_rows(x, row, 1), column, 1).data;
}

/* NULL for a tensor that was left out. */
static inline float *vl_cpu_row(vl_tensor x, int64_t row)
{
    VL_ASSERT(!x.data || x.dtype == VL_F32);
    return x.data ? (float *)x.data + row * x.stride : NULL;
}

void vl_cpu_load(float *values, vl_tensor x, vl_run run);
void vl_cpu_store(vl_tensor x, vl_run run, const float *values);
void vl_cpu_accumulate(const vl_accumulator *sum, vl_run run, float *values); /* spoils `values` */

/* If x has a `largest`, the first sets it, and the second keeps a higher one that is already there. */
void vl_cpu_note_largest(vl_tensor x);
void vl_cpu_raise_largest(vl_tensor x);
void vl_cpu_from_fp8(float *values, vl_tensor x, vl_run run);

/* Each fills in its part of the table. */
void vl_cpu_add_products(vl_kernels *k);
void vl_cpu_add_norms(vl_kernels *k);
void vl_cpu_add_layers(vl_kernels *k);
void vl_cpu_add_rows(vl_kernels *k);
void vl_cpu_add_training(vl_kernels *k);
void vl_cpu_add_fp8(vl_kernels *k);
void vl_cpu_add_quantisation(vl_kernels *k);
