/* The views of device memory that a warp's fragments come from and go to. */
#pragma once

#include "kernels/cuda/attention/schedule.cuh"
#include "kernels/cuda/tensor_cores/fragments.cuh"

#include <cuda_bf16.h>

namespace attention
{

using namespace tensor_cores;
using bf16 = __nv_bfloat16;

/* One head's columns, from some row of a span to the span's end. */
struct head_view {
    bf16 *data;
    int64_t stride;
    int rows, columns;
    float *largest; /* the tensor's */

    __device__ head_view(const vl_attention &a, const vl_tensor &x, const vl_attention_span &span, side of,
                         int head, int first = 0)
        : data(static_cast<bf16 *>(x.data) + (first_row(span, of) + first) * x.stride + head * a.head_size),
          stride(x.stride), rows(row_count(span, of) - first), columns(a.head_size), largest(x.largest)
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

    __device__ head_view from_column(int first) const
    {
        head_view rest = *this;
        rest.data += first;
        rest.columns -= first;
        return rest;
    }
};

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

/* A head's padding is zeros, but rows beyond the span are not. */
template <int COLUMNS> __device__ void raise_largest(const head_view &to, const fragment<COLUMNS> &x)
{
    float of_row[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < x.SIZE; i++)
        of_row[half_of(i)] = fmaxf(of_row[half_of(i)], fabsf(x.values[i]));
    peak written = {fmaxf(lane_row(0) < to.rows ? of_row[0] : 0, lane_row(1) < to.rows ? of_row[1] : 0)};
    written.report_by_warp(to.largest);
}

/* Writes what lies within `to`. Neighbours trade pairs first, so that a quad fills a 32-byte sector. */
template <int COLUMNS> __device__ void write_head(const head_view &to, const fragment<COLUMNS> &values)
{
    if (to.largest)
        raise_largest(to, values);
    operand<COLUMNS> x = values.rounded();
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

/* The inverse of rotary(), for rows from `row` on. A head that is not padded has each pair in one lane. Rows
 * beyond the span take its last row's angles, so that all loads can start at once. */
template <int WIDTH>
__device__ void rotate_back(fragment<WIDTH> &x, const vl_tensor &angles, const vl_attention_span &span,
                            int row)
{
    constexpr int PAIRS = fragment<WIDTH>::SIZE / 2;
#pragma unroll
    for (int i = 0; i < PAIRS; i += 2) {
        int in_pack = max(span.first_query + min(row + lane_row(half_of(i)), span.queries - 1), 0);
        const float2 *first = reinterpret_cast<const float2 *>(
            address<float>(angles, {in_pack, element_column(i) + lane_column()}));
        float2 cosines = first[0], sines = first[WIDTH / 4];
#pragma unroll
        for (int j = 0; j < 2; j++) {
            float low = x.values[i + j], high = x.values[PAIRS + i + j];
            float cosine = j ? cosines.y : cosines.x, sine = j ? sines.y : sines.x;
            x.values[i + j] = low * cosine + high * sine;
            x.values[PAIRS + i + j] = high * cosine - low * sine;
        }
    }
}

} // namespace attention
