/* Thin matmuls with dropout on the wide tensor. A matmul may take its rows, columns and terms in any order,
 * so each kernel numbers them as the lanes happen to hold them. */
#include "kernels/cuda/matmul/patches.cuh"

using namespace patches;

namespace
{

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int NARROW = 16, WIDE = 64; /* the ranks that a block can take; a larger one is cut up */

__device__ int quad()
{
    return lane() / 4;
}

__device__ int in_quad()
{
    return lane() % 4;
}

struct job {
    vl_dropped_layers layers;
    vl_tensor wide, low;
    int rows, columns, rank; /* of one piece */
    uint32_t least_kept;     /* of a draw's upper half */
    float scale;

    job(const vl_dropped_layers &layers, vl_tensor wide, vl_tensor low, float factor)
        : layers(layers), wide(wide), low(low), rows(int(wide.rows)), columns(int(wide.columns)),
          rank(int(vl_dropped_rank(&layers, low, wide))),
          least_kept(vl_dropout_threshold(layers.dropouts[0].probability) << 8),
          scale(factor * vl_dropout_scale(layers.dropouts[0].probability))
    {
    }

    bool is_fast() const
    {
        return rows > 0 && rank % CHUNK == 0 && all_fast(wide, low, layers.a);
    }

    /* Of the patch from this row and column on. */
    __device__ uint32_t &stored_mask(int piece, int row, int column) const
    {
        int line = piece * ((rows + PATCH_ROWS - 1) / PATCH_ROWS) + row / PATCH_ROWS;
        return static_cast<uint32_t *>(
            layers.masks)[int64_t(line) * ((columns + CHUNK - 1) / CHUNK) + column / CHUNK];
    }

