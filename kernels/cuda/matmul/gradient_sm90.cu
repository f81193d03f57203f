/* A linear layer's float32 gradients on Hopper: of the weights, and from the same reading, of the bias.
 *
 * Such a matmul has few tiles and long sums, so the clusters take pieces of the sums (pieces.cuh), and the
 * copy engine adds each piece's result to the gradient, in no fixed order. Two more warps of each block sum
 * the output's gradient as it passes through the stages; the tiles of a row take turns at its steps. */
#include "kernels/cuda/matmul/fused.cuh"

#include "kernels/cuda/matmul/pieces.cuh"
#include "kernels/cuda/matmul/steps.cuh"

using namespace pipeline;

namespace
{

constexpr int SUMMING_WARPS = TILE_ROWS / PANEL, CLUSTER_ROWS = CLUSTER * TILE_ROWS;

/* A warp's results leave in boxes of 16 lines. */
constexpr int BOX_ROWS = 16, BOX_COLUMNS = LINE_BYTES / sizeof(float), BOXES = TILE_COLUMNS / BOX_COLUMNS;
constexpr int BOX_VALUES = fragment<BOX_COLUMNS>::SIZE, HELD_BOXES = BOXES / 2;

struct alignas(1024) box {
    float2 pairs[BOX_ROWS][BOX_COLUMNS / 2];
};

template <typename Operands> struct block_storage {
    operand_tile<TILE_ROWS, Operands::TRANSPOSED_A> a[STAGES];
    operand_tile<TILE_COLUMNS, Operands::TRANSPOSED_B> b[STAGES];
    box boxes[MULTIPLYING_WARPS][2];
    hopper::ring<STAGES> steps;
    tile_queue pieces;
};

using storage = block_storage<operands<VL_BF16, true, true>>;

struct job {
    CUtensorMap a, b, boxes, strips; /* the last two are of the sum */
    int rows, down, across, clusters;
    division pieces;
    float scale, *bias;
    bool empty;
    unsigned *draws;

    job(const vl_kernels *k, const vl_matmul &matmul, vl_tensor bias)
        : rows(int(matmul.out.rows)), down(int(vl_divide_up(rows, CLUSTER_ROWS))),
          across(int(vl_divide_up(matmul.out.columns, TILE_COLUMNS))),
          clusters(vl_cuda_state(k)->processors / CLUSTER),
          pieces(down * across, int(vl_divide_up(vl_matmul_depth(&matmul), PANEL)), clusters),
          scale(matmul.scale == 0 ? 1 : matmul.scale), bias(static_cast<float *>(bias.data)),
          empty(!matmul.addend.data), draws(vl_cuda_state(k)->draws)
    {
    }

    /* Tiles go along the shorter side first, so that the larger operand is read once. */
    __host__ __device__ int row_of(int tile) const
    {
        return across <= down ? tile / across : tile % down;
    }

    __host__ __device__ int column_of(int tile) const
    {
        return across <= down ? tile % across : tile / down;
    }

    __device__ int top_of(int tile) const
    {
        return row_of(tile) * CLUSTER_ROWS + cluster_rank() * TILE_ROWS;
    }

