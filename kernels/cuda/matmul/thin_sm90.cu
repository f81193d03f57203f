/* The two gradients of a layer with up to 64 inputs, on Hopper. At that width, partial sums in the scratch,
 * as thin.cu has them, would cost as much as a second reading. So the blocks add theirs to sums in L2, in no
 * fixed order.
 *
 * A block takes a rectangle of the wide tensor's tiles, row by row. One thread loads them. Of each tile, a
 * group of four warps takes 64 rows for the one sum and 64 columns for the other. */
#include "kernels/cuda/matmul/thin.cuh"

#include "kernels/cuda/matmul/steps.cuh"

using namespace hopper;
using pipeline::load_panel, pipeline::map_operand, pipeline::PANEL;

namespace
{

constexpr int RANK = PANEL, GROUPS = 2, TILE = GROUPS * PANEL, THREADS = (1 + GROUPS) * GROUP_THREADS;
constexpr int MOST_ACROSS = 5; /* the tiles whose columns' sums fit a group's registers */
constexpr int STAGES = 3;
/* With fewer, a second reading costs less than clearing and rounding the sums. */
constexpr int LEAST_COLUMNS = 512;

struct job {
    CUtensorMap wide, weights, x;
    vl_tensor of_rows, of_columns; /* float32 */
    int across, down;              /* a block's tiles */
};

struct storage {
    tile<TILE, TILE> wide[STAGES];
    tile<TILE, RANK> weights[MOST_ACROSS], x[2];
    ring<STAGES> wide_ring;
    ring<2> x_ring;
};

struct rectangle {
    int left, right, top, bottom;

    __device__ explicit rectangle(const job &work)
        : left(blockIdx.x * work.across * TILE),
          right(min(left + work.across * TILE, int(work.of_columns.rows))),
          top(blockIdx.y * work.down * TILE), bottom(min(top + work.down * TILE, int(work.of_rows.rows)))
    {
    }
};

/* The weights come with the first row of tiles, and stay. */
__device__ void load_tiles(storage &shared, const job &work)
{
    rectangle mine(work);
    uint32_t count = 0;
    for (int top = mine.top, row = 0; top < mine.bottom; top += TILE, row++) {
        barrier &x_full = shared.x_ring.await_empty(row);
        x_full.arrive_expecting(sizeof *shared.x);
        load_panel<false, false>(shared_address(&shared.x[row % 2]), work.x, top, 0, x_full);
        for (int left = mine.left; left < mine.right; left += TILE, count++) {
            barrier &full = shared.wide_ring.await_empty(count);
            full.arrive_expecting(sizeof *shared.wide + (row == 0 ? sizeof *shared.weights : 0));
#pragma unroll
            for (int panel = 0; panel < GROUPS; panel++)
                load_panel<false, false>(shared_address(shared.wide[count % STAGES].panels[panel]), work.wide,
                                         top, left + panel * PANEL, full);
            if (row == 0)
                load_panel<false, false>(shared_address(&shared.weights[count]), work.weights, left, 0, full);
        }
    }
}

/* A warp's 16 rows, from `first` on. Neighbouring lanes swap pairs so that each has four columns, which
 * halves the requests to L2. */
__device__ void add_to(const vl_tensor &sum, int first, const fragment<RANK> &share)
{
    bool odd = lane() % 2;
#pragma unroll
    for (int i = 0; i < share.SIZE / 4; i++) {
        const float *low = &share.values[i / 2 * 8 + i % 2 * 2], *high = low + 4; /* eight columns apart */
        float given[2];
#pragma unroll
        for (int j = 0; j < 2; j++)
            given[j] = __shfl_xor_sync(ALL_LANES, odd ? low[j] : high[j], 1);
        float4 four =
            odd ? float4{given[0], given[1], high[0], high[1]} : float4{low[0], low[1], given[0], given[1]};
        place at = {first + lane_row(i % 2), i / 2 * 16 + (odd ? 8 : 0) + lane_column() / 4 * 4};
        if (at.row < sum.rows && at.column < sum.columns)
            add_four(address<float>(sum, at), four);
    }
}

__device__ void multiply_tiles(storage &shared, const job &work, int warp)
{
    rectangle mine(work);
    int part = warp / 4 * PANEL;
    fragment<RANK> of_columns[MOST_ACROSS] = {};
    uint32_t count = 0;
#pragma unroll 1
    for (int top = mine.top, row = 0; top < mine.bottom; top += TILE, row++) {
        fragment<RANK> of_rows = {};
        shared.x_ring.await_full(row);
#pragma unroll
        for (int i = 0; i < MOST_ACROSS; i++) {
            if (mine.left + i * TILE >= mine.right)
                break;
            const tile<TILE, TILE> &wide = shared.wide[count % STAGES];
            shared.wide_ring.await_full(count);
            begin_matmuls(of_rows, of_columns[i]);
            start_matmul<true, TILE>(of_rows, wide.over_columns(part), shared.weights[i].over_rows());
            start_matmul<true, TILE>(of_columns[i], wide.over_rows(part), shared.x[row % 2].over_rows());
            await_matmuls<0>(of_rows, of_columns[i]);
            shared.wide_ring.release(count++);
        }
        shared.x_ring.release(row);
        add_to(work.of_rows, top + 16 * warp, of_rows);
    }
#pragma unroll
    for (int i = 0; i < MOST_ACROSS; i++)
        if (mine.left + i * TILE < mine.right)
            add_to(work.of_columns, mine.left + i * TILE + 16 * warp, of_columns[i]);
}

__global__ void __launch_bounds__(THREADS, 1) thin_kernel(const __grid_constant__ job work)
{
    storage &shared = shared_storage<storage>();
    if (threadIdx.x == 0) {
        shared.wide_ring.initialise(1, 4 * GROUPS);
        shared.x_ring.initialise(1, 4 * GROUPS);
        publish_shared_writes();
    }
    __syncthreads();
    await_earlier_kernels();

    if (int warp = uniform(threadIdx.x / WARP); warp >= 4) {
        claim_registers<240>();
        multiply_tiles(shared, work, warp - 4);
    } else {
        give_up_registers<24>();
        if (threadIdx.x == 0)
            load_tiles(shared, work);
    }
}

} // namespace

