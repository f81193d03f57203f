/* Tiles in shared memory, filled by cp.async, and a warp's matmuls with them through mma.sync. */
#pragma once

#include "kernels/cuda/attention/softmax.cuh"

namespace attention::sm80
{

constexpr int THREADS = 128;
constexpr int TILE = 64; /* rows: a strip of 16 for each warp */

__device__ inline int warp()
{
    return threadIdx.x / 32;
}

/* Starts to copy 16 bytes, or to clear them. */
__device__ inline void copy_or_clear(bf16 *to, const bf16 *from, bool copy)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(copy ? 16 : 0)
                 : "memory");
}

/* Afterwards all copies have landed, and no warp still reads what it read before. */
__device__ inline void finish_loads()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

template <int ROWS, int WIDTH> struct alignas(16) tile {
    bf16 values[ROWS][WIDTH + 8]; /* the spare 16 bytes put any eight rows in different banks */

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
                    copy_or_clear(&values[row + own_row][column + own_column], source + column,
                                  row < from.rows - own_row && column + own_column < from.columns);
        }
    }

    /* 16 x 16 values as four 8 x 8 blocks: upper left, lower left, upper right, lower right. */
    template <bool TRANSPOSE_EACH> __device__ operand<16> blocks(int row, int column) const
    {
        uint32_t address = shared_address(&values[row + lane() % 16][column + lane() / 16 * 8]);
        operand<16> x;
        if (TRANSPOSE_EACH)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(x.pairs[0]), "=r"(x.pairs[1]), "=r"(x.pairs[2]), "=r"(x.pairs[3])
                         : "r"(address));
        else
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(x.pairs[0]), "=r"(x.pairs[1]), "=r"(x.pairs[2]), "=r"(x.pairs[3])
                         : "r"(address));
        return x;
    }
};

/* sums += (the warp's strips of a) * transpose(b) */
template <int STRIPS, int WIDTH>
__device__ void add_dots(fragment<TILE> *sums, const tile<STRIPS * TILE, WIDTH> &a,
                         const tile<TILE, WIDTH> &b)
{
#pragma unroll
    for (int column = 0; column < WIDTH; column += 16) {
        operand<16> left[STRIPS];
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            left[strip] = a.template blocks<false>(16 * (warp() * STRIPS + strip), column);
#pragma unroll
        for (int row = 0; row < TILE; row += 16) {
            operand<16> right = b.template blocks<false>(row, column);
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                mma(&sums[strip].values[row / 2], left[strip].pairs, right.pairs[0], right.pairs[2]);
                mma(&sums[strip].values[row / 2 + 4], left[strip].pairs, right.pairs[1], right.pairs[3]);
            }
        }
    }
}

/* sums += a * b, for each strip */
template <int STRIPS, int WIDTH>
__device__ void add_matmul(fragment<WIDTH> *sums, const operand<TILE> *a, const tile<TILE, WIDTH> &b)
{
#pragma unroll
    for (int row = 0; row < TILE; row += 16) {
#pragma unroll
        for (int column = 0; column < WIDTH; column += 16) {
            operand<16> right = b.template blocks<true>(row, column);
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
