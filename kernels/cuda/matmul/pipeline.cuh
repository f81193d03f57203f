/* A matmul on Hopper whose epilogue runs under the next tile's multiplication.
 *
 * Beside the warps that load and multiply (steps.cuh), three finish: they get the tile in bf16 through shared
 * memory, and pass its chunks to the epilogue.
 *
 * Shared memory has room for half a tile. The other half waits in registers until the middle of the next.
 * Nothing follows a block's last tile, so the eight multiplying warps finish that one themselves. */
#pragma once

#include "kernels/cuda/matmul/finishing.cuh"

namespace pipeline
{

constexpr int FINISHING_WARPS = 3;
static_assert(THREADS == (1 + FINISHING_WARPS + MULTIPLYING_WARPS) * WARP);

template <typename Operands> struct storage {
    union {
        operand_tile<TILE_ROWS, Operands::TRANSPOSED_A> a[STAGES];
        half_side last_sides[2][2]; /* of both halves */
    };
    operand_tile<TILE_COLUMNS, Operands::TRANSPOSED_B> b[STAGES];
    half_side sides[2];
    hopper::ring<STAGES> steps;
    hopper::ring<1> halves;
    tile_queue tiles;
};

/* One side of B, in the largest copies that stay within a run. `in_run` is the place of `first` in its own.
 */
__device__ inline void load_runs(uint32_t to, const job &work, int first, int in_run, int depth,
                                 hopper::barrier &done)
{
    int run = work.side_spacing;
#pragma unroll 1
    for (int line = 0; line < SIDE;) {
        int lines = min(min(run - in_run, SIDE - line), PANEL);
        load_panel<false, true>(to + line * LINE_BYTES, work.b_parts[lines / CHUNK - 1], first + line, depth,
                                done);
        line += lines;
        in_run += lines;
        if (in_run == run) {
            in_run = 0;
            first += run;
        }
    }
}

template <typename Operands> __device__ void load_steps(storage<Operands> &shared, const job &work)
{
    uint32_t count = 0;
    each_tile<false>(shared.tiles, work, [&](int tile, uint32_t draw) {
        corner at(work, tile);
        /* One draw goes with each tile, so the last brings the counter round to 0. */
        uint32_t drawn =
            cluster_rank() == 0 ? atomicInc(work.draws, unsigned(work.down * work.across - 1)) : 0;
        int side = cluster_rank(), in_run = at.column % work.side_spacing;
        int columns[] = {work.in_result(at.column, side), work.in_result(at.column + PANEL, side)};
        bool by_runs = !Operands::TRANSPOSED_B && work.by_parts;
        for (int step = 0; step < work.steps; step++, count++) {
            hopper::barrier &full = shared.steps.await_empty(count);
            full.arrive_expecting(sizeof shared.a[0] + sizeof shared.b[0]);
            uint32_t a = shared_address(&shared.a[count % STAGES]),
                     b = shared_address(&shared.b[count % STAGES]);
            int depth = step * Operands::STEP_DEPTH;
            if (by_runs)
                load_runs(b + 2 * side * PANEL_BYTES, work, columns[0], in_run, depth, full);
#pragma unroll
            for (int panel = 0; panel < 2; panel++) {
                if (!by_runs)
                    load_panel<Operands::TRANSPOSED_B, true>(b + (2 * side + panel) * PANEL_BYTES, work.b,
                                                             columns[panel], depth, full);
                load_panel<Operands::TRANSPOSED_A, false>(a + panel * PANEL_BYTES, work.a,
                                                          at.row + panel * PANEL, depth, full);
            }
            if (side == 0 && step == work.steps / 2)
                shared.tiles.put(draw, gridDim.x / CLUSTER + drawn);
        }
    });
    await_releases(shared.steps, count);
}

/* Each lane has two neighbours of each of the tile's four panels. */
struct tile_bias {
    /* Unlike 0, -0 changes nothing that it is added to, and the compiler can leave such an addition out. */
    static constexpr uint32_t NONE = 0x80008000;
    uint32_t pairs[4] = {NONE, NONE, NONE, NONE};

