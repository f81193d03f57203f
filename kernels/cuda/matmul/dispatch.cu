/* The table's matmuls: which kernel takes each. */
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/matmul/few_rows.cuh"
#include "kernels/cuda/matmul/fused.cuh"
#include "kernels/cuda/matmul/library.cuh"
#include "kernels/cuda/matmul/thin.cuh"

#include <cublasLt.h>

namespace
{

/* For what the library declines, such as operands of two dtypes. With no depth, it is bias + addend. */
struct plain_matmul {
    vl_matmul matmul;
    int64_t depth;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        const vl_matmul &p = matmul;
        float values[CHUNK] = {};
        for (int64_t d = 0; d < depth; d++) {
            float a = p.transpose_a ? element(p.a, d, at.row) : element(p.a, at.row, d);
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                if (i < at.count)
                    values[i] +=
                        a * (p.transpose_b ? element(p.b, at.column + i, d) : element(p.b, d, at.column + i));
        }
        chunk<FAST> bias = p.bias.data ? load<FAST>(p.bias, {0, at.column, at.count}) : chunk<FAST>{};
        chunk<FAST> addend = p.addend.data ? load<FAST>(p.addend, at) : chunk<FAST>{};
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = (p.scale == 0 ? 1 : p.scale) * values[i] + bias[i] + addend[i];
        store<FAST>(p.out, at, values);
    }
};

void multiply_plainly(const vl_kernels *k, const vl_matmul *matmul, int64_t depth)
{
    if (depth > 0 && vl_is_fp8(matmul->a.dtype))
        return vl_cuda_fail(k, "matmul", "cuBLASLt has no FP8 algorithm for this card and shape");
    long rows = matmul->out.rows, columns = matmul->out.columns;
    vl_cuda_warn_if_slow(k, VL_SLOW_MATMUL, 2.0 * double(rows * columns) * double(depth),
                         "cuBLASLt %zu has no algorithm for a matmul of %ld x %ld x %ld on this card",
                         cublasLtGetVersion(), rows, long(depth), columns);
    each_chunk<false>(k, "matmul", {rows, columns}, plain_matmul{*matmul, depth});
}

void multiply(const vl_kernels *k, const vl_matmul *matmul)
{
    int64_t depth = vl_matmul_depth(matmul);
    if (matmul->out.rows == 0 || matmul->out.columns == 0)
        return;
    if (depth == 0 || (matmul->a.dtype != matmul->b.dtype && !vl_is_fp8(matmul->a.dtype)))
        return multiply_plainly(k, matmul, depth);
    if (vl_cuda_few_rows(k, matmul, {}))
        return;
    bool bias_suits =
        !matmul->bias.data || (matmul->bias.dtype == matmul->out.dtype && rows_aligned(matmul->bias));
    if (bias_suits && vl_cuda_library_matmul(k, matmul))
        return;
    vl_matmul rest = *matmul;
    if (matmul->bias.data) {
        multiply_plainly(k, matmul, 0);
        rest.bias = {};
        rest.addend = rest.out;
        if (vl_cuda_library_matmul(k, &rest))
            return;
    }
    multiply_plainly(k, &rest, depth);
}

/* The library rounds only to nearest, so slabs of the matmul go through the scratch: in float32, or
 * in bf16 if the operands are far coarser than that. */
void accumulate_in_slabs(const vl_kernels *k, vl_accumulator sum, const vl_matmul *whole)
{
    int64_t rows = sum.tensor.rows, columns = sum.tensor.columns;
    vl_dtype dtype = vl_is_fp8(whole->a.dtype) ? VL_BF16 : VL_F32;
    int64_t room = VL_CUDA_SCRATCH_BYTES / int64_t(vl_dtype_size(dtype)) / VL_MAX(columns, 1);
    VL_ASSERT(room > 0);
    int64_t slab_rows = room < 256 ? room : room / 256 * 256;
    for (int64_t first = 0; first < rows; first += slab_rows) {
        int64_t count = VL_MIN(slab_rows, rows - first);
        vl_matmul slab = *whole;
        slab.out = vl_matrix(vl_cuda_state(k)->scratch, dtype, count, columns);
        slab.a = whole->transpose_a ? vl_columns(whole->a, first, count) : vl_rows(whole->a, first, count);
        slab.addend = {};
        multiply(k, &slab);
        vl_cuda_add_to_rows(k, sum, first, slab.out, 1);
    }
}

void accumulate_matmul(const vl_kernels *k, vl_accumulator sum, vl_tensor a, vl_tensor b, float scale)
{
    vl_matmul matmul = vl_gradient_matmul(sum, a, b, scale);
    if (vl_matmul_depth(&matmul) == 0 && !sum.empty)
        return;
    if (sum.rounding_key && sum.tensor.dtype == VL_BF16) {
        if (!vl_cuda_fused_accumulate(k, sum, &matmul))
            accumulate_in_slabs(k, sum, &matmul);
    } else if (!vl_cuda_fused_gradients(k, &matmul, {})) {
        multiply(k, &matmul);
    }
}

void accumulate_with_bias(const vl_kernels *k, vl_accumulator sum, vl_accumulator bias, vl_tensor a,
                          vl_tensor b)
{
    VL_ASSERT(bias.tensor.columns == a.columns);
    vl_matmul matmul = vl_gradient_matmul(sum, a, b, 1);
    if (!vl_cuda_fused_gradients(k, &matmul, bias))
        vl_accumulate_then_sum_rows(k, sum, bias, a, b);
}

void matmul_activate(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind, vl_tensor activated,
                     bool keep)
{
    if (!keep && vl_is_gated(kind, matmul->out, activated) && vl_cuda_few_rows(k, matmul, activated))
        return;
    if (!vl_cuda_fused_activate(k, matmul, kind, activated, keep))
        vl_matmul_then_activate(k, matmul, kind, activated);
}

void matmul_activate_backward(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind,
                              vl_tensor inner, vl_tensor activated)
{
    if (!vl_cuda_fused_activate_backward(k, matmul, kind, inner, activated))
        vl_matmul_then_activate_backward(k, matmul, kind, inner, activated);
}

void matmul_rotary(const vl_kernels *k, const vl_matmul *matmul, vl_tensor angles, int64_t columns)
{
    if (!vl_cuda_fused_rotary(k, matmul, angles, columns))
        vl_matmul_then_rotary(k, matmul, angles, columns);
}

void matmul_and_gradient(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator sum, vl_tensor x)
{
    if (!vl_cuda_thin_gradients(k, matmul, sum, x) && !vl_cuda_thin_gradients_sm90(k, matmul, sum, x))
        vl_matmul_then_gradient(k, matmul, sum, x);
}

} // namespace

void vl_cuda_add_matmuls(vl_kernels *k)
{
    vl_cuda_state(k)->matmuls = vl_cuda_create_matmuls(k);
    static const vl_matmul_kernels matmul_kernels = {.plain = multiply,
                                                     .accumulate = accumulate_matmul,
                                                     .accumulate_with_bias = accumulate_with_bias,
                                                     .activate = matmul_activate,
                                                     .activate_backward = matmul_activate_backward,
                                                     .rotary = matmul_rotary,
                                                     .and_gradient = matmul_and_gradient};
    k->matmul = &matmul_kernels;
}
