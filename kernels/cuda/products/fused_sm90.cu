/* The epilogues of Hopper's fused products. */
#include "kernels/cuda/products/fused.cuh"

#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/products/pipeline.cuh"

using pipeline::BATCH, pipeline::operands, pipeline::result;

namespace
{

struct activation {
    static constexpr int INPUTS = 0;
    float *largest[2];
    vl_activation kind;
    bool gated;
    vl_tensor kept, activated, inputs[1];

    __device__ void finish(const result (&chunks)[BATCH], peak *peaks) const
    {
        if (kept.data)
#pragma unroll
            for (const result &x : chunks)
                store_bits(kept, x.at, x.values.bits);
        if (gated)
#pragma unroll
            for (int c = 0; c < BATCH; c += 2)
                write_swiglu(activated, chunks[c].at, chunks[c].values, chunks[c + 1].values, peaks[0]);
        else
            with_constant(kind, [&](vl_activation constant) {
#pragma unroll
                for (const result &x : chunks)
                    write_activation(constant, activated, x.at, x.values, peaks[0]);
            });
    }
};

/* The inputs are the activation's: x alone, or the gate and the other half. */
struct activation_backward {
    static constexpr int INPUTS = 2;
    float *largest[2];
    vl_activation kind;
    vl_tensor gradient, activated, inputs[INPUTS];

    __device__ void finish(const result (&chunks)[BATCH], peak *peaks) const
    {
        if (inputs[1].data)
#pragma unroll
            for (const result &x : chunks)
                write_swiglu_gradient(gradient, activated, x.at, x.inputs[0], x.inputs[1], x.values, peaks);
        else
            with_constant(kind, [&](vl_activation constant) {
#pragma unroll
                for (const result &x : chunks)
                    write_activation_gradient(constant, gradient, activated, x.at, x.inputs[0], x.values,
                                              peaks);
            });
    }
};

struct accumulation {
    static constexpr int INPUTS = 1;
    float *largest[2];
    vl_accumulator sum;
    vl_tensor inputs[INPUTS];

    __device__ void finish(const result (&chunks)[BATCH], peak *) const
    {
#pragma unroll
        for (const result &x : chunks) {
            float values[CHUNK];
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                values[i] = x.values[i];
            accumulate(sum, x.at, x.inputs[0], values);
        }
    }
};

} // namespace

bool vl_cuda_fused_activate(const vl_kernels *k, const vl_product *product, vl_activation kind,
                            vl_tensor activated, bool keep)
{
    bool gated = vl_is_gated(product->out, activated);
    activation epilogue = {{activated.largest}, kind, gated, keep ? product->out : vl_tensor{}, activated};
    return !product->addend.data && all_fast(product->out, activated) &&
           (pipeline::run<operands<VL_BF16, false, false>>(k, *product, gated, epilogue) ||
            pipeline::run<operands<VL_F8_E4M3, false, false>>(k, *product, gated, epilogue));
}

bool vl_cuda_fused_activate_backward(const vl_kernels *k, const vl_product *product, vl_activation kind,
                                     vl_tensor inner, vl_tensor activated)
{
    bool gated = vl_is_gated(inner, product->out);
    /* Reading slows this kernel, so it gains only where it saves enough passes; docs/kernels.md has the
     * times. */
    if (!activated.data && (!gated || vl_is_fp8(product->a.dtype)))
        return false;
    int64_t width = product->out.columns;
    vl_tensor gradient = gated ? inner : product->out,
              up = gated ? vl_columns(inner, width, width) : vl_tensor{};
    activation_backward epilogue = {
        {gradient.largest, activated.largest}, kind, gradient, activated, {inner, up}};
    return !product->addend.data && all_fast(product->out, inner, activated) &&
           (pipeline::run<operands<VL_BF16, false, true>>(k, *product, false, epilogue) ||
            pipeline::run<operands<VL_F8_E5M2, false, false>>(k, *product, false, epilogue));
}

bool vl_cuda_fused_accumulate(const vl_kernels *k, vl_accumulator sum, const vl_product *product)
{
    accumulation epilogue = {{}, sum, {product->addend}};
    return all_fast(sum.tensor) && pipeline::run<operands<VL_BF16, true, true>>(k, *product, false, epilogue);
}
