/* The epilogues of Hopper's fused matmuls. */
#include "kernels/cuda/matmul/fused.cuh"

#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/matmul/pipeline.cuh"
#include "kernels/cuda/rotary.cuh"

#include <algorithm>

using pipeline::BATCH, pipeline::operands, pipeline::result;

namespace
{

/* For an epilogue whose inputs have the result's shape. */
struct elementwise {
    __device__ place in_inputs(place at) const
    {
        return at;
    }
};

struct activation : elementwise {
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
struct activation_backward : elementwise {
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

/* These two serve when the activation is not wanted again, and leave less to decide for each chunk. */
struct gate_backward : elementwise {
    static constexpr int INPUTS = 2;
    float *largest[2];
    vl_tensor inputs[INPUTS];

    __device__ void finish(const result (&chunks)[BATCH], peak *peaks) const
    {
#pragma unroll
        for (const result &x : chunks)
            write_swiglu_gradient(inputs[0], {}, x.at, x.inputs[0], x.inputs[1], x.values, peaks);
    }
};

struct slope_backward : elementwise {
    static constexpr int INPUTS = 1;
    float *largest[2];
    vl_activation kind;
    vl_tensor gradient, inputs[INPUTS];

    __device__ void finish(const result (&chunks)[BATCH], peak *peaks) const
    {
        with_constant(kind, [&](vl_activation constant) {
#pragma unroll
            for (const result &x : chunks)
                write_activation_gradient(constant, gradient, {}, x.at, x.inputs[0], x.values, peaks);
        });
    }
};

/* Another epilogue, after the matmul's addend. */
template <typename Rest> struct after_addend : elementwise {
    static constexpr int INPUTS = Rest::INPUTS + 1;
    float *largest[2];
    vl_tensor inputs[INPUTS];
    Rest rest;

    after_addend(vl_tensor addend, const Rest &rest) : largest{rest.largest[0], rest.largest[1]}, rest(rest)
    {
        std::copy_n(rest.inputs, Rest::INPUTS, inputs);
        inputs[Rest::INPUTS] = addend;
    }

    __device__ void finish(const result (&chunks)[BATCH], peak *peaks) const
    {
        result sums[BATCH];
#pragma unroll
        for (int c = 0; c < BATCH; c++) {
            sums[c] = chunks[c];
            sums[c].values.bits = sum_of_chunks(chunks[c].values.bits, chunks[c].inputs[Rest::INPUTS].bits);
        }
        rest.finish(sums, peaks);
    }
};

struct accumulation : elementwise {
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

/* The left and right chunks are a head's halves. The inputs are the angles, seen as pairs of 16 bits: each
 * brings four of the left chunk's cosines, or of the right one's sines. */
struct rotation {
    static constexpr int INPUTS = 2;
    float *largest[2];
    vl_tensor out, inputs[INPUTS];
    unsigned head_size, rotated_columns;

    /* Not streamed, since every head reads them. */
    __device__ place in_inputs(place at) const
    {
        return {at.row, 2 * (unsigned(at.column) % head_size), at.column < rotated_columns ? at.count : 0};
    }

    static __device__ chunk<false> angles_of(const result &x)
    {
        chunk<false> angles;
        memcpy(&angles, x.inputs, sizeof angles);
        return angles;
    }

    __device__ void finish(const result (&chunks)[BATCH], peak *) const
    {
        if (chunks[0].at.column < rotated_columns)
#pragma unroll
            for (int c = 0; c < BATCH; c += 2) {
                const result &low = chunks[c], &high = chunks[c + 1];
                rotated_chunks rotated(low.values, high.values, angles_of(low), angles_of(high), 1);
                store<true>(out, low.at, rotated.low);
                store<true>(out, high.at, rotated.high);
            }
        else
#pragma unroll
            for (const result &x : chunks)
                store_bits(out, x.at, x.values.bits);
    }
};

} // namespace

bool vl_cuda_fused_activate(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind,
                            vl_tensor activated, bool keep)
{
    bool gated = vl_is_gated(kind, matmul->out, activated);
    activation epilogue = {{}, {activated.largest}, kind, gated, keep ? matmul->out : vl_tensor{}, activated};
    int pairing = gated ? int(activated.columns) : 0;
    return !matmul->addend.data && all_fast(matmul->out, activated) &&
           (pipeline::run<operands<VL_BF16, false, false>>(k, *matmul, pairing, epilogue) ||
            pipeline::run<operands<VL_F8_E4M3, false, false>>(k, *matmul, pairing, epilogue));
}

bool vl_cuda_fused_activate_backward(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind,
                                     vl_tensor inner, vl_tensor activated)
{
    bool gated = vl_is_gated(kind, inner, matmul->out);
    int64_t width = matmul->out.columns;
    vl_tensor gradient = gated ? inner : matmul->out,
              up = gated ? vl_columns(inner, width, width) : vl_tensor{};
    auto run = [&](const auto &epilogue) {
        /* The library would round once where this rounds twice, so the size of a pack must not choose. */
        if (matmul->addend.data)
            return pipeline::run<operands<VL_BF16, false, true>>(k, *matmul, 0,
                                                                 after_addend(matmul->addend, epilogue), 1);
        return pipeline::run<operands<VL_BF16, false, true>>(k, *matmul, 0, epilogue) ||
               pipeline::run<operands<VL_F8_E5M2, false, false>>(k, *matmul, 0, epilogue);
    };
    if (!all_fast(matmul->out, matmul->addend, inner, activated))
        return false;
    if (activated.data)
        return run(activation_backward{
            {}, {gradient.largest, activated.largest}, kind, gradient, activated, {inner, up}});
    if (gated)
        return run(gate_backward{{}, {gradient.largest}, {inner, up}});
    return run(slope_backward{{}, {gradient.largest}, kind, gradient, {inner}});
}

bool vl_cuda_fused_accumulate(const vl_kernels *k, vl_accumulator sum, const vl_matmul *matmul)
{
    accumulation epilogue = {{}, {}, sum, {matmul->addend}};
    return all_fast(sum.tensor) && pipeline::run<operands<VL_BF16, true, true>>(k, *matmul, 0, epilogue);
}

bool vl_cuda_fused_rotary(const vl_kernels *k, const vl_matmul *matmul, vl_tensor angles, int64_t columns)
{
    vl_tensor out = matmul->out,
              bits = vl_columns(vl_matrix(angles.data, VL_BF16, angles.rows, 2 * angles.stride), 0,
                                2 * angles.columns);
    int64_t head_size = angles.columns;
    VL_ASSERT(angles.rows >= out.rows && columns % head_size == 0 && columns <= out.columns);
    if (pipeline::busy_share(k, out) <
        0.75) /* the library's smaller tiles then gain more than a pass costs */
        return false;
    rotation epilogue = {{},
                         out,
                         {bits, vl_columns(bits, CHUNK, bits.columns - CHUNK)},
                         unsigned(head_size),
                         unsigned(columns)};
    return !matmul->addend.data && all_fast(out) && angles_fast(angles) && out.columns % head_size == 0 &&
           pipeline::run<operands<VL_BF16, false, false>>(k, *matmul, int(head_size / 2), epilogue);
}
