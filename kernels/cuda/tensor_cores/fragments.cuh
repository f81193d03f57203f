/* Matrices that a warp holds in registers, laid out as mma.sync and wgmma both have them. */
#pragma once

#include "kernels/cuda/elements.cuh"

namespace tensor_cores
{

__device__ inline int lane()
{
    return threadIdx.x % 32;
}

/* A lane holds parts of two of a fragment's 16 rows, the upper (`half` 0) and the lower. The four lanes that
 * share a row are a quad. */
__device__ inline int lane_row(int half)
{
    return lane() / 4 + 8 * half;
}

__device__ constexpr int half_of(int element)
{
    return element / 2 % 2;
}

/* An element's column is the sum of these two. */
__device__ constexpr int element_column(int element)
{
    return element / 4 * 8 + element % 2;
}

__device__ inline int lane_column()
{
    return lane() % 4 * 2;
}

__device__ inline float quad_sum(float x)
{
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

__device__ inline float quad_maximum(float x)
{
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

/* Over this lane and those below it. */
template <typename T> __device__ T running_sum(T x)
{
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        T below = __shfl_up_sync(ALL_LANES, x, distance);
        x += lane() >= distance ? below : 0;
    }
    return x;
}

__device__ inline uint32_t shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* The block's dynamic shared memory, as one struct. */
template <typename Storage> __device__ Storage &shared_storage()
{
    extern __shared__ __align__(1024) char bytes[];
    return *reinterpret_cast<Storage *>(bytes);
}

/* 16 x COLUMNS in bf16. Each four pairs are the left operand of one step of a matmul. */
template <int COLUMNS> struct operand {
    uint32_t pairs[COLUMNS / 4];

    __device__ const uint32_t *at(int column) const
    {
        return &pairs[column / 4];
    }
};

/* 16 x COLUMNS in float32: the result of a matmul. */
template <int COLUMNS> struct fragment {
    static constexpr int SIZE = COLUMNS / 2;
    float values[SIZE];

    __device__ void scale_rows(float2 factors)
    {
#pragma unroll
        for (int i = 0; i < SIZE; i++)
            values[i] *= half_of(i) ? factors.y : factors.x;
    }

    __device__ operand<COLUMNS> rounded() const
    {
        operand<COLUMNS> result;
#pragma unroll
        for (int i = 0; i < SIZE / 2; i++)
            result.pairs[i] = bf16_pair(values[2 * i], values[2 * i + 1]);
        return result;
    }
};

template <int COLUMNS> __device__ fragment<COLUMNS> widened(const operand<COLUMNS> &x)
{
    fragment<COLUMNS> wide;
#pragma unroll
    for (int i = 0; i < wide.SIZE; i++)
        wide.values[i] = __uint_as_float(i % 2 ? x.pairs[i / 2] & 0xffff0000 : x.pairs[i / 2] << 16);
    return wide;
}

/* Of an 8 x 8 matrix, of which each lane has a pair. */
__device__ inline uint32_t transposed(uint32_t pair)
{
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* sum (16 x 8) += a (16 x 16) * b (16 x 8) */
__device__ inline void mma(float *sum, const uint32_t *a, uint32_t upper_b, uint32_t lower_b)
{
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(upper_b), "r"(lower_b));
}

} // namespace tensor_cores