    __device__ bool overwrites(int tile) const
    {
        return empty && tile < pieces.whole;
    }
};

template <typename Body> __device__ void each_piece(storage &shared, const job &work, Body body)
{
    for (uint32_t draw = 0;; draw++) {
        int index = hopper::uniform(shared.pieces.await(draw));
        if (index >= work.pieces.count())
            return;
        body(work.pieces.find(index));
    }
}

/* Each cluster draws once in vain, and the last of those draws brings the counter round to 0. */
__device__ uint32_t draw_piece(const job &work)
{
    return cluster_rank() == 0 ? atomicInc(work.draws, work.pieces.count() + gridDim.x / CLUSTER - 1) : 0;
}

/* In a piece's last steps, its part of the sum is asked into L2, and the next piece is drawn. */
__device__ void load_pieces(storage &shared, const job &work)
{
    uint32_t count = 0, drawn = draw_piece(work);
    for (uint32_t draw = 0;; draw++) {
        if (cluster_rank() == 0)
            shared.pieces.put(draw, drawn);
        int index = shared.pieces.await(draw);
        if (index >= work.pieces.count())
            return await_releases(shared.steps, count);
        piece mine = work.pieces.find(index);
        int top = work.top_of(mine.tile), left = work.column_of(mine.tile) * TILE_COLUMNS;
        for (int step = mine.first_step; step < mine.end_step; step++, count++) {
            if (step == max(mine.end_step - 2, mine.first_step))
                drawn = draw_piece(work);
            hopper::barrier &full = shared.steps.await_empty(count);
            full.arrive_expecting(sizeof shared.a[0] + sizeof shared.b[0]);
#pragma unroll
            for (int panel = 0; panel < 2; panel++) {
                int of_b = 2 * cluster_rank() + panel;
                load_panel<true, true>(shared_address(shared.b[count % STAGES].panels[of_b]), work.b,
                                       left + of_b * PANEL, step * PANEL, full);
                load_panel<true, false>(shared_address(shared.a[count % STAGES].panels[panel]), work.a,
                                        top + panel * PANEL, step * PANEL, full);
            }
            int strip = mine.end_step - 1 - step;
            if (strip < MULTIPLYING_WARPS && !work.overwrites(mine.tile))
                prefetch_box(work.strips, left, top + strip * BOX_ROWS);
        }
    }
}

/* A warp takes one panel of A. Eight lanes read a line. */
__device__ void sum_pieces(storage &shared, const job &work, int panel)
{
    constexpr int LANES = PANEL / CHUNK;
    uint32_t count = 0;
    each_piece(shared, work, [&](piece mine) {
        float sums[CHUNK] = {};
        int turn = work.column_of(mine.tile);
#pragma unroll 1
        for (int step = mine.first_step; step < mine.end_step; step++, count++) {
            shared.steps.await_full(count);
            const uint4 *chunks = reinterpret_cast<const uint4 *>(shared.a[count % STAGES].panels[panel]);
            if (step % work.across == turn)
#pragma unroll 2
                for (int i = 0; i < PANEL * LANES / WARP; i++) {
                    int line = i * WARP / LANES + lane() / LANES;
                    chunk<true> added = {chunks[line * LANES + (lane() ^ line) % LANES]};
#pragma unroll
                    for (int j = 0; j < CHUNK; j++)
                        sums[j] += added[j];
                }
            __syncwarp();
            shared.steps.release(count);
        }
        int first = work.top_of(mine.tile) + panel * PANEL + lane() * CHUNK;
#pragma unroll
        for (int j = 0; j < CHUNK; j++) {
            sums[j] += __shfl_xor_sync(ALL_LANES, sums[j], LANES);
            sums[j] += __shfl_xor_sync(ALL_LANES, sums[j], 2 * LANES);
            if (lane() < LANES && first < work.rows)
                atomicAdd(&work.bias[first + j], sums[j]);
        }
    });
}

/* Sends a warp's results to the sum, through two boxes in shared memory. The last boxes wait in registers,
 * and leave during the next piece. */
struct outbox {
    box (&staging)[2];
    float held[HELD_BOXES * BOX_VALUES];
    int sent = BOXES; /* of the last piece's boxes; the others are held */
    int row, column;
    bool overwrites;

    __device__ void send(const job &work, const float *values)
    {
        box &mine = staging[sent % 2];
        if (lane() == 0)
            asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
        __syncwarp();
#pragma unroll
        for (int i = 0; i < BOX_VALUES; i += 2) {
            int pair = (element_column(i) + lane_column()) / 2 ^ 2 * lane_row(0); /* permuted, as in a tile */
            mine.pairs[lane_row(half_of(i))][pair] = {values[i] * work.scale, values[i + 1] * work.scale};
        }
        hopper::publish_shared_writes();
        __syncwarp();
        int left = column + sent++ * BOX_COLUMNS;
        if (lane() == 0 && overwrites)
            asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group [%0, {%1, %2}], [%3];\n"
                         "cp.async.bulk.commit_group;" ::"l"(&work.boxes),
                         "r"(left), "r"(row), "r"(shared_address(&mine))
                         : "memory");
        else if (lane() == 0)
            asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group "
                         "[%0, {%1, %2}], [%3];\n"
                         "cp.async.bulk.commit_group;" ::"l"(&work.boxes),
                         "r"(left), "r"(row), "r"(shared_address(&mine))
                         : "memory");
        __syncwarp();
    }

    __device__ void send_held(const job &work)
    {
        send(work, held);
#pragma unroll
        for (int i = 0; i < (HELD_BOXES - 1) * BOX_VALUES; i++)
            held[i] = held[i + BOX_VALUES];
    }

    __device__ void send_all_held(const job &work)
    {
#pragma unroll 1
        while (sent < BOXES)
            send_held(work);
    }

    __device__ void take(const job &work, int tile, int warp, const fragment<TILE_COLUMNS> &sum)
    {
        send_all_held(work);
        row = work.top_of(tile) + warp * BOX_ROWS;
        column = work.column_of(tile) * TILE_COLUMNS;
        overwrites = work.overwrites(tile);
        sent = 0;
#pragma unroll
        for (int i = 0; i < BOXES - HELD_BOXES; i++)
            send(work, &sum.values[i * BOX_VALUES]);
#pragma unroll
        for (int i = 0; i < HELD_BOXES * BOX_VALUES; i++)
            held[i] = sum.values[(BOXES - HELD_BOXES) * BOX_VALUES + i];
    }
};

