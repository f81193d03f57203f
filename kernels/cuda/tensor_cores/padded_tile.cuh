/* Tiles in shared memory as cp.async fills them and mma.sync reads them, on every card. */
#pragma once

#include "kernels/cuda/tensor_cores/fragments.cuh"

#include <cuda_bf16.h>

namespace tensor_cores
{

/* Starts to copy so many bytes, or to clear them. Fewer than 16 must be CACHED in L1. */
template <int BYTES = 16, bool CACHED = false>
__device__ void copy_or_clear(void *to, const void *from, bool copy)
{
    if constexpr (CACHED)
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
                     "n"(BYTES), "r"(copy ? BYTES : 0)
                     : "memory");
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from),
                     "n"(BYTES), "r"(copy ? BYTES : 0)
                     : "memory");
}

/* Ends a group of this thread's copies. */
__device__ inline void commit_loads()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all but its latest PENDING groups. */
template <int PENDING> __device__ void await_loads()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Afterwards all copies have landed, and no warp still reads what it read before. */
__device__ inline void finish_loads()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

template <int ROWS, int WIDTH> struct alignas(16) padded_tile {
    __nv_bfloat16 values[ROWS][WIDTH + 8]; /* the spare 16 bytes put any eight rows in different banks */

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

} // namespace tensor_cores
