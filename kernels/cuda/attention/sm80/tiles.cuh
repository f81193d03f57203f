/* Tiles in shared memory, filled by cp.async, and a warp's matmuls with them through mma.sync. */
#pragma once

#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/tensor_cores/padded_tile.cuh"

namespace attention::sm80
{

constexpr int THREADS = 128;
constexpr int TILE = 64; /* rows: a strip of 16 for each warp */

__device__ inline int warp()
{
    return threadIdx.x / 32;
}

template <int ROWS, int WIDTH> struct tile : padded_tile<ROWS, WIDTH> {
    /* Starts the block's copy. What lies outside `from` is not read, and becomes zeros. */
    __device__ void load(const head_view &from)
    {
        int own_row = threadIdx.x / 8, own_column = threadIdx.x % 8 * 8;
        const bf16 *source = from.row(own_row) + own_column;
#pragma unroll
        for (int row = 0; row < ROWS; row += THREADS / 8, source += THREADS / 8 * from.stride) {
#pragma unroll
            for (int column = 0; column < WIDTH; column += 64)
                if (column + own_column < WIDTH)
                    copy_or_clear(&this->values[row + own_row][column + own_column], source + column,
                                  row < from.rows - own_row && column + own_column < from.columns);
        }
    }
};

/* sums += (the warp's strips of a) * transpose(b) */
template <int STRIPS, int ROWS, int WIDTH>
__device__ void add_dots(fragment<ROWS> *sums, const tile<STRIPS * TILE, WIDTH> &a,
                         const tile<ROWS, WIDTH> &b)
{
#pragma unroll
    for (int column = 0; column < WIDTH; column += 16) {
        operand<16> left[STRIPS];
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            left[strip] = a.template blocks<false>(16 * (warp() * STRIPS + strip), column);
#pragma unroll
        for (int row = 0; row < ROWS; row += 16) {
            operand<16> right = b.template blocks<false>(row, column);
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                mma(&sums[strip].values[row / 2], left[strip].pairs, right.pairs[0], right.pairs[2]);
                mma(&sums[strip].values[row / 2 + 4], left[strip].pairs, right.pairs[1], right.pairs[3]);
            }
        }
    }
}

/* sums += a * (the columns of b from `first` on), for each strip */
template <int STRIPS, int PART, int ROWS, int WIDTH>
__device__ void add_matmul(fragment<PART> *sums, const operand<ROWS> *a, const tile<ROWS, WIDTH> &b,
                           int first = 0)
{
#pragma unroll
    for (int row = 0; row < ROWS; row += 16) {
#pragma unroll
        for (int column = 0; column < PART; column += 16) {
            operand<16> right = b.template blocks<true>(row, first + column);
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                const uint32_t *left = a[strip].at(row);
                mma(&sums[strip].values[column / 2], left, right.pairs[0], right.pairs[1]);
                mma(&sums[strip].values[column / 2 + 4], left, right.pairs[2], right.pairs[3]);
            }
        }
    }
}

} // namespace attention::sm80
