/* Grouped matmuls (grouped GEMM): each run of rows meets a matrix of its own, as an expert's rows do. The
 * groups' matrices have one shape, and lie below each other in one tensor. */
#pragma once

#include "kernels/profile.h"

/* Group g has the rows from offsets[g] up to offsets[g + 1], and may have none or all. Together they have
 * every row. Only the device knows the offsets. */
typedef struct {
    int count;
    const int32_t *offsets;
} vl_row_groups;

/* out += scale * a * b, with the group's b. An adapter's matmuls have as few columns in `out` or in `a` as
 * its rank. */
typedef struct {
    vl_row_groups groups;
    vl_accumulator out; /* of the table's dtype, and without a rounding key */
    vl_tensor a, b;
    bool transpose_b; /* each group's alone */
    float scale;      /* 0 means 1 */
} vl_grouped_matmul;

typedef struct vl_grouped_matmul_kernels {
    void (*plain)(const vl_kernels *k, const vl_grouped_matmul *matmul);
    void (*accumulate)(const vl_kernels *k, vl_row_groups groups, vl_accumulator sum, vl_tensor a,
                       vl_tensor b, float scale);
} vl_grouped_matmul_kernels;

static inline void vl_op_grouped_matmul(const vl_kernels *k, const vl_grouped_matmul *m)
{
    int64_t outputs = m->out.tensor.columns;
    if (!vl_begin(k, 2 * (double)(m->a.rows * m->a.columns) * (double)outputs, 0,
                  "grouped_matmul %d -> %d%s%s", (int)m->a.columns, (int)outputs,
                  m->transpose_b ? "" : " back", m->out.empty ? "" : " +"))
        return;
    k->grouped_matmul->plain(k, m);
    vl_end(k);
}

/* The matrices' gradient: each group's sum += scale * transpose(its rows of a) * its rows of b. The sum is
 * float32 or bf16. If it is empty, a group without rows gets zeros. */
static inline void vl_op_accumulate_grouped_matmul(const vl_kernels *k, vl_row_groups groups,
                                                   vl_accumulator sum, vl_tensor a, vl_tensor b, float scale)
{
    if (!vl_begin(k, 2 * (double)(a.rows * a.columns) * (double)b.columns, 0,
                  "accumulate_grouped_matmul %d x %d", (int)a.columns, (int)b.columns))
        return;
    k->grouped_matmul->accumulate(k, groups, sum, a, b, scale);
    vl_end(k);
}
