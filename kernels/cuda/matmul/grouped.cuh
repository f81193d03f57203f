/* Grouped matmuls on tensor cores. A block makes a tile of 128 x 256 for one group, which it finds from the
 * offsets on the device; the grid is as large as the worst case needs. cp.async brings the operands, and
 * clears what lies outside the group. An engine multiplies them: mma.sync in grouped.cu, and wgmma in
 * grouped_sm90.cu. */
#pragma once

#include "kernels/cuda/tensor_cores/padded_tile.cuh"

extern "C" {
#include "kernels/operations/grouped_matmul.h"
}

namespace grouped
{

using namespace tensor_cores;

constexpr int TILE_ROWS = 128, TILE_COLUMNS = 256, PANEL = 64, LINE_BYTES = 2 * PANEL, WARPS = 8,
              THREADS = WARPS * WARP;

/* An operand is transposed if its sum runs down its rows. If `a` is, the job is the matrices' gradient: the
 * groups then share out the sum, and their results lie below each other. */
struct job {
    vl_row_groups groups;
    vl_accumulator out;
    vl_tensor a, b;
    bool transposed_a, transposed_b;
    float scale;
};

/* The views of one group. */
struct group_views {
    vl_tensor a, b;
    int first_row, rows, depth; /* of the result, and of its sums */

    __device__ group_views(const job &work, int group) : a(work.a), b(work.b)
    {
        int first = work.groups.offsets[group], count = work.groups.offsets[group + 1] - first;
        int b_rows = work.transposed_a ? count : int(b.rows) / work.groups.count;
        a.data = address<uint16_t>(a, {first, 0}), a.rows = count;
        b.data = address<uint16_t>(b, {work.transposed_a ? first : group * b_rows, 0}), b.rows = b_rows;
        rows = work.transposed_a ? int(a.columns) : count;
        first_row = work.transposed_a ? group * rows : first;
        depth = work.transposed_a ? count : int(a.columns);
    }
};

/* One step's part of an operand, as WIDTH lines of 128 bytes: its rows, or if it is transposed, the rows of
 * each panel of 64 columns in turn. A line's 16-byte pieces are permuted as in hopper::tile. */
template <int WIDTH, bool TRANSPOSED> struct alignas(1024) lines {
    char bytes[WIDTH * LINE_BYTES];

    __device__ void load(const vl_tensor &x, int first, int depth)
    {
        int own_line = threadIdx.x / 8, piece = threadIdx.x % 8;
        int own_row = (TRANSPOSED ? depth : first) + own_line,
            own_column = (TRANSPOSED ? first : depth) + piece * CHUNK;
        uint32_t to = shared_address(bytes) + own_line * LINE_BYTES + (piece ^ own_line % 8) * 16;
#pragma unroll
        for (int line = 0; line < WIDTH; line += THREADS / 8) {
            int row = own_row + (TRANSPOSED ? line % PANEL : line);
            int column = own_column + (TRANSPOSED ? line / PANEL * PANEL : 0);
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + line * LINE_BYTES),
                         "l"(address<uint16_t>(x, {row, column})),
                         "r"(row < int(x.rows) && column < int(x.columns) ? 16 : 0)
                         : "memory");
        }
    }
};

template <bool TRANSPOSED_A, bool TRANSPOSED_B> struct stage {
    lines<TILE_ROWS, TRANSPOSED_A> a;
    lines<TILE_COLUMNS, TRANSPOSED_B> b;
};

/* Each group's rows are cut into tiles of their own. Returns the group, or -1, and makes `tile` count within
 * it. */
__device__ inline int group_of_tile(const vl_row_groups &groups, int &tile)
{
    for (int first = 0; first < groups.count; first += WARP) {
        int group = min(first + lane(), groups.count),
            rows = groups.offsets[min(group + 1, groups.count)] - groups.offsets[group];
        int own = (rows + TILE_ROWS - 1) / TILE_ROWS, end = running_sum(own);
        int holder = __ffs(__ballot_sync(ALL_LANES, tile < end)) - 1;
        tile -= __shfl_sync(ALL_LANES, holder < 0 ? end : end - own, holder < 0 ? WARP - 1 : holder);
        if (holder >= 0)
            return first + holder;
    }
    return -1;
}

