/* A matmul on Hopper whose epilogue runs under the next tile's multiplication.
 *
 * Beside the warps that load and multiply (steps.cuh), three finish: they get the tile in bf16 through shared
 * memory, and pass its chunks to the epilogue.
 *
 * Shared memory has room for half a tile. The other half waits in registers until the middle of the next. */
#pragma once

#include "kernels/cuda/matmul/steps.cuh"

namespace pipeline
{

constexpr int SIDE = TILE_COLUMNS / 2, FINISHING_WARPS = 3;
static_assert(THREADS == (1 + FINISHING_WARPS + MULTIPLYING_WARPS) * WARP);
constexpr int BAND = 8; /* clusters go down a band of so many before across, to share their operands in L2 */

/* A tile has a left and a right side. They are neighbours, unless the result's columns are paired: then runs
 * of left and right columns alternate, and a tile's own columns count the left ones alone. */
struct job {
    CUtensorMap a, b;
    CUtensorMap b_parts[PANEL / CHUNK]; /* copies of 8, 16, ... lines, for runs that end inside panels */
    vl_matmul matmul;
    unsigned *draws;
    int steps, down, across; /* steps in a sum; clusters' tiles in the result */
    int tile_spacing, side_spacing, left_columns;
    int depth; /* of a sum, in which two FP8 codes count as one */
    bool by_parts;
    uint32_t inverse_of_run; /* times 2^32, rounded up; 0 if there is one run */

    __device__ int in_result(int column, int side) const
    {
        return column + (int(__umulhi(column, inverse_of_run)) + side) * side_spacing;
    }
};

/* An epilogue gets the chunks of two rows at once, each row's left before its right. */
constexpr int BATCH = 4, MOST_INPUTS = 3;

/* A chunk of the matmul, with those of the epilogue's inputs. Its count is 0 outside the result. */
struct result {
    place at;
    chunk<true> values, inputs[MOST_INPUTS];
};

using half_side = hopper::tile<TILE_ROWS, PANEL>;

template <typename Operands> struct storage {
    operand_tile<TILE_ROWS, Operands::TRANSPOSED_A> a[STAGES];
    operand_tile<TILE_COLUMNS, Operands::TRANSPOSED_B> b[STAGES];
    half_side sides[2];
    hopper::ring<STAGES> steps;
    hopper::ring<1> halves;
    tile_queue tiles;
};

struct corner {
    int row, column;

