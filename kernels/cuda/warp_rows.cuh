/* Kernels that need sums along a row: with a warp for each row, or a team of lanes for each head. */
#pragma once

#include "kernels/cuda/elements.cuh"

constexpr int ROW_WARPS = 8, ROW_THREADS = ROW_WARPS * WARP;

template <typename Operation>
__global__ void __launch_bounds__(ROW_THREADS)
    row_kernel(const __grid_constant__ Operation operation, int rows)
{
    int row = blockIdx.x * ROW_WARPS + threadIdx.x / WARP;
    await_earlier_kernels();
    if (row < rows)
        operation.run(row);
}

/* Calls `operation.run(row)` with a whole warp. */
template <typename Operation>
static void each_row(const vl_kernels *k, const char *name, int64_t rows, const Operation &operation)
{
    launch_early(k, name, row_kernel<Operation>, {unsigned(vl_divide_up(rows, ROW_WARPS)), ROW_THREADS},
                 operation, int(rows));
}

/* The lanes that hold a head, a chunk each: a power of two. 0, and a failure, if a warp is too few. */
static inline int team_for(const vl_kernels *k, const char *name, int64_t head_size)
{
    int team = 1;
    while (team * CHUNK < head_size)
        team *= 2;
    if (team > WARP)
        vl_cuda_fail(k, name, "its heads are wider than 256");
    return team > WARP ? 0 : team;
}

/* A FAST load, too, may then have nothing to read. */
template <bool FAST> static inline __device__ chunk<FAST> load_if_any(const vl_tensor &x, place at)
{
    return at.count > 0 ? load<FAST>(x, at) : chunk<FAST>{};
}
