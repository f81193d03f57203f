/* A view of a row-major matrix in a back end's memory. It owns nothing, and is passed by value. */
#pragma once

#include "shared/base/dtype.h"

#include <stdbool.h>

/* An optional argument is left out by passing one whose `data` is NULL. */
typedef struct {
    void *data;
    vl_dtype dtype;
    uint16_t margin; /* spare columns after the last, which whoever reads the tensor may fill */
    bool kept;       /* its memory lasts until the backward pass */
    int64_t rows, columns;
    int64_t stride; /* elements from one row to the next */
    float *largest; /* optional, on the device: its largest magnitude, for FP8; see operations/fp8.h */
} vl_tensor;

static inline vl_tensor vl_matrix(void *data, vl_dtype dtype, int64_t rows, int64_t columns)
{
    vl_tensor tensor = {data, dtype, 0, false, rows, columns, columns, NULL};
    return tensor;
}

static inline vl_tensor vl_rows(vl_tensor whole, int64_t first, int64_t count)
{
    if (whole.data)
        whole.data = (char *)whole.data + first * whole.stride * (int64_t)vl_dtype_size(whole.dtype);
    whole.rows = count;
    return whole;
}

static inline vl_tensor vl_columns(vl_tensor whole, int64_t first, int64_t count)
{
    if (whole.data)
        whole.data = (char *)whole.data + first * (int64_t)vl_dtype_size(whole.dtype);
    whole.columns = count;
    whole.margin = 0;
    return whole;
}

static inline double vl_bytes_of(vl_tensor x)
{
    return x.data ? (double)(x.rows * x.columns) * (double)vl_dtype_size(x.dtype) : 0;
}

/* Where an operation adds its result: a weight's gradient, mostly. The sum is made in float32. */
typedef struct {
    vl_tensor tensor;
    bool empty;            /* it holds nothing yet, so it is overwritten and never read */
    uint64_t rounding_key; /* if not 0, a bf16 sum is rounded stochastically, by this key and the element */
} vl_accumulator;

/* The bytes that adding to it reads and writes. */
static inline double vl_traffic_of(vl_accumulator sum)
{
    return vl_bytes_of(sum.tensor) * (sum.empty ? 1 : 2);
}
