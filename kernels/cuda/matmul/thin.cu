/* One matmul sums along the wide tensor's rows and the other down its columns. A block takes a rectangle of
 * its tiles and leaves its share of both sums in the scratch, and a second kernel adds the shares in a fixed
 * order. Of each tile, a warp takes 16 rows for the one sum and 16 columns for the other. */
#include "kernels/cuda/matmul/thin.cuh"

#include "kernels/cuda/tensor_cores/padded_tile.cuh"

using namespace tensor_cores;

namespace
{

constexpr int RANK = 16, WARPS = 8, THREADS = WARPS * WARP, TILE = 16 * WARPS;
constexpr int MOST_ACROSS = 7; /* the tiles whose columns' sums fit a warp's registers */
constexpr int RESIDENT_BLOCKS = 2;

/* Each share is a float32 matrix of RANK columns. */
struct shares {
    float *values;
    int count, rows;

    __device__ float *row(int share, int index) const
    {
        return values + (int64_t(share) * rows + index) * RANK;
    }
};

struct job {
    vl_tensor wide, weights, x;
    int across, down; /* a block's tiles */
    shares of_out, of_sum;
};

/* Starts to copy the part of x from this corner on. What lies outside becomes zeros. */
template <int WIDTH>
__device__ void fetch(padded_tile<TILE, WIDTH> &to, const vl_tensor &x, int top, int left)
{
    constexpr int CHUNKS = WIDTH / CHUNK;
    int row = threadIdx.x / CHUNKS, column = threadIdx.x % CHUNKS * CHUNK;
    int rows = left + column < int(x.columns) ? int(x.rows) - top : 0;
#pragma unroll
    for (int i = 0; i < TILE * CHUNKS / THREADS; i++, row += THREADS / CHUNKS)
        copy_or_clear(&to.values[row][column], address<uint16_t>(x, {top + row, left + column}), row < rows);
}

/* Two stages of each. Those of x take turns by the rows of tiles. */
struct stages {
    padded_tile<TILE, TILE> wide[2];
    padded_tile<TILE, RANK> weights[2], x[2];

    __device__ void start_loads(const job &work, int turn, int top, int left, bool starts_row)
    {
        fetch(wide[turn], work.wide, top, left);
        fetch(weights[turn], work.weights, left, 0);
        if (starts_row)
            fetch(x[top / TILE % 2], work.x, top, 0);
    }

    __device__ void add_to(fragment<RANK> &of_rows, fragment<RANK> &of_columns, int turn, int top) const
    {
        int mine = threadIdx.x / WARP * 16;
#pragma unroll
        for (int other = 0; other < TILE; other += 16) {
            operand<16> rows = wide[turn].blocks<false>(mine, other),
                        turned = wide[turn].blocks<true>(other, mine);
            operand<16> by_rows = weights[turn].blocks<true>(other, 0),
                        by_columns = x[top / TILE % 2].blocks<true>(other, 0);
            const uint32_t columns[] = {turned.pairs[0], turned.pairs[2], turned.pairs[1], turned.pairs[3]};
#pragma unroll
            for (int half = 0; half < 2; half++) {
                mma(&of_rows.values[4 * half], rows.pairs, by_rows.pairs[2 * half],
                    by_rows.pairs[2 * half + 1]);
                mma(&of_columns.values[4 * half], columns, by_columns.pairs[2 * half],
                    by_columns.pairs[2 * half + 1]);
            }
        }
    }
};

/* The warp's 16 rows of a share, in the tile from `first` on. */
__device__ void write(const shares &to, int share, int first, const fragment<RANK> &sums)
{
#pragma unroll
    for (int i = 0; i < sums.SIZE; i += 2)
        if (int row = first + threadIdx.x / WARP * 16 + lane_row(half_of(i)); row < to.rows)
            *reinterpret_cast<float2 *>(to.row(share, row) + element_column(i) +
                                        lane_column()) = {sums.values[i], sums.values[i + 1]};
}

__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) share_kernel(const __grid_constant__ job work)
{
    stages &shared = shared_storage<stages>();
    int left = blockIdx.x * work.across * TILE,
        right = min(left + work.across * TILE, int(work.wide.columns));
    int top = blockIdx.y * work.down * TILE, bottom = min(top + work.down * TILE, int(work.wide.rows));
    await_earlier_kernels();
    shared.start_loads(work, 0, top, left, true);
    fragment<RANK> of_columns[MOST_ACROSS] = {};
#pragma unroll 1
    for (int turn = 0; top < bottom; top += TILE) {
        fragment<RANK> of_rows = {};
#pragma unroll
        for (int i = 0; i < MOST_ACROSS; i++) {
            int next = left + (i + 1) * TILE;
            if (next - TILE >= right)
                break;
            finish_loads();
            bool wraps = next >= right;
            if (!wraps || top + TILE < bottom)
                shared.start_loads(work, turn ^ 1, wraps ? top + TILE : top, wraps ? left : next, wraps);
            shared.add_to(of_rows, of_columns[i], turn, top);
            turn ^= 1;
        }
        write(work.of_out, blockIdx.x, top, of_rows);
    }
#pragma unroll
    for (int i = 0; i < MOST_ACROSS; i++)
        if (left + i * TILE < right)
            write(work.of_sum, blockIdx.y, left + i * TILE, of_columns[i]);
}