    __device__ mask drawn_mask(int piece, int row, int column) const
    {
        return row_keys(layers.dropouts[piece], row, rows).draw(column, least_kept);
    }
};

/* The RANK rows of A that a block takes. */
template <int RANK> struct rank_tile {
    int piece, first, count; /* `first` counts among all pieces' */

    __device__ rank_tile(const job &work, int index) : piece(index % work.layers.pieces)
    {
        int in_piece = index / work.layers.pieces * RANK;
        first = piece * work.rank + in_piece;
        count = work.rank - in_piece;
    }

    static unsigned total(const job &work)
    {
        return unsigned(work.layers.pieces * vl_divide_up(work.rank, RANK));
    }
};

/* A block makes 32 rows of the result, a patch for each quad. Its warps take turns at 32 columns, and add up
 * their sums at the end. The draws set the pace. */
constexpr int FORWARD_ROWS = 8 * PATCH_ROWS, FORWARD_COLUMNS = 4 * CHUNK, FORWARD_STAGES = 2;

template <int RANK> struct forward_slots {
    values x[PATCH_ROWS][WARP], a[RANK / 8][WARP];
};

/* sums[2 * eight terms + half of the patch] */
template <int RANK>
__device__ void multiply(float (&sums)[RANK / 4][4], const forward_slots<RANK> &slots, mask kept)
{
    values x[PATCH_ROWS];
#pragma unroll
    for (int i = 0; i < PATCH_ROWS; i++)
        x[i] = slots.x[i][lane()];
    kept.apply(x);
#pragma unroll
    for (int n = 0; n < RANK / 8; n++) {
        values a = slots.a[n][lane()];
#pragma unroll
        for (int j = 0; j < CHUNK / 2; j += 2)
#pragma unroll
            for (int m = 0; m < 2; m++) {
                const uint32_t *upper = x[2 * m].pairs, *lower = x[2 * m + 1].pairs;
                const uint32_t left[] = {upper[j], lower[j], upper[j + 1], lower[j + 1]};
                mma(sums[2 * n + m], left, a.pairs[j], a.pairs[j + 1]);
            }
    }
}

/* The warps' sums take the place of their slots. */
template <int RANK>
__device__ void write_low(const job &work, const rank_tile<RANK> &tile, int row,
                          const float (&sums)[RANK / 4][4])
{
    int warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    auto *of_warp = &shared_storage<float4[RANK / 4][WARP]>();
    static_assert(sizeof *of_warp <= FORWARD_STAGES * sizeof(forward_slots<RANK>));
    __syncthreads();
#pragma unroll
    for (int i = 0; i < RANK / 4; i++)
        of_warp[warp][i][lane()] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    __syncthreads();
    for (int i = warp; i < min(RANK, tile.count) / 4; i += warps) {
        float4 total = {};
        for (int other = 0; other < warps; other++) {
            float4 four = of_warp[other][i][lane()];
            total = {total.x + four.x, total.y + four.y, total.z + four.z, total.w + four.w};
        }
        auto write = [&](int to_row, float even, float odd) {
            uint16_t *pair = address<uint16_t>(work.low, {to_row, tile.first + i / 2 * 8 + 2 * in_quad()});
            if (to_row < work.rows)
                *reinterpret_cast<uint32_t *>(pair) = bf16_pair(even * work.scale, odd * work.scale);
        };
        write(row + i % 2 * 2, total.x, total.y);
        write(row + i % 2 * 2 + 1, total.z, total.w);
    }
}

template <int RANK>
__global__ void __launch_bounds__(2 * THREADS)
    forward_kernel(const __grid_constant__ job work, unsigned tiles)
{
    await_earlier_kernels();
    rank_tile<RANK> tile(work, blockIdx.x % tiles);
    int row = blockIdx.x / tiles * FORWARD_ROWS + PATCH_ROWS * quad();
    bool stores = work.layers.masks && row < work.rows && tile.count == work.rank;
    row_keys keys(work.layers.dropouts[tile.piece], row, work.rows);
    float sums[RANK / 4][4] = {};
    auto fetch = [&](forward_slots<RANK> &slots, int left) {
        int column = left + in_quad() * CHUNK;
        bool inside = column < work.columns;
#pragma unroll
        for (int i = 0; i < PATCH_ROWS; i++)
            slots.x[i][lane()].template fetch<false>(work.wide, row + i, column,
                                                     inside && row + i < work.rows);
#pragma unroll
        for (int n = 0; n < RANK / 8; n++)
            slots.a[n][lane()].template fetch<true>(work.layers.a, tile.first + 8 * n + quad(), column,
                                                    inside && 8 * n < tile.count);
    };
    auto use = [&](const forward_slots<RANK> &slots, int left) {
        int column = left + in_quad() * CHUNK;
        mask kept = keys.draw(column, work.least_kept);
        if (stores && column < work.columns)
            work.stored_mask(tile.piece, row, column) = kept.bits;
        multiply(sums, slots, kept);
    };
    each_step<FORWARD_STAGES, forward_slots<RANK>>(threadIdx.x / WARP * FORWARD_COLUMNS, work.columns,
                                                   blockDim.x / WARP * FORWARD_COLUMNS, fetch, use);
    write_low(work, tile, row, sums);
}

/* For a forward pass that the kernel above cannot take, since the backward pass's may. */
struct store_masks {
    job work;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        int row = int(at.row) * PATCH_ROWS, column = int(at.column);
        for (int piece = 0; piece < work.layers.pieces; piece++)
            work.stored_mask(piece, row, column) = work.drawn_mask(piece, row, column).bits;
    }
};

template <int RANK> void launch_forward(const vl_kernels *k, const job &work)
{
    unsigned tiles = rank_tile<RANK>::total(work),
             blocks = tiles * unsigned(vl_divide_up(work.rows, FORWARD_ROWS));
    /* More warps fill the card with a small pack, but sum in another order. */
    const vl_cuda *cuda = vl_cuda_state(k);
    unsigned warps = int(blocks) <= cuda->processors && !cuda->deterministic ? 2 * WARPS : WARPS;
    launch_early(k, "dropped_matmul", forward_kernel<RANK>,
                 {blocks, warps * WARP, int(warps * FORWARD_STAGES * sizeof(forward_slots<RANK>))}, work,
                 tiles);
}

