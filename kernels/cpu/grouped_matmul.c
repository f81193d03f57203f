/* Grouped matmuls, as one plain matmul for each group. */
#include "kernels/operations/grouped_matmul.h"
#include "kernels/cpu/operations.h"

static vl_tensor rows_of(vl_tensor x, vl_row_groups groups, int group)
{
    VL_ASSERT(groups.offsets[groups.count] == x.rows);
    return vl_rows(x, groups.offsets[group], groups.offsets[group + 1] - groups.offsets[group]);
}

static vl_tensor matrix_of(vl_tensor stack, vl_row_groups groups, int group)
{
    VL_ASSERT(stack.rows % groups.count == 0);
    return vl_rows(stack, group * (stack.rows / groups.count), stack.rows / groups.count);
}

static void multiply(const vl_kernels *k, const vl_grouped_matmul *m)
{
    for (int group = 0; group < m->groups.count; group++) {
        vl_matmul matmul = {rows_of(m->out.tensor, m->groups, group), rows_of(m->a, m->groups, group),
                            matrix_of(m->b, m->groups, group), .transpose_b = m->transpose_b,
                            .scale = m->scale};
        if (!m->out.empty)
            matmul.addend = matmul.out;
        k->matmul->plain(k, &matmul);
    }
}

static void accumulate(const vl_kernels *k, vl_row_groups groups, vl_accumulator sum, vl_tensor a,
                       vl_tensor b, float scale)
{
    for (int group = 0; group < groups.count; group++) {
        vl_accumulator own = {matrix_of(sum.tensor, groups, group), sum.empty,
                              sum.rounding_key ? vl_random(sum.rounding_key, (uint64_t)group) | 1 : 0};
        k->matmul->accumulate(k, own, rows_of(a, groups, group), rows_of(b, groups, group), scale);
    }
}

void vl_cpu_add_grouped_matmuls(vl_kernels *k)
{
    static const vl_grouped_matmul_kernels grouped_kernels = {.plain = multiply, .accumulate = accumulate};
    k->grouped_matmul = &grouped_kernels;
}