    __device__ void load(const job &work, corner at)
    {
        const vl_tensor &bias = work.matmul.bias;
#pragma unroll
        for (int panel = 0; panel < 4; panel++) {
            int column = work.in_result(at.column + panel % 2 * PANEL + 2 * lane(), panel / 2);
            pairs[panel] =
                column < int(bias.columns) ? static_cast<const uint32_t *>(bias.data)[column / 2] : NONE;
        }
    }
};

template <bool BIASED>
__device__ operand<PANEL> rounded_panel(const fragment<TILE_COLUMNS> &sum, int panel, float scale,
                                        const tile_bias &bias)
{
    operand<PANEL> x;
#pragma unroll
    for (int piece = 0; piece < PANEL / 8; piece++) {
        uint32_t pair =
            BIASED ? __shfl_sync(ALL_LANES, bias.pairs[panel], 4 * piece + lane() % 4) : bias.NONE;
        float even = __uint_as_float(pair << 16), odd = __uint_as_float(pair & 0xffff0000u);
        const float *values = &sum.values[panel * PANEL / 2 + 4 * piece];
        x.pairs[2 * piece] = bf16_pair(values[0] * scale + even, values[1] * scale + odd);
        x.pairs[2 * piece + 1] = bf16_pair(values[2] * scale + even, values[3] * scale + odd);
    }
    return x;
}

__device__ inline float scale_of(const vl_matmul &matmul)
{
    float scale = matmul.scale == 0 ? 1 : matmul.scale;
    if (vl_is_fp8(matmul.a.dtype))
        scale *=
            vl_fp8_scale(matmul.a.dtype, *matmul.a.largest) * vl_fp8_scale(matmul.b.dtype, *matmul.b.largest);
    return scale;
}

__device__ inline void meet_multiplying_warps()
{
    asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLYING_WARPS * WARP) : "memory");
}

/* Returns the last tile, which it leaves in `last_sides`. */
template <typename Operands>
__device__ int multiply_tiles(storage<Operands> &shared, const job &work, int warp)
{
    fragment<TILE_COLUMNS> sum = {};
    operand<PANEL> left = {}, right = {};
    tile_bias bias;
    uint32_t count = 0, halves = 0;
    int last = 0;
    float scale = scale_of(work.matmul);
    auto hand_over = [&] {
        hopper::barrier &full = shared.halves.await_empty(halves++);
        shared.sides[0].write(16 * warp, left);
        shared.sides[1].write(16 * warp, right);
        __syncwarp();
        full.arrive();
    };
    auto round_halves = [&](auto biased, float factor) {
        constexpr bool BIASED = decltype(biased)::value;
        left = rounded_panel<BIASED>(sum, 0, factor, bias);
        right = rounded_panel<BIASED>(sum, 2, factor, bias);
        hand_over();
        left = rounded_panel<BIASED>(sum, 1, factor, bias);
        right = rounded_panel<BIASED>(sum, 3, factor, bias);
    };
    each_tile<true>(shared.tiles, work, [&](int tile, uint32_t draw) {
        /* The tensor cores wait for this, so it does no more than it must. */
        constexpr bool FP8 = Operands::DTYPE != VL_BF16;
        if (draw > 0 && (work.matmul.bias.data || (!FP8 && scale != 1)))
            round_halves(std::true_type(), scale);
        else if (draw > 0)
            round_halves(std::false_type(), FP8 ? scale : 1);
        for (int step = 0; step < work.steps; step++, count++) {
            /* An adapter's few columns leave the last step nearly empty. */
            if (int rest = work.depth - step * PANEL; rest > PANEL / 2)
                start_step(shared, sum, count, warp / 4, step > 0);
            else if (rest > PANEL / 4)
                start_step<PANEL / 2>(shared, sum, count, warp / 4, step > 0);
            else
                start_step<PANEL / 4>(shared, sum, count, warp / 4, step > 0);
            hopper::await_matmuls<1>();
            if (step > 0)
                release_in_cluster(shared.steps.empties[(count - 1) % STAGES]);
            if (step == work.steps / 2 && draw > 0)
                hand_over();
            if (step == work.steps / 2 && work.matmul.bias.data)
                bias.load(work, corner(work, tile));
        }
        hopper::await_matmuls<0>(sum);
        release_in_cluster(shared.steps.empties[(count - 1) % STAGES]);
        last = tile;
    });
    meet_multiplying_warps();
#pragma unroll
    for (int panel = 0; panel < 4; panel++)
        shared.last_sides[panel % 2][panel / 2].write(16 * warp,
                                                      rounded_panel<true>(sum, panel, scale, bias));
    return last;
}

/* All but the last tile, whose inputs are only asked into L2. Unless MEASURED, nothing reads the peaks, so
 * the compiler drops the work on them. */