bool vl_cuda_thin_gradients_sm90(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator sum,
                                 vl_tensor x)
{
    const vl_cuda *cuda = vl_cuda_state(k);
    job work = {{}, {}, {}, vl_matrix(cuda->scratch, VL_F32, x.rows, matmul->out.columns), sum.tensor};
    if (cuda->capability != 90 || cuda->deterministic || !vl_cuda_is_thin(*matmul, sum, x, RANK) ||
        sum.tensor.rows < LEAST_COLUMNS || sum.tensor.dtype != VL_F32 || !rows_aligned(sum.tensor) ||
        vl_bytes_of(work.of_rows) > double(VL_CUDA_SCRATCH_BYTES) ||
        !map_operand(&work.wide, matmul->a, TILE) || !map_operand(&work.weights, matmul->b, TILE) ||
        !map_operand(&work.x, x, TILE))
        return false;
    int64_t rows = vl_divide_up(x.rows, TILE), columns = vl_divide_up(sum.tensor.rows, TILE);
    int64_t strips = vl_divide_up(columns, MOST_ACROSS);
    work.across = int(vl_divide_up(columns, strips));
    work.down = int(vl_divide_up(rows, VL_MAX(cuda->processors / strips, 1)));

    k->add->zero(k, work.of_rows);
    if (sum.empty)
        k->add->zero(k, sum.tensor);
    launch_early(k, "matmul_and_gradient", thin_kernel,
                 {dim3(unsigned(strips), unsigned(vl_divide_up(rows, work.down))), THREADS, sizeof(storage)},
                 work);
    k->add->add(k, {matmul->out, true}, work.of_rows, matmul->scale == 0 ? 1 : matmul->scale);
    return true;
}
