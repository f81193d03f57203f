/* The main loop of our matmuls on Hopper.
 *
 * A block stays on each multiprocessor and makes tiles of 128 x 256. Two blocks, one above the other, form a
 * cluster, and each loads half of B for both. Within a block, one thread loads the operands into a ring of
 * stages, a step of the sum at a time, and eight warps multiply them. */
#pragma once

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/tensor_cores/tensor_map.cuh"
#include "kernels/cuda/tensor_cores/tiles.cuh"

#include <type_traits>

namespace pipeline
{

using namespace tensor_cores;

constexpr int TILE_ROWS = 128, TILE_COLUMNS = 256, CLUSTER = 2, STAGES = 4;
constexpr int PANEL = 64, LINE_BYTES = 128, PANEL_BYTES = PANEL * LINE_BYTES; /* what one copy brings */
constexpr int MULTIPLYING_WARPS = 8, THREADS = hopper::GROUP_THREADS + MULTIPLYING_WARPS * WARP;

/* B is E4M3 if A is FP8. An operand is TRANSPOSED if its sum runs down its rows. */
template <vl_dtype A_DTYPE, bool TRANSPOSED_A_, bool TRANSPOSED_B_> struct operands {
    static constexpr vl_dtype DTYPE = A_DTYPE;
    static constexpr bool TRANSPOSED_A = TRANSPOSED_A_, TRANSPOSED_B = TRANSPOSED_B_;
    static constexpr int STEP_DEPTH = DTYPE == VL_BF16 ? 64 : 128;
};

template <int WIDTH, bool TRANSPOSED>
using operand_tile = std::conditional_t<TRANSPOSED, hopper::tile<PANEL, WIDTH>, hopper::tile<WIDTH, PANEL>>;

/* The tiles that a cluster takes. It draws them from a counter: while NCCL holds some multiprocessors, their
 * clusters start late, and must not keep a share of the work waiting.
 *
 * A slot has the tile and, in its lowest bit, whose round it is, so it needs no barrier. No warp is as many
 * as SLOTS tiles behind the loading thread, which the buffers between them hold back. */
struct tile_queue {
    static constexpr int SLOTS = 16;
    uint32_t slots[SLOTS];

    __device__ void initialise()
    {
        for (uint32_t &slot : slots)
            slot = 1;
    }

    /* To both blocks. */
    __device__ void put(uint32_t draw, uint32_t tile)
    {
#pragma unroll
        for (int block = 0; block < CLUSTER; block++)
            asm volatile("{\n"
                         ".reg .b32 there;\n"
                         "mapa.shared::cluster.u32 there, %0, %1;\n"
                         "st.relaxed.cluster.shared::cluster.u32 [there], %2;\n"
                         "}" ::"r"(shared_address(&slots[draw % SLOTS])),
                         "r"(block), "r"(tile << 1 | draw / SLOTS % 2)
                         : "memory");
    }

    __device__ int await(uint32_t draw)
    {
        uint32_t slot;
        asm volatile("{\n"
                     ".reg .pred stale;\n"
                     ".reg .b32 round;\n"
                     "again: ld.relaxed.cluster.shared::cta.u32 %0, [%1];\n"
                     "and.b32 round, %0, 1;\n"
                     "setp.ne.u32 stale, round, %2;\n"
                     "@stale bra again;\n"
                     "}"
                     : "=&r"(slot)
                     : "r"(shared_address(&slots[draw % SLOTS])), "r"(draw / SLOTS % 2)
                     : "memory");
        return int(slot >> 1);
    }
};

__device__ inline int cluster_rank()
{
    return blockIdx.x % CLUSTER;
}

/* All threads call this once the first has initialised the block's barriers. */
__device__ inline void publish_barriers()
{
    if (threadIdx.x == 0) {
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        hopper::publish_shared_writes();
    }
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/* For the loading thread, after `count` steps. The other block's warps arrive on these barriers, so this
 * block must outlive them. */
__device__ inline void await_releases(hopper::ring<STAGES> &steps, uint32_t count)
{
    for (int stage = 0; stage < STAGES; stage++)
        steps.await_empty(count + stage);
}

/* With SHARED, the panel and its arrival reach both blocks. What lies outside the tensor becomes zeros. */
template <bool TRANSPOSED, bool SHARED>
__device__ void load_panel(uint32_t to, const CUtensorMap &from, int first, int depth, hopper::barrier &done)
{
    int x = TRANSPOSED ? first : depth, y = TRANSPOSED ? depth : first;
    if constexpr (SHARED)
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
                     ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                     "l"(&from), "r"(x), "r"(y), "r"(shared_address(&done)), "h"(uint16_t((1 << CLUSTER) - 1))
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                     "l"(&from), "r"(x), "r"(y), "r"(shared_address(&done))
                     : "memory");
}

__device__ inline void prefetch_box(const CUtensorMap &from, int column, int row)
{
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.tile [%0, {%1, %2}];" ::"l"(&from), "r"(column),
                 "r"(row));
}