void forward(const vl_kernels *k, const vl_dropped_layers *layers, vl_tensor low, vl_tensor x, float scale)
{
    job work(*layers, x, low, scale == 0 ? 1 : scale);
    if (work.is_fast())
        return work.rank <= NARROW ? launch_forward<NARROW>(k, work) : launch_forward<WIDE>(k, work);
    vl_drop_then_matmul(k, layers, low, x, scale);
    if (layers->masks)
        each_chunk<false>(k, "dropped_matmul", {vl_divide_up(x.rows, PATCH_ROWS), x.columns},
                          store_masks{work});
}

/* Going backward, a warp takes a strip of 64 columns down a run of rows, 16 at a step. */
constexpr int STRIP = strip_step::COLUMNS, STEP_ROWS = strip_step::ROWS;
static_assert(STRIP == WIDE);

/* Cuts the rows into runs, the grid's z, so that its blocks just fill the card. Returns their length. */
int cut_into_runs(const vl_kernels *k, const job &work, dim3 &grid, int resident_blocks, int least_rows)
{
    int64_t most_runs = VL_MAX(resident_blocks * vl_cuda_state(k)->processors / int(grid.x * grid.y), 1);
    int64_t run_rows = vl_round_up(VL_MAX(vl_divide_up(work.rows, most_runs), least_rows), STEP_ROWS);
    grid.z = unsigned(vl_divide_up(work.rows, run_rows));
    return int(run_rows);
}

struct backward_slots {
    strip_step wide, d_low;
    uint32_t masks[WARP];
};

/* In each step, a lane has the patch of its quad's chunk, and of its place in the quad. */
struct seat {
    const job &work;
    rank_tile<WIDE> tile;
    int left, top, end_row;

    __device__ seat(const job &work, int tile_index, int run_rows)
        : work(work), tile(work, tile_index), left((blockIdx.y * WARPS + threadIdx.x / WARP) * STRIP),
          top(blockIdx.z * run_rows), end_row(min(top + run_rows, work.rows))
    {
    }

    __device__ int column() const
    {
        return left + quad() * CHUNK;
    }

    __device__ void fetch(backward_slots &slots, int first, bool with_wide) const
    {
        int row = first + PATCH_ROWS * in_quad();
        if (with_wide)
            slots.wide.fetch<false>(work.wide, first, left, end_row, work.columns);
        slots.d_low.fetch<true>(work.low, first, tile.first, end_row, tile.first + tile.count);
        if (work.layers.masks)
            copy_or_clear<sizeof *slots.masks, true>(&slots.masks[lane()],
                                                     &work.stored_mask(tile.piece, row, column()),
                                                     row < end_row && column() < work.columns);
    }

    __device__ mask kept(const backward_slots &slots, int first) const
    {
        return work.layers.masks ? mask{slots.masks[lane()]}
                                 : work.drawn_mask(tile.piece, first + PATCH_ROWS * in_quad(), column());
    }
};

__device__ values &in_patch(strip_step &step, int row)
{
    return step.at(PATCH_ROWS * in_quad() + row, quad());
}

/* x's gradient is made transposed, with a strip of WIDE rows of A as the left operand. A lane has eight terms
 * of each half of those. */
struct strip_of_a {
    uint32_t pairs[WIDE / 16][CHUNK / 2][4];

    __device__ strip_of_a(const job &work, const rank_tile<WIDE> &tile, int column)
    {
#pragma unroll
        for (int step = 0; step < WIDE / 16; step++) {
            int term = step / 2 * (WIDE / 2) + in_quad() * CHUNK + step % 2 * 4;
            values a[4] = {};
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (term < tile.count && column < work.columns)
                    a[i] = *reinterpret_cast<const values *>(
                        address<uint16_t>(work.layers.a, {tile.first + term + i, column}));
#pragma unroll
            for (int i = 0; i < 2 * CHUNK; i++)
                pairs[step][i / 4][i % 4] = a[i / 2 % 2 * 2].above(a[i / 2 % 2 * 2 + 1], i / 4 * 2 + i % 2);
        }
    }

