/* Tiles in shared memory as the copy engine (TMA) writes them and wgmma reads them. */
#pragma once

#include "kernels/cuda/tensor_cores/barriers.cuh"
#include "kernels/cuda/tensor_cores/wgmma.cuh"

namespace hopper
{

/* One thread starts the copy, from device memory. */
template <typename T> __device__ void load_whole(T &to, const T &from, barrier &done)
{
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            shared_address(&to)),
        "l"(&from), "n"(sizeof(T)), "r"(shared_address(&done))
        : "memory");
}

/* To four aligned floats in device memory, atomically. */
__device__ inline void add_four(void *sums, float4 x)
{
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(x.x), "f"(x.y), "f"(x.z),
                 "f"(x.w)
                 : "memory");
}

/* ROWS x WIDTH values, as panels of PANEL columns side by side. Within a panel, the 16-byte pieces of each
 * row are permuted by the row's address, which spreads a column over the banks. */
template <int ROWS, int WIDTH> struct alignas(1024) tile {
    static constexpr int PANEL = WIDTH % 64 == 0 ? 64 : 32;
    static constexpr int PANELS = (WIDTH + PANEL - 1) / PANEL, PITCH = 2 * PANEL, PANEL_BYTES = ROWS * PITCH;
    static_assert(PANEL_BYTES % 1024 == 0, "a copy must bring as many bytes as the tile has");
    char panels[PANELS][PANEL_BYTES];

    template <bool TRANSPOSED> struct operands {
        uint32_t start; /* an address in units of 16 bytes */

        __device__ shared_operand<TRANSPOSED> at(int depth) const
        {
            constexpr uint64_t swizzle = PANEL == 64 ? 1 : 2;
            constexpr uint64_t next_eight_rows = 8 * PITCH / 16;
            constexpr uint32_t next_panel = TRANSPOSED ? PANEL_BYTES / 16 : 1;
            uint32_t step = (TRANSPOSED ? offset(depth, 0) : offset(0, depth)) / 16;
            return {swizzle << 62 | next_eight_rows << 32 | (start + (step + (next_panel << 16)))};
        }
    };

    /* For a matmul over the columns, of the rows from `row` on. */
    __device__ operands<false> over_columns(int row = 0) const
    {
        return {start() + offset(row, 0) / 16};
    }

    /* For a matmul over the rows, of the columns from `column` on, which starts a panel. */
    __device__ operands<true> over_rows(int column = 0) const
    {
        return {start() + offset(0, column) / 16};
    }

    /* A warp's 16 rows from `row` on. */
    __device__ operand<WIDTH> read(int row) const
    {
        operand<WIDTH> x;
#pragma unroll
        for (int column = 0; column < WIDTH; column += 16) {
            uint32_t *pairs = &x.pairs[column / 4];
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                         : "r"(lane_address(row, column))
                         : "memory");
        }
        return x;
    }

    __device__ void write(int row, const operand<WIDTH> &x)
    {
#pragma unroll
        for (int column = 0; column < WIDTH; column += 16) {
            const uint32_t *pairs = x.at(column);
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                             lane_address(row, column)),
                         "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                         : "memory");
        }
    }

  private:
    __device__ uint32_t start() const
    {
        return shared_address(this) / 16 % (1 << 14);
    }

    /* Before the permutation. */
    static __device__ uint32_t offset(uint32_t row, uint32_t column)
    {
        return column / PANEL * PANEL_BYTES + row * PITCH + column % PANEL * 2;
    }

    /* What this lane points at when the warp moves 16 x 16 values. */
    __device__ uint32_t lane_address(int row, int column) const
    {
        uint32_t plain = offset(row + lane() % 16, lane() / 16 * 8);
        uint32_t permuted = plain ^ (plain / 128 % (PITCH / 16) * 16);
        return shared_address(this) + (permuted ^ offset(0, column % PANEL)) + column / PANEL * PANEL_BYTES;
    }
};

} // namespace hopper