__device__ void multiply_pieces(storage &shared, const job &work, int warp)
{
    fragment<TILE_COLUMNS> sum = {};
    outbox results = {shared.boxes[warp]};
    uint32_t count = 0;
    each_piece(shared, work, [&](piece mine) {
#pragma unroll 1
        for (int step = 0; step < mine.end_step - mine.first_step; step++, count++) {
            start_step(shared, sum, count, warp / 4, step > 0);
            hopper::await_matmuls<1>();
            if (step > 0)
                release_in_cluster(shared.steps.empties[(count - 1) % STAGES]);
            if (step % 2 && results.sent < BOXES) /* slowly enough to leave L2 to the loads */
                results.send_held(work);
        }
        hopper::await_matmuls<0>(sum);
        release_in_cluster(shared.steps.empties[(count - 1) % STAGES]);
        results.take(work, mine.tile, warp, sum);
    });
    results.send_all_held(work);
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

__global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
    gradient_kernel(const __grid_constant__ job work)
{
    storage &shared = shared_storage<storage>();
    if (threadIdx.x == 0) {
        shared.steps.initialise(1, CLUSTER * MULTIPLYING_WARPS + (work.bias ? SUMMING_WARPS : 0));
        shared.pieces.initialise();
    }
    publish_barriers();
    await_earlier_kernels();

    int warp = hopper::uniform(threadIdx.x / WARP), first_multiplying = THREADS / WARP - MULTIPLYING_WARPS;
    if (warp >= first_multiplying) {
        hopper::claim_registers<232>();
        multiply_pieces(shared, work, warp - first_multiplying);
    } else {
        hopper::give_up_registers<40>();
        if (warp < SUMMING_WARPS && work.bias)
            sum_pieces(shared, work, warp);
        else if (warp == SUMMING_WARPS && lane() == 0)
            load_pieces(shared, work);
    }
}

bool suits(const vl_kernels *k, const vl_matmul &matmul, vl_tensor bias)
{
    constexpr double LEAST_FILL = 0.85; /* below it, the library's smaller tiles waste less */
    const vl_tensor &sum = matmul.out;
    double tiled = double(vl_round_up(sum.rows, CLUSTER_ROWS) * vl_round_up(sum.columns, TILE_COLUMNS));
    return vl_cuda_state(k)->capability == 90 && !vl_cuda_state(k)->deterministic && matmul.transpose_a &&
           sum.dtype == VL_F32 && (!bias.data || bias.dtype == VL_F32) && all_fast(matmul.a, matmul.b) &&
           matmul.a.rows > 0 && double(sum.rows * sum.columns) > LEAST_FILL * tiled;
}

/* They are the last in their order. Any whole tile that this clears too is overwritten. */
void clear_sliced_tiles(const vl_kernels *k, const job &work, vl_tensor sum)
{
    int first = work.pieces.whole;
    int64_t top = work.row_of(first) * CLUSTER_ROWS, left = work.column_of(first) * TILE_COLUMNS;
    if (first < work.pieces.tiles)
        k->add->zero(k, work.across <= work.down ? vl_rows(sum, top, sum.rows - top)
                                                 : vl_columns(sum, left, sum.columns - left));
}

} // namespace

bool vl_cuda_fused_gradients(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator bias)
{
    if (!suits(k, *matmul, bias.tensor))
        return false;
    vl_tensor sum = matmul->out;
    job work(k, *matmul, bias.tensor);
    if (!map_operand(&work.a, matmul->a) || !map_operand(&work.b, matmul->b) ||
        !map_operand(&work.boxes, sum, BOX_ROWS) ||
        !map_operand(&work.strips, sum, BOX_ROWS, TILE_COLUMNS * sizeof(float)))
        return false;

    if (work.empty)
        clear_sliced_tiles(k, work, sum);
    if (work.bias && bias.empty)
        k->add->zero(k, bias.tensor);
    launch_early(k, "a weight's gradient", gradient_kernel,
                 {unsigned(VL_MIN(work.pieces.count(), work.clusters) * CLUSTER), THREADS, sizeof(storage)},
                 work);
    return true;
}
