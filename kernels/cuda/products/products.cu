/* The table's products: which kernel takes each. */
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/products/fused.cuh"
#include "kernels/cuda/products/library.cuh"
#include "kernels/cuda/products/thin.cuh"

namespace
{

/* For what the library declines, such as operands of two dtypes. With no depth, it is bias + addend. */
struct plain_product {
    vl_product product;
    int64_t depth;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        const vl_product &p = product;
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

void multiply_plainly(const vl_kernels *k, const vl_product *product, int64_t depth)
{
    if (depth > 0 && vl_is_fp8(product->a.dtype))
        vl_cuda_fail(k, "product", "cuBLASLt has no FP8 algorithm for this card and shape");
    else
        each_chunk<false>(k, "product", {product->out.rows, product->out.columns},
                          plain_product{*product, depth});
}

void multiply(const vl_kernels *k, const vl_product *product)
{
    int64_t depth = vl_product_depth(product);
    if (product->out.rows == 0 || product->out.columns == 0)
        return;
    if (depth == 0 || (product->a.dtype != product->b.dtype && !vl_is_fp8(product->a.dtype)))
        return multiply_plainly(k, product, depth);
    bool bias_suits =
        !product->bias.data || (product->bias.dtype == product->out.dtype && rows_aligned(product->bias));
    if (bias_suits && vl_cuda_library_product(k, product))
        return;
    vl_product rest = *product;
    if (product->bias.data) {
        multiply_plainly(k, product, 0);
        rest.bias = {};
        rest.addend = rest.out;
        if (vl_cuda_library_product(k, &rest))
            return;
    }
    multiply_plainly(k, &rest, depth);
}

/* The library rounds only to nearest, so slabs of the product go through the scratch in float32. */
void accumulate_in_slabs(const vl_kernels *k, vl_accumulator sum, const vl_product *whole)
{
    int64_t rows = sum.tensor.rows, columns = sum.tensor.columns;
    int64_t room = VL_CUDA_SCRATCH_BYTES / int64_t(sizeof(float)) / VL_MAX(columns, 1);
    VL_ASSERT(room > 0);
    int64_t slab_rows = room < 256 ? room : room / 256 * 256;
    for (int64_t first = 0; first < rows; first += slab_rows) {
        int64_t count = VL_MIN(slab_rows, rows - first);
        vl_product slab = *whole;
        slab.out = vl_matrix(vl_cuda_state(k)->scratch, VL_F32, count, columns);
        slab.a = whole->transpose_a ? vl_columns(whole->a, first, count) : vl_rows(whole->a, first, count);
        slab.addend = {};
        multiply(k, &slab);
        vl_cuda_add_to_rows(k, sum, first, slab.out, 1);
    }
}

void accumulate_product(const vl_kernels *k, vl_accumulator sum, vl_tensor a, vl_tensor b, float scale)
{
    vl_product product = vl_gradient_product(sum, a, b, scale);
    if (vl_product_depth(&product) == 0 && !sum.empty)
        return;
    if (!sum.rounding_key || sum.tensor.dtype != VL_BF16)
        multiply(k, &product);
    else if (!vl_cuda_fused_accumulate(k, sum, &product))
        accumulate_in_slabs(k, sum, &product);
}

void product_activate(const vl_kernels *k, const vl_product *product, vl_activation kind, vl_tensor activated,
                      bool keep)
{
    if (!vl_cuda_fused_activate(k, product, kind, activated, keep))
        vl_product_then_activate(k, product, kind, activated);
}

void product_activate_backward(const vl_kernels *k, const vl_product *product, vl_activation kind,
                               vl_tensor inner, vl_tensor activated)
{
    if (!vl_cuda_fused_activate_backward(k, product, kind, inner, activated))
        vl_product_then_activate_backward(k, product, kind, inner, activated);
}

void product_rotary(const vl_kernels *k, const vl_product *product, vl_tensor angles, int64_t columns)
{
    if (!vl_cuda_fused_rotary(k, product, angles, columns))
        vl_product_then_rotary(k, product, angles, columns);
}

void product_and_gradient(const vl_kernels *k, const vl_product *product, vl_accumulator sum, vl_tensor x)
{
    if (!vl_cuda_thin_gradients(k, product, sum, x))
        vl_product_then_gradient(k, product, sum, x);
}

} // namespace

void vl_cuda_add_products(vl_kernels *k)
{
    vl_cuda_state(k)->products = vl_cuda_create_products(k);
    k->product = multiply;
    k->accumulate_product = accumulate_product;
    k->product_activate = product_activate;
    k->product_activate_backward = product_activate_backward;
    k->product_rotary = product_rotary;
    k->product_and_gradient = product_and_gradient;
}
