/* What the CPU's operations share: threads, loops and conversions. Private to kernels/cpu. Work is cut by the
 * sizes alone, never by the number of threads, so that results do not depend on it. */
#pragma once

#include "kernels/common/shapes.h"
#include "shared/base/pool.h"

typedef struct {
    float *values;
    size_t capacity;
} vl_cpu_room;

typedef struct {
    vl_pool *pool;
    vl_cpu_room *rooms; /* one for each worker */
} vl_cpu;

static inline vl_pool *vl_cpu_pool(const vl_kernels *k)
{
    return ((vl_cpu *)k->state)->pool;
}

/* `count` floats that belong to the pool's worker until it asks again. They hold anything. */
static inline float *vl_cpu_scratch(const vl_kernels *k, int worker, int64_t count)
{
    vl_cpu_room *room = &((vl_cpu *)k->state)->rooms[worker];
    room->values = vl_grow(room->values, &room->capacity, (size_t)count + 1, sizeof(float));
    return room->values;
}

/* out = scale * a * b + keep * out, in float32, on the calling thread. With `keep` 0, `out` is not read. */
void vl_cpu_multiply(vl_tensor out, vl_tensor a, bool transpose_a, vl_tensor b, bool transpose_b, float scale,
                     float keep);

/* A piece of one row, short enough for buffers on the stack. */
enum { VL_RUN = 1024 };
typedef struct {
    int64_t row, column;
    int count;
} vl_cpu_run;

typedef void vl_cpu_row_task(const void *context, int64_t row);
typedef void vl_cpu_run_task(const void *context, vl_cpu_run run);

/* Each shares the tensor's shape among the threads. */
void vl_cpu_each_row(const vl_kernels *k, vl_tensor shape, vl_cpu_row_task *task, const void *context);
void vl_cpu_each_run(const vl_kernels *k, vl_tensor shape, vl_cpu_run_task *task, const void *context);
/* For work down the columns of `rows` rows: narrow runs of row 0. */
enum { VL_STRIP = 64 };
void vl_cpu_each_strip(const vl_kernels *k, int64_t rows, int64_t columns, vl_cpu_run_task *task,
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

void vl_cpu_load(float *values, vl_tensor x, vl_cpu_run run);
void vl_cpu_store(vl_tensor x, vl_cpu_run run, const float *values);
void vl_cpu_accumulate(const vl_accumulator *sum, vl_cpu_run run, float *values); /* spoils `values` */

/* If x has a `largest`, the first sets it, and the second keeps a higher one that is already there. */
void vl_cpu_note_largest(vl_tensor x);
void vl_cpu_raise_largest(vl_tensor x);
void vl_cpu_from_fp8(float *values, vl_tensor x, vl_cpu_run run);

/* Each fills in its part of the table. */
void vl_cpu_add_matmuls(vl_kernels *k);
void vl_cpu_add_attention(vl_kernels *k);
void vl_cpu_add_norms(vl_kernels *k);
void vl_cpu_add_layers(vl_kernels *k);
void vl_cpu_add_rows(vl_kernels *k);
void vl_cpu_add_training(vl_kernels *k);
void vl_cpu_add_fp8(vl_kernels *k);
void vl_cpu_add_quantisation(vl_kernels *k);
void vl_cpu_add_convolution(vl_kernels *k);
void vl_cpu_add_delta_rule(vl_kernels *k);
void vl_cpu_add_gates(vl_kernels *k);
void vl_cpu_add_routing(vl_kernels *k);
void vl_cpu_add_kv_cache(vl_kernels *k);
void vl_cpu_add_sampling(vl_kernels *k);
