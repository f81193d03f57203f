/* Matrices that a warp holds in registers, laid out as mma.sync and wgmma both have them, and the views of
 * device memory that they come from and go to. */
#pragma once

#include "kernels/cuda/attention/schedule.cuh"

#include <cuda_bf16.h>

namespace attention
{

using bf16 = __nv_bfloat16;
constexpr unsigned ALL_LANES = 0xffffffff;

/* One head's columns, from some row of a span to the span's end. */
struct head_view {
    bf16 *data;
    int64_t stride;
    int rows, columns;

    __device__ head_view(const vl_attention &a, const vl_tensor &x, const vl_span &span, side of, int head,
                         int first = 0)
        : data(static_cast<bf16 *>(x.data) + (first_row(span, of) + first) * x.stride + head * a.head_size),
          stride(x.stride), rows(row_count(span, of) - first), columns(a.head_size)
    {
    }

    __device__ bf16 *row(int index) const
    {
        return data + index * stride;
    }

    __device__ head_view from(int first) const
    {
        head_view rest = *this;
        rest.data = row(first);
        rest.rows -= first;
        return rest;
    }
};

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

__device__ inline uint32_t pack(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* Adds the dot product of eight bf16 values with eight others. */
__device__ inline float add_dot(float sum, uint4 x, uint4 y)
{
    const bf16 *left = reinterpret_cast<const bf16 *>(&x), *right = reinterpret_cast<const bf16 *>(&y);
#pragma unroll
    for (int i = 0; i < 8; i++)
        sum += __bfloat162float(left[i]) * __bfloat162float(right[i]);
    return sum;
}

__device__ inline uint4 load_eight(const bf16 *from)
{
    return *reinterpret_cast<const uint4 *>(from);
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

/* 16 x COLUMNS in bf16. Each four pairs are the left operand of one step of a product. */
template <int COLUMNS> struct operand {
    uint32_t pairs[COLUMNS / 4];

    __device__ const uint32_t *at(int column) const
    {
        return &pairs[column / 4];
    }
};

/* 16 x COLUMNS in float32: the result of a product. */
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
            result.pairs[i] = pack(values[2 * i], values[2 * i + 1]);
        return result;
    }

    /* Writes what lies within `to`. Neighbours trade pairs first, so that a quad fills a 32-byte sector. */
    __device__ void store(const head_view &to) const
    {
        operand<COLUMNS> x = rounded();
        bool odd = lane() % 2;
        int first_column = odd ? lane_column() + 6 : lane_column();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            bf16 *row = to.row(lane_row(half)) + first_column;
#pragma unroll
            for (int step = 0; step < COLUMNS / 16; step++) {
                uint32_t left = x.pairs[4 * step + half], right = x.pairs[4 * step + 2 + half];
                uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
                if (lane_row(half) < to.rows && 16 * step + first_column < to.columns)
                    *reinterpret_cast<uint2 *>(row + 16 * step) =
                        odd ? uint2{traded, right} : uint2{left, traded};
            }
        }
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

} // namespace attention