/* One arrival for the warp, in each block. */
__device__ inline void release_in_cluster(hopper::barrier &empty)
{
    if (lane() < CLUSTER)
        asm volatile("{\n"
                     ".reg .b32 there;\n"
                     "mapa.shared::cluster.u32 there, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [there];\n"
                     "}" ::"r"(shared_address(&empty)),
                     "r"(lane())
                     : "memory");
}

/* The instruction names each of its 128 registers. */
#define TEN(t) \
    "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define EIGHT(x)                                                                                      \
    "+f"((x)[0]), "+f"((x)[1]), "+f"((x)[2]), "+f"((x)[3]), "+f"((x)[4]), "+f"((x)[5]), "+f"((x)[6]), \
        "+f"((x)[7])
#define THIRTY_TWO(x) EIGHT(x), EIGHT((x) + 8), EIGHT((x) + 16), EIGHT((x) + 24)
// clang-format off
#define WIDE_WGMMA(shape_and_types, turns)                                                                 \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %130, 0;\n"                                         \
                 "wgmma.mma_async.sync.aligned.m64n256" shape_and_types " {" TEN() TEN(1) TEN(2) TEN(3)    \
                 TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, " \
                 "%125, %126, %127}, %128, %129, add, 1, 1" turns ";\n}"                                   \
                 : THIRTY_TWO(sum.values), THIRTY_TWO(sum.values + 32), THIRTY_TWO(sum.values + 64),       \
                   THIRTY_TWO(sum.values + 96)                                                             \
                 : "l"(a), "l"(b), "r"(int(add)), "n"(+Operands::TRANSPOSED_A), "n"(+Operands::TRANSPOSED_B))
// clang-format on

template <typename Operands>
__device__ void multiply_add(fragment<TILE_COLUMNS> &sum, uint64_t a, uint64_t b, bool add)
{
    if constexpr (Operands::DTYPE == VL_BF16)
        WIDE_WGMMA("k16.f32.bf16.bf16", ", %131, %132");
    else if constexpr (Operands::DTYPE == VL_F8_E4M3)
        WIDE_WGMMA("k32.f32.e4m3.e4m3", "");
    else
        WIDE_WGMMA("k32.f32.e5m2.e4m3", "");
}

#undef TEN
#undef EIGHT
#undef THIRTY_TWO
#undef WIDE_WGMMA

/* Two FP8 codes take the place of one bf16 value, so the same descriptors serve both. */
template <bool TRANSPOSED, typename Tile> __device__ uint64_t descriptor(const Tile &x, int first, int depth)
{
    if constexpr (TRANSPOSED)
        return x.over_rows(first).at(depth).descriptor;
    else
        return x.over_columns(first).at(depth).descriptor;
}

/* Multiplies the first DEPTH of a stage. */
template <int DEPTH = PANEL, typename Operands, template <typename> typename Storage>
__device__ void start_step(Storage<Operands> &shared, fragment<TILE_COLUMNS> &sum, uint32_t count, int group,
                           bool add)
{
    shared.steps.await_full(count);
    hopper::begin_matmuls(sum);
#pragma unroll
    for (int depth = 0; depth < DEPTH; depth += 16)
        multiply_add<Operands>(
            sum, descriptor<Operands::TRANSPOSED_A>(shared.a[count % STAGES], group * PANEL, depth),
            descriptor<Operands::TRANSPOSED_B>(shared.b[count % STAGES], 0, depth), add || depth > 0);
    hopper::commit_matmuls();
}

/* Only lines of LINE_BYTES are permuted as a tile's are. */
inline bool map_operand(CUtensorMap *map, const vl_tensor &x, int lines = PANEL, int line_bytes = LINE_BYTES)
{
    cuuint32_t size = cuuint32_t(vl_dtype_size(x.dtype));
    const cuuint64_t sizes[] = {cuuint64_t(x.columns), cuuint64_t(x.rows)},
                     strides[] = {cuuint64_t(x.stride) * size};
    const cuuint32_t box[] = {line_bytes / size, cuuint32_t(lines)}, steps[] = {1, 1};
    CUtensorMapDataType type = size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                               : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                           : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    auto encode = vl_cuda_map_encoder();
    return encode && (reinterpret_cast<uintptr_t>(x.data) | strides[0]) % 16 == 0 &&
           encode(map, type, 2, x.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  line_bytes == LINE_BYTES ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

} // namespace pipeline