/* A warp's 16 x 64 sums pass through shared memory, so that each lane writes whole chunks. */
struct outlet {
    float values[16][PANEL + 8];

    __device__ void put(const float *sums)
    {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < PANEL / 2; i += 2)
            *reinterpret_cast<float2 *>(&values[lane_row(half_of(i))][element_column(i) + lane_column()]) = {
                sums[i], sums[i + 1]};
        __syncwarp();
    }

    template <bool FAST>
    __device__ void drain(const job &work, int first_row, int rows, int first_column) const
    {
        int piece = lane() % 8 * CHUNK,
            count = min(int(work.out.tensor.columns) - first_column - piece, CHUNK);
#pragma unroll(FAST ? 4 : 1)
        for (int row = lane() / 8; row < 16; row += WARP / 8) {
            if (row >= rows || count <= 0)
                continue;
            place at = {first_row + row, first_column + piece, count};
            const float4 *fours = reinterpret_cast<const float4 *>(&values[row][piece]);
            chunk<false> sums = joined(fours[0], fours[1]);
#pragma unroll
            for (float &sum : sums.values)
                sum *= work.scale;
            accumulate(work.out, at, load_sum<FAST>(work.out, at), sums.values);
        }
    }
};

/* An engine has STAGES buffers, of which AHEAD are being filled. It may start() on a stage before the next
 * load, and must have left the one that this load fills. After its last finish() and end(), sums(i) is one of
 * four blocks of 16 x 64, at row(i) and column(i) of the tile. */
template <typename Engine>
__global__ void __launch_bounds__(THREADS, 1) kernel(const __grid_constant__ job work)
{
    auto &stages = shared_storage<typename Engine::stage_type[Engine::STAGES]>();
    int tile = blockIdx.y, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    await_earlier_kernels();
    int group = work.transposed_a ? blockIdx.z : group_of_tile(work.groups, tile);
    if (group < 0)
        return;
    group_views views(work, group);
    int row = tile * TILE_ROWS, column = blockIdx.x * TILE_COLUMNS, steps = (views.depth + PANEL - 1) / PANEL;
    if (steps == 0 && !work.out.empty)
        return;

    auto load_step = [&](int step) {
        if (step < steps) {
            stages[step % Engine::STAGES].a.load(views.a, row, step * PANEL);
            stages[step % Engine::STAGES].b.load(views.b, column, step * PANEL);
        }
        commit_loads();
    };
    Engine engine = {warp};
#pragma unroll 1
    for (int step = 0; step < Engine::AHEAD; step++)
        load_step(step);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        await_loads<Engine::AHEAD - 1>();
        engine.start(stages[step % Engine::STAGES]);
        load_step(step + Engine::AHEAD);
        engine.finish(stages[step % Engine::STAGES]);
    }
    engine.end();
    __syncthreads();

    outlet &own = shared_storage<outlet[WARPS]>()[warp];
    bool fast = work.out.tensor.dtype == VL_BF16 && work.out.tensor.columns % CHUNK == 0 &&
                (reinterpret_cast<uintptr_t>(work.out.tensor.data) | work.out.tensor.stride * 2) % 16 == 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int top = row + engine.row(i);
        own.put(engine.sums(i));
        if (fast)
            own.drain<true>(work, views.first_row + top, views.rows - top, column + engine.column(i));
        else
            own.drain<false>(work, views.first_row + top, views.rows - top, column + engine.column(i));
    }
}

template <template <bool, bool> typename Engine> void run(const vl_kernels *k, const job &work)
{
    int64_t rows = work.a.rows, count = work.groups.count;
    int64_t down =
        work.transposed_a ? vl_divide_up(work.a.columns, TILE_ROWS) : VL_MIN(rows / TILE_ROWS + count, rows);
    dim3 grid(unsigned(vl_divide_up(work.out.tensor.columns, TILE_COLUMNS)), unsigned(down),
              work.transposed_a ? unsigned(count) : 1);
    launch_early(k, "grouped_matmul",
                 work.transposed_a   ? kernel<Engine<true, true>>
                 : work.transposed_b ? kernel<Engine<false, true>>
                                     : kernel<Engine<false, false>>,
                 {grid, THREADS, int(Engine<true, true>::STAGES * sizeof(stage<true, true>))}, work);
}

void run_on_hopper(const vl_kernels *k, const job &work);

} // namespace grouped