template <bool MEASURED, typename Operands, typename Epilogue>
__device__ void finish_tiles(storage<Operands> &shared, const job &work, const Epilogue &epilogue)
{
    peak peaks[2];
    each_tile<true>(shared.tiles, work, [&](int tile, uint32_t draw) {
        corner at(work, tile);
        bool is_last = hopper::uniform(shared.tiles.await(draw)) >= work.down * work.across;
#pragma unroll 1
        for (int i = 0; i < 2; i++) {
            share<FINISHING_WARPS> mine(work, at, i);
            prefetch_inputs(epilogue, mine);
            if (is_last)
                continue;
            finish_half(shared.sides, epilogue, mine, peaks, [&] { shared.halves.await_full(2 * draw + i); });
            shared.halves.release(2 * draw + i);
        }
    });
    if (MEASURED)
        report_peaks(epilogue, peaks);
}

template <typename Operands, typename Epilogue>
__device__ void finish_last_tile(storage<Operands> &shared, const job &work, const Epilogue &epilogue,
                                 corner at)
{
    peak peaks[2];
#pragma unroll 1
    for (int i = 0; i < 2; i++)
        finish_half(shared.last_sides[i], epilogue, share<MULTIPLYING_WARPS>(work, at, i), peaks, [&] {
            if (i == 0)
                meet_multiplying_warps();
        });
    report_peaks(epilogue, peaks);
}

template <typename Operands, typename Epilogue>
__global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
    kernel(const __grid_constant__ job work, const __grid_constant__ Epilogue epilogue)
{
    storage<Operands> &shared = shared_storage<storage<Operands>>();
    if (threadIdx.x == 0) {
        shared.steps.initialise(1, CLUSTER * MULTIPLYING_WARPS);
        shared.halves.initialise(MULTIPLYING_WARPS, FINISHING_WARPS);
        shared.tiles.initialise();
    }
    publish_barriers();
    await_earlier_kernels();

    int warp = hopper::uniform(threadIdx.x / WARP);
    if (warp > FINISHING_WARPS) {
        hopper::claim_registers<176>();
        int last = multiply_tiles(shared, work, warp - FINISHING_WARPS - 1);
        finish_last_tile(shared, work, epilogue, corner(work, last));
    } else {
        hopper::give_up_registers<152>();
        if (warp < FINISHING_WARPS && (epilogue.largest[0] || epilogue.largest[1]))
            finish_tiles<true>(shared, work, epilogue);
        else if (warp < FINISHING_WARPS)
            finish_tiles<false>(shared, work, epilogue);
        else if (lane() == 0)
            load_steps(shared, work);
    }
}

/* Queues the matmul if it has these operands. It ignores the addend, and leaves `out` to the epilogue, which
 * has:
 *
 *     float *largest[2];          where its peaks go, or NULL
 *     vl_tensor inputs[INPUTS];   what it reads; each is optional
 *     place in_inputs(place);     where it reads them for a chunk of the result
 *     void finish(const result (&)[BATCH], peak *);
 *
 * If `pairing` is not 0, runs of so many columns alternate between left and right. */
template <typename Operands, typename Epilogue>
bool run(const vl_kernels *k, const vl_matmul &matmul, int pairing, const Epilogue &epilogue,
         int least_rows = TILE_ROWS)
{
    int64_t depth = vl_matmul_depth(&matmul), rows = matmul.out.rows, columns = matmul.out.columns;
    job work = {{}, {}, {}, matmul, vl_cuda_state(k)->draws};
    if (vl_cuda_state(k)->capability != 90 || matmul.a.dtype != Operands::DTYPE ||
        matmul.b.dtype != (Operands::DTYPE == VL_BF16 ? VL_BF16 : VL_F8_E4M3) ||
        matmul.transpose_a != Operands::TRANSPOSED_A || matmul.transpose_b == Operands::TRANSPOSED_B)
        return false;
    if (depth == 0 || rows < least_rows || columns < TILE_COLUMNS || !all_fast(matmul.bias) ||
        !map_operand(&work.a, matmul.a) || !map_operand(&work.b, matmul.b) || !pair_columns(work, pairing))
        return false;
    work.steps = int(vl_divide_up(depth, Operands::STEP_DEPTH));
    work.depth = int(vl_divide_up(depth * PANEL, Operands::STEP_DEPTH));
    work.down = int(vl_divide_up(rows, CLUSTER * TILE_ROWS));
    work.across = int(vl_divide_up(work.left_columns, work.tile_spacing));
    work.band = band_height(work);

    clear_largest(k, epilogue.largest[0]);
    clear_largest(k, epilogue.largest[1]);
    int clusters = VL_MIN(work.down * work.across, vl_cuda_state(k)->processors / CLUSTER);
    launch_early(k, "a fused matmul", kernel<Operands, Epilogue>,
                 {unsigned(clusters * CLUSTER), THREADS, sizeof(storage<Operands>)}, work, epilogue);
    return true;
}

} // namespace pipeline
