/* How the kernels of dropped.cu hold a wide tensor: in patches, each a chunk of four rows, whose dropout mask
 * is one word. Each warp fetches its own through shared memory, and waits for no other. */
#pragma once

#include "kernels/cuda/tensor_cores/padded_tile.cuh"

extern "C" {
#include "kernels/common/dropped.h"
}

namespace patches
{

using namespace tensor_cores;

constexpr int PATCH_ROWS = 4;

/* A chunk of a row, in pairs. */
struct alignas(16) values {
    uint32_t pairs[CHUNK / 2];

    /* Starts a copy to shared memory; of zeros, unless `inside`. REUSED ones pass through the L1 cache. */
    template <bool REUSED> __device__ void fetch(const vl_tensor &x, int row, int column, bool inside)
    {
        copy_or_clear<sizeof pairs, REUSED>(this, address<uint16_t>(x, {row, column}), inside);
    }

    __device__ uint4 bits() const
    {
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }

    /* Value i of this row and of another, as a pair. */
    __device__ uint32_t above(const values &next, int i) const
    {
        return __byte_perm(pairs[i / 2], next.pairs[i / 2], i % 2 ? 0x7632 : 0x5410);
    }
};

/* 16 rows of 64 values. Eight neighbouring lanes copy a row, as memory wants it, and the chunks are permuted
 * so that the warp also reads patches from different banks. */
struct strip_step {
    static constexpr int ROWS = 4 * PATCH_ROWS, COLUMNS = 8 * CHUNK;
    values chunks[ROWS][COLUMNS / CHUNK];

    __device__ values &at(int row, int chunk)
    {
        return chunks[row][chunk ^ row / PATCH_ROWS * 2 ^ row % 2 * 4];
    }

    /* Calls move(chunk, its place in the tensor) for this lane's share of the part from `top` and `left` on.
     */
    template <typename Move>
    __device__ void each_copied(int top, int left, int end_row, int end_column, Move move)
    {
        int chunk = lane() % 8, column = left + chunk * CHUNK, rows = column < end_column ? end_row - top : 0;
#pragma unroll
        for (int i = 0, row = lane() / 8; i < ROWS / 4; i++, row += 4)
            move(at(row, chunk), place{top + row, column, row < rows ? CHUNK : 0});
    }

    template <bool REUSED>
    __device__ void fetch(const vl_tensor &x, int top, int left, int end_row, int end_column)
    {
        each_copied(top, left, end_row, end_column, [&](values &to, place from) {
            to.fetch<REUSED>(x, int(from.row), int(from.column), from.count > 0);
        });
    }
};

/* Calls use(slots, place) for places from `first` on, in a warp's ring of slots, after fetch(slots, place)
 * has filled them. That runs ahead, and also beyond the end. */
template <int STAGES, typename Slots, typename Fetch, typename Use>
__device__ void each_step(int first, int end, int stride, Fetch fetch, Use use)
{
    Slots *ring = &shared_storage<Slots>() + threadIdx.x / WARP * STAGES;
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) {
        fetch(ring[stage], first + stage * stride);
        commit_loads();
    }
#pragma unroll 1
    for (int stage = 0; first < end; first += stride, stage = stage == STAGES - 1 ? 0 : stage + 1) {
        fetch(ring[stage == 0 ? STAGES - 1 : stage - 1], first + (STAGES - 1) * stride);
        commit_loads();
        await_loads<STAGES - 1>();
        __syncwarp();
        use(ring[stage], first);
        __syncwarp();
    }
    await_loads<0>();
    __syncwarp();
}

/* A bit for each kept element of a patch. One shift brings four neighbours' to the tops of the bytes. */
struct mask {
    uint32_t bits;

    static __device__ constexpr uint32_t bit(int row, int column)
    {
        return 0x80u << column % 4 * 8 >> (2 * row + column / 4);
    }

    __device__ void apply(values (&patch)[PATCH_ROWS]) const
    {
#pragma unroll
        for (int row = 0; row < PATCH_ROWS; row++)
#pragma unroll
            for (int pair = 0; pair < CHUNK / 2; pair++) {
                uint32_t halves; /* each filled with the top bit of a byte */
                asm("prmt.b32 %0, %1, 0, %2;"
                    : "=r"(halves)
                    : "r"(bits << (2 * row + pair / 2)), "r"(pair % 2 ? 0xbbaa : 0x9988));
                patch[row].pairs[pair] &= halves;
            }
    }
};

/* One round of vl_random(), written so that it takes seven instructions. */
__device__ uint2 mixed(uint2 x, int shift, uint64_t factor)
{
    uint32_t low = x.x ^ __funnelshift_r(x.x, x.y, shift), high = x.y ^ x.y >> shift;
    asm("{\n"
        ".reg .b64 product;\n"
        "mul.wide.u32 product, %2, %4;\n"
        "mov.b64 {%0, %1}, product;\n"
        "mad.lo.u32 %1, %2, %5, %1;\n"
        "mad.lo.u32 %1, %3, %4, %1;\n"
        "}"
        : "=&r"(x.x), "=&r"(x.y)
        : "r"(low), "r"(high), "r"(uint32_t(factor)), "r"(uint32_t(factor >> 32)));
    return x;
}

/* Draws the masks of a patch's rows, as vl_dropped() does. */
struct row_keys {
    uint64_t keys[PATCH_ROWS];

    __device__ row_keys(const vl_dropout &dropout, int row, int rows)
    {
#pragma unroll
        for (int i = 0; i < PATCH_ROWS; i++)
            keys[i] = dropout.row_keys[min(row + i, rows - 1)] + dropout.key;
    }

    /* An element stays if the upper half of its draw is at least `least_kept`. */
    __device__ mask draw(int column, uint32_t least_kept) const
    {
        mask kept = {};
#pragma unroll
        for (int row = 0; row < PATCH_ROWS; row++) {
            uint64_t state = keys[row] + uint32_t(column) * VL_RANDOM_STEP;
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                asm("add.u64 %0, %0, %1;" : "+l"(state) : "n"(VL_RANDOM_STEP));
                uint2 bits = mixed({uint32_t(state), uint32_t(state >> 32)}, 30, VL_RANDOM_FIRST_FACTOR);
                asm("{\n"
                    ".reg .pred stays;\n"
                    "setp.ge.u32 stays, %1, %2;\n"
                    "@stays add.u32 %0, %0, %3;\n"
                    "}"
                    : "+r"(kept.bits)
                    : "r"(mixed(bits, 27, VL_RANDOM_SECOND_FACTOR).y), "r"(least_kept),
                      "r"(mask::bit(row, i)));
            }
        }
        return kept;
    }
};

} // namespace patches
