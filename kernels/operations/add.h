/* Clearing a tensor, and adding another to it. The two may differ in dtype. */
#pragma once

#include "kernels/profile.h"

enum { VL_MOST_COPIES = 16 };

/* Small tensors to be copied in one launch. None may overlap another's target. */
typedef struct {
    int count;
    vl_tensor to[VL_MOST_COPIES], from[VL_MOST_COPIES];
} vl_copies;

typedef struct vl_add_kernels {
    void (*zero)(const vl_kernels *k, vl_tensor x);
    void (*add)(const vl_kernels *k, vl_accumulator sum, vl_tensor x, float scale);
    void (*copy)(const vl_kernels *k, const vl_copies *copies);
    void (*transpose)(const vl_kernels *k, vl_accumulator to, vl_tensor from);
    void (*sum_rows)(const vl_kernels *k, vl_accumulator sum, vl_tensor x);
} vl_add_kernels;

static inline void vl_op_zero(const vl_kernels *k, vl_tensor x)
{
    if (!vl_begin(k, 0, vl_bytes_of(x), "zero"))
        return;
    k->add->zero(k, x);
    vl_end(k);
}

/* With an empty `sum`, this copies and converts. */
static inline void vl_op_add(const vl_kernels *k, vl_accumulator sum, vl_tensor x, float scale)
{
    if (!vl_begin_pass(k, "add", x, vl_traffic_of(sum) + vl_bytes_of(x)))
        return;
    k->add->add(k, sum, x, scale);
    vl_end(k);
}

static inline void vl_op_copy(const vl_kernels *k, const vl_copies *copies)
{
    double bytes = 0;
    for (int i = 0; i < copies->count; i++)
        bytes += vl_bytes_of(copies->to[i]) + vl_bytes_of(copies->from[i]);
    if (!vl_begin(k, 0, bytes, "copy"))
        return;
    k->add->copy(k, copies);
    vl_end(k);
}

/* For small matrices. */
static inline void vl_op_transpose(const vl_kernels *k, vl_accumulator to, vl_tensor from)
{
    if (!vl_begin(k, 0, vl_traffic_of(to) + vl_bytes_of(from), "transpose"))
        return;
    k->add->transpose(k, to, from);
    vl_end(k);
}

/* A bias's gradient. */
static inline void vl_op_sum_rows(const vl_kernels *k, vl_accumulator sum, vl_tensor x)
{
    if (!vl_begin_pass(k, "sum_rows", x, vl_bytes_of(x)))
        return;
    k->add->sum_rows(k, sum, x);
    vl_end(k);
}