    __device__ corner(const job &work, int tile)
    {
        int band = tile / (BAND * work.across), within = tile % (BAND * work.across);
        int height = min(BAND, work.down - band * BAND);
        row = ((band * BAND + within % height) * CLUSTER + cluster_rank()) * TILE_ROWS;
        column = within / height * work.tile_spacing;
    }
};

/* Calls `body(corner, the number of tiles before it)`, for a whole warp or for the loading thread alone. A
 * cluster's first tile is its own number. */
template <bool WHOLE_WARP, typename Body>
__device__ void each_tile(tile_queue &queue, const job &work, Body body)
{
    uint32_t draw = 0;
    for (int tile = blockIdx.x / CLUSTER; tile < work.down * work.across; draw++) {
        body(corner(work, tile), draw);
        tile = WHOLE_WARP ? hopper::uniform(queue.await(draw)) : queue.await(draw);
    }
}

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
    each_tile<false>(shared.tiles, work, [&](corner at, uint32_t draw) {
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
    uint32_t pairs[4] = {};

    __device__ tile_bias(const job &work, corner at)
    {
        const vl_tensor &bias = work.matmul.bias;
#pragma unroll
        for (int panel = 0; panel < 4; panel++) {
            int column = work.in_result(at.column + panel % 2 * PANEL + 2 * lane(), panel / 2);
            if (bias.data && column < int(bias.columns))
                pairs[panel] = static_cast<const uint32_t *>(bias.data)[column / 2];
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
        uint32_t pair = BIASED ? __shfl_sync(ALL_LANES, bias.pairs[panel], 4 * piece + lane() % 4) : 0;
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

template <typename Operands>
__device__ void multiply_tiles(storage<Operands> &shared, const job &work, int warp)
{
    fragment<TILE_COLUMNS> sum = {};
    operand<PANEL> left = {}, right = {};
    uint32_t count = 0, halves = 0;
    float scale = scale_of(work.matmul);
    auto hand_over = [&] {
        hopper::barrier &full = shared.halves.await_empty(halves++);
        shared.sides[0].write(16 * warp, left);
        shared.sides[1].write(16 * warp, right);
        __syncwarp();
        full.arrive();
    };
    each_tile<true>(shared.tiles, work, [&](corner at, uint32_t) {
        tile_bias bias(work, at);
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
            if (step == work.steps / 2 && halves > 0)
                hand_over();
        }
        hopper::await_matmuls<0>(sum);
        release_in_cluster(shared.steps.empties[(count - 1) % STAGES]);
        auto round_halves = [&](auto biased) {
            constexpr bool BIASED = decltype(biased)::value;
            left = rounded_panel<BIASED>(sum, 0, scale, bias);
            right = rounded_panel<BIASED>(sum, 2, scale, bias);
            hand_over();
            left = rounded_panel<BIASED>(sum, 1, scale, bias);
            right = rounded_panel<BIASED>(sum, 3, scale, bias);
        };
        if (work.matmul.bias.data)
            round_halves(std::true_type());
        else
            round_halves(std::false_type());
    });
    hand_over();
}

/* A finishing thread's part of a half: eight lanes take a row of each side. */
struct share {
    static constexpr int LANES = PANEL / CHUNK, ROW_STEP = FINISHING_WARPS * WARP / LANES;
    int top, first_row, rows, piece, columns[2];
    bool has_right;

    __device__ share(const job &work, corner at, int half)
        : top(at.row), first_row(threadIdx.x / LANES), piece(threadIdx.x % LANES)
    {
        int column = at.column + half * PANEL + piece * CHUNK;
        columns[0] = work.in_result(column, 0);
        columns[1] = work.in_result(column, 1);
        rows = column < work.left_columns ? min(TILE_ROWS, int(work.matmul.out.rows) - top) : 0;
        has_right = columns[1] < int(work.matmul.out.columns);
    }

    __device__ place at(int row, int side) const
    {
        return {unsigned(top + row), unsigned(side ? columns[1] : columns[0]),
                row < rows && (side == 0 || has_right) ? CHUNK : 0};
    }
};

/* Two neighbouring lanes' chunks share a sector, so one asks for the left side and one for the right. */
template <typename Epilogue> __device__ void prefetch_inputs(const Epilogue &epilogue, const share &mine)
{
#pragma unroll 1
    for (int row = mine.first_row; Epilogue::INPUTS > 0 && row < mine.rows; row += share::ROW_STEP) {
        place at = epilogue.in_inputs(mine.at(row, mine.piece % 2));
#pragma unroll
        for (int i = 0; i < Epilogue::INPUTS; i++)
            prefetch(epilogue.inputs[i], at);
    }
}

/* What the epilogue reads for one batch. An input that is left out stays zero. */
struct batch_inputs {
    chunk<true> chunks[BATCH][MOST_INPUTS] = {};

    template <typename Epilogue> __device__ void load(const Epilogue &epilogue, const share &mine, int row)
    {
#pragma unroll
        for (int c = 0; c < BATCH; c++) {
            place at = epilogue.in_inputs(mine.at(row + c / 2 * share::ROW_STEP, c % 2));
#pragma unroll
            for (int i = 0; i < Epilogue::INPUTS; i++)
                load_bits(epilogue.inputs[i], if_present(epilogue.inputs[i], at), chunks[c][i].bits);
        }
    }
};

__device__ inline void read_batch(result (&batch)[BATCH], const half_side (&sides)[2],
                                  const batch_inputs &inputs, const share &mine, int first_row)
{
#pragma unroll
    for (int c = 0; c < BATCH; c++) {
        int row = first_row + c / 2 * share::ROW_STEP;
        unsigned line = unsigned(row) % TILE_ROWS;
        const uint4 *pieces = reinterpret_cast<const uint4 *>(&sides[c % 2]) + line * share::LANES;
        batch[c] = {mine.at(row, c % 2),
                    {pieces[mine.piece ^ line % share::LANES]},
                    {inputs.chunks[c][0], inputs.chunks[c][1], inputs.chunks[c][2]}};
    }
}

/* So few warps cannot hide memory's latency. The epilogue's inputs are asked into L2 while the half is
 * awaited, and into registers a batch ahead. */
template <typename Operands, typename Epilogue>
__device__ void finish_half(storage<Operands> &shared, const Epilogue &epilogue, const share &mine,
                            uint32_t half, peak *peaks)
{
    constexpr int BATCH_STEP = BATCH / 2 * share::ROW_STEP;
    prefetch_inputs(epilogue, mine);
    batch_inputs inputs;
    inputs.load(epilogue, mine, mine.first_row);
    shared.halves.await_full(half);
#pragma unroll 1
    for (int row = mine.first_row; row < mine.rows; row += BATCH_STEP) {
        result batch[BATCH];
        read_batch(batch, shared.sides, inputs, mine, row);
        /* The branch also keeps ptxas from mixing these loads into the arithmetic, which would wait for them.
         */
        if (row + BATCH_STEP < mine.rows)
            inputs.load(epilogue, mine, row + BATCH_STEP);
        epilogue.finish(batch, peaks);
    }
    __syncwarp();
    shared.halves.release(half);
}

/* Unless MEASURED, nothing reads the peaks, so the compiler drops the work on them. */
template <bool MEASURED, typename Operands, typename Epilogue>
__device__ void finish_tiles(storage<Operands> &shared, const job &work, const Epilogue &epilogue)
{
    peak peaks[2];
    uint32_t half = 0;
    each_tile<true>(shared.tiles, work, [&](corner at, uint32_t) {
#pragma unroll 1
        for (int i = 0; i < 2; i++)
            finish_half(shared, epilogue, share(work, at, i), half++, peaks);
    });
    if (MEASURED) {
        peaks[0].report_by_warp(epilogue.largest[0]);
        peaks[1].report_by_warp(epilogue.largest[1]);
    }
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
        multiply_tiles(shared, work, warp - FINISHING_WARPS - 1);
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

/* Returns false if the runs are too short for the copy engine, or the result too wide to count them in. */
inline bool pair_columns(job &work, int run)
{
    int columns = int(work.matmul.out.columns);
    work.tile_spacing = run ? SIDE : TILE_COLUMNS;
    work.side_spacing = run ? run : SIDE;
    work.left_columns = run ? columns / 2 : columns;
    if (run == 0 || 2 * run == columns)
        return true;
    work.inverse_of_run = UINT32_MAX / uint32_t(run) + 1;
    work.by_parts = run % PANEL != 0;
    bool suits = run % CHUNK == 0 && int64_t(columns) * run <= INT32_MAX && work.matmul.transpose_b;
    for (int lines = CHUNK; suits && work.by_parts && lines <= VL_MIN(run, PANEL); lines += CHUNK)
        suits = map_operand(&work.b_parts[lines / CHUNK - 1], work.matmul.b, lines);
    return suits;
}

/* The share of the clusters' turns in which they have a tile. */
inline double busy_share(const vl_kernels *k, const vl_tensor &out)
{
    int64_t tiles = vl_divide_up(out.rows, CLUSTER * TILE_ROWS) * vl_divide_up(out.columns, TILE_COLUMNS);
    int64_t clusters = VL_MIN(tiles, vl_cuda_state(k)->processors / CLUSTER);
    return tiles ? double(tiles) / double(vl_round_up(tiles, clusters)) : 1;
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

    clear_largest(k, epilogue.largest[0]);
    clear_largest(k, epilogue.largest[1]);
    int clusters = VL_MIN(work.down * work.across, vl_cuda_state(k)->processors / CLUSTER);
    launch_early(k, "a fused matmul", kernel<Operands, Epilogue>,
                 {unsigned(clusters * CLUSTER), THREADS, sizeof(storage<Operands>)}, work, epilogue);
    return true;
}

} // namespace pipeline