    __device__ void multiply(values (&patch)[PATCH_ROWS], strip_step &d_low, float scale) const
    {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = quad() / 2 * PATCH_ROWS + 2 * half + quad() % 2;
            const values right[] = {d_low.at(row, in_quad()), d_low.at(row, 4 + in_quad())};
#pragma unroll
            for (int pair = 0; pair < CHUNK / 2; pair++) {
                float sum[4] = {};
#pragma unroll
                for (int step = 0; step < WIDE / 16; step++)
                    mma(sum, pairs[step][pair], right[step / 2].pairs[step % 2 * 2],
                        right[step / 2].pairs[step % 2 * 2 + 1]);
                patch[2 * half].pairs[pair] = bf16_pair(sum[0] * scale, sum[2] * scale);
                patch[2 * half + 1].pairs[pair] = bf16_pair(sum[1] * scale, sum[3] * scale);
            }
        }
    }
};

constexpr int BACKWARD_STAGES = 3, BACKWARD_BLOCKS = 3, LEAST_BACKWARD_ROWS = 64;

/* Each tile of the ranks adds to what this warp wrote for the one before. */
__global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS)
    backward_kernel(const __grid_constant__ job work, int tiles, int run_rows)
{
    await_earlier_kernels();
#pragma unroll 1
    for (int index = 0; index < tiles; index++) {
        seat mine(work, index, run_rows);
        strip_of_a a(work, mine.tile, mine.column());
        auto fetch = [&](backward_slots &slots, int top) { mine.fetch(slots, top, index > 0); };
        auto use = [&](backward_slots &slots, int top) {
            mask kept = mine.kept(slots, top);
            values patch[PATCH_ROWS];
            a.multiply(patch, slots.d_low, work.scale);
            kept.apply(patch);
#pragma unroll
            for (int i = 0; i < PATCH_ROWS; i++) {
                uint4 &total = reinterpret_cast<uint4 &>(in_patch(slots.wide, i));
                total = index > 0 ? sum_of_chunks(total, patch[i].bits()) : patch[i].bits();
            }
            __syncwarp();
            slots.wide.each_copied(top, mine.left, mine.end_row, work.columns,
                                   [&](values total, place at) { store_bits(work.wide, at, total.bits()); });
        };
        each_step<BACKWARD_STAGES, backward_slots>(mine.top, mine.end_row, STEP_ROWS, fetch, use);
    }
}

void backward(const vl_kernels *k, const vl_dropped_layers *layers, vl_tensor dx, vl_tensor d_low)
{
    job work(*layers, dx, d_low, 1);
    if (!work.is_fast())
        return vl_matmul_then_drop(k, layers, dx, d_low);
    dim3 grid(1, unsigned(vl_divide_up(work.columns, WARPS * STRIP)));
    int run_rows = cut_into_runs(k, work, grid, BACKWARD_BLOCKS, LEAST_BACKWARD_ROWS);
    launch_early(k, "dropped_matmul_backward", backward_kernel,
                 {grid, THREADS, WARPS * BACKWARD_STAGES * sizeof(backward_slots)}, work,
                 int(rank_tile<WIDE>::total(work)), run_rows);
}

/* For A's gradient, each run leaves its share in the scratch. */
struct shares {
    vl_tensor all; /* one under another */
    int count, run_rows;
};

/* sums[pair of terms][column in a chunk] */
__device__ void add_step(float (&sums)[CHUNK / 2][CHUNK][4], backward_slots &slots, mask kept)
{
    values x[PATCH_ROWS], d_low[PATCH_ROWS];
#pragma unroll
    for (int i = 0; i < PATCH_ROWS; i++)
        x[i] = in_patch(slots.wide, i), d_low[i] = in_patch(slots.d_low, i);
    kept.apply(x);
#pragma unroll
    for (int m = 0; m < CHUNK / 2; m++) {
        const uint32_t left[] = {d_low[0].above(d_low[1], 2 * m), d_low[0].above(d_low[1], 2 * m + 1),
                                 d_low[2].above(d_low[3], 2 * m), d_low[2].above(d_low[3], 2 * m + 1)};
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            mma(sums[m][i], left, x[0].above(x[1], i), x[2].above(x[3], i));
    }
}