struct total {
    shares from;
    vl_accumulator to;
    float scale;
};

constexpr int TOTAL_LANES = 4, TOTAL_ROWS = THREADS / TOTAL_LANES / (RANK / CHUNK), AT_ONCE = 5;

/* Four lanes, eight apart, take turns at the shares of a chunk. Told to aim at more blocks, the compiler
 * would save registers by waiting for each load in turn. */
__global__ void __launch_bounds__(THREADS, 3)
    total_kernel(const __grid_constant__ total out, const __grid_constant__ total sum, int blocks_of_out)
{
    bool of_out = int(blockIdx.x) < blocks_of_out;
    const total &mine = of_out ? out : sum;
    int index = (blockIdx.x - (of_out ? 0 : blocks_of_out)) * THREADS / TOTAL_LANES + threadIdx.x / WARP * 8 +
                lane() % 8;
    place at = {index / (RANK / CHUNK), index % (RANK / CHUNK) * CHUNK, CHUNK};
    bool inside = at.row < mine.to.tensor.rows && at.column < mine.to.tensor.columns,
         writes = inside && lane() < 8;
    if (writes && !mine.to.empty)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<char *>(mine.to.tensor.data) +
                                                      (at.row * mine.to.tensor.stride + at.column) *
                                                          (mine.to.tensor.dtype == VL_F32 ? 4 : 2)));
    await_earlier_kernels();
    float values[CHUNK] = {};
#pragma unroll 1
    for (int first = lane() / 8; first < (inside ? mine.from.count : 0); first += AT_ONCE * TOTAL_LANES) {
        float4 fours[AT_ONCE][2];
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; i++) {
            int share = min(first + i / 2 * TOTAL_LANES, mine.from.count - 1);
            fours[i / 2][i % 2] =
                reinterpret_cast<const float4 *>(mine.from.row(share, int(at.row)) + at.column)[i % 2];
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE * CHUNK; i++)
            if (first + i / CHUNK * TOTAL_LANES < mine.from.count)
                values[i % CHUNK] += joined(fours[i / CHUNK][0], fours[i / CHUNK][1])[i % CHUNK];
    }
#pragma unroll
    for (float &value : values) {
        value += __shfl_xor_sync(ALL_LANES, value, 8);
        value = (value + __shfl_xor_sync(ALL_LANES, value, 16)) * mine.scale;
    }
    if (writes)
        accumulate(mine.to, at, load_sum<false>(mine.to, at), values);
}

/* The rectangle with which all blocks are resident, and each moves the fewest bytes: a share counts as half a
 * tile, for being written and read. */
void choose_rectangle(job &work, const vl_cuda *cuda)
{
    int64_t blocks = RESIDENT_BLOCKS * cuda->processors;
    int64_t rows = vl_divide_up(work.wide.rows, TILE), columns = vl_divide_up(work.wide.columns, TILE);
    int64_t least = INT64_MAX;
    /* The width sets the order of a row's sum, which in a deterministic run must not depend on the pack. */
    for (int across = MOST_ACROSS; across >= (cuda->deterministic ? MOST_ACROSS : 1); across--) {
        int64_t strips = vl_divide_up(columns, across), down = vl_divide_up(rows, VL_MAX(blocks / strips, 1));
        int64_t cost = vl_divide_up(strips, blocks) * (2 * across * down + across + down);
        if (cost < least)
            least = cost, work.across = across, work.down = int(down);
    }
}

} // namespace

bool vl_cuda_thin_gradients(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator sum, vl_tensor x)
{
    int64_t rows = matmul->out.rows, columns = vl_matmul_depth(matmul);
    if (!vl_cuda_is_thin(*matmul, sum, x, RANK))
        return false;
    const vl_cuda *cuda = vl_cuda_state(k);
    job work = {matmul->a, matmul->b, x};
    choose_rectangle(work, cuda);
    int64_t across = vl_divide_up(columns, work.across * TILE), down = vl_divide_up(rows, work.down * TILE);
    if ((across * rows + down * columns) * RANK * int64_t(sizeof(float)) > VL_CUDA_SCRATCH_BYTES)
        return false;

    work.of_out = {static_cast<float *>(cuda->scratch), int(across), int(rows)};
    work.of_sum = {work.of_out.values + across * rows * RANK, int(down), int(columns)};
    launch_early(k, "matmul_and_gradient", share_kernel,
                 {dim3(unsigned(across), unsigned(down)), THREADS, sizeof(stages)}, work);
    int64_t blocks_of_out = vl_divide_up(rows, TOTAL_ROWS);
    launch_early(k, "matmul_and_gradient", total_kernel,
                 {unsigned(blocks_of_out + vl_divide_up(columns, TOTAL_ROWS)), THREADS},
                 total{work.of_out, {matmul->out, true}, matmul->scale == 0 ? 1 : matmul->scale},
                 total{work.of_sum, sum, 1}, int(blocks_of_out));
    return true;
}