constexpr int GRADIENT_STAGES = 5, GRADIENT_BLOCKS = 2, LEAST_GRADIENT_ROWS = 256;

__global__ void __launch_bounds__(THREADS, GRADIENT_BLOCKS)
    gradient_kernel(const __grid_constant__ job work, const shares to)
{
    await_earlier_kernels();
    seat mine(work, blockIdx.x, to.run_rows);
    float sums[CHUNK / 2][CHUNK][4] = {};
    each_step<GRADIENT_STAGES, backward_slots>(
        mine.top, mine.end_row, STEP_ROWS,
        [&](backward_slots &slots, int top) { mine.fetch(slots, top, true); },
        [&](backward_slots &slots, int top) { add_step(sums, slots, mine.kept(slots, top)); });
#pragma unroll
    for (int j = 0; j < CHUNK; j++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int term = quad() * CHUNK + j, column = mine.left + (2 * in_quad() + half) * CHUNK,
                at = j % 2 * 2 + half;
            const float(&sum)[CHUNK][4] = sums[j / 2];
            if (term >= mine.tile.count || column >= work.columns)
                continue;
            float4 *fours = reinterpret_cast<float4 *>(
                address<float>(to.all, {blockIdx.z * work.low.columns + mine.tile.first + term, column}));
            fours[0] = {sum[0][at], sum[1][at], sum[2][at], sum[3][at]};
            fours[1] = {sum[4][at], sum[5][at], sum[6][at], sum[7][at]};
        }
}

/* A thread for each element, since there are few, and many shares of each. */
__global__ void total_kernel(const shares from, const vl_accumulator to, float scale)
{
    await_earlier_kernels();
    int64_t size = to.tensor.rows * to.tensor.columns, index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= size)
        return;
    float total = 0, *sum = address<float>(to.tensor, {index / to.tensor.columns, index % to.tensor.columns});
#pragma unroll 8
    for (int share = 0; share < from.count; share++)
        total += static_cast<const float *>(from.all.data)[share * size + index];
    *sum = (to.empty ? 0 : *sum) + scale * total;
}

bool launch_gradient(const vl_kernels *k, const job &work, vl_accumulator da)
{
    const vl_cuda *cuda = vl_cuda_state(k);
    dim3 grid(rank_tile<WIDE>::total(work), unsigned(vl_divide_up(work.columns, WARPS * STRIP)));
    int run_rows = cut_into_runs(k, work, grid, GRADIENT_BLOCKS, LEAST_GRADIENT_ROWS);
    shares parts = {vl_matrix(cuda->scratch, VL_F32, grid.z * da.tensor.rows, work.columns), int(grid.z),
                    run_rows};
    if (vl_bytes_of(parts.all) > double(VL_CUDA_SCRATCH_BYTES))
        return false;
    const char *name = "accumulate_dropped_matmul";
    launch_early(k, name, gradient_kernel, {grid, THREADS, WARPS * GRADIENT_STAGES * sizeof(backward_slots)},
                 work, parts);
    launch_early(k, name, total_kernel,
                 {unsigned(vl_divide_up(da.tensor.rows * work.columns, CHUNK_THREADS)), CHUNK_THREADS}, parts,
                 da, work.scale);
    return true;
}

void accumulate_gradient(const vl_kernels *k, const vl_dropped_layers *layers, vl_accumulator da,
                         vl_tensor d_low, vl_tensor x)
{
    VL_ASSERT(vl_same_shape(da.tensor, layers->a));
    job work(*layers, x, d_low, 1);
    if (!work.is_fast() || da.tensor.dtype != VL_F32 || !launch_gradient(k, work, da))
        vl_drop_then_accumulate(k, layers, da, d_low, x);
}

} // namespace

void vl_cuda_add_dropped_matmuls(vl_kernels *k)
{
    static const vl_dropped_matmul_kernels kernels = {
        .forward = forward, .backward = backward, .accumulate = accumulate_gradient};
    k->dropped_matmul = &kernels;
}
