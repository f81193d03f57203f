/* Thin matmuls with dropout on the wide tensor, which goes straight between memory and registers.
 *
 * A lane holds patches of it, each a chunk of four rows, whose mask is one word. A matmul may take its rows,
 * columns and terms in any order, so each kernel numbers them as the lanes happen to hold them. */
#include "kernels/cuda/tensor_cores/fragments.cuh"

#include <cuda_bf16.h>

extern "C" {
#include "kernels/common/dropped.h"
}

using tensor_cores::lane, tensor_cores::mma;

namespace
{

constexpr int PATCH_ROWS = 4, WARPS = 4, THREADS = WARPS * WARP;
constexpr int NARROW = 16, WIDE = 64; /* the ranks that a block can take; a larger one is cut up */

__device__ int quad()
{
    return lane() / 4;
}

__device__ int in_quad()
{
    return lane() % 4;
}

/* COUNT values of a row, in pairs. They are zeros unless `inside`. */
template <int COUNT> struct alignas(2 * COUNT) values {
    uint32_t pairs[COUNT / 2];

    static __device__ values at(const vl_tensor &x, int row, int column, bool inside)
    {
        return inside ? *reinterpret_cast<const values *>(address<uint16_t>(x, {row, column})) : values{};
    }

    /* Value i of this row and of another, as a pair. */
    __device__ uint32_t above(const values &next, int i) const
    {
        return __byte_perm(pairs[i / 2], next.pairs[i / 2], i % 2 ? 0x7632 : 0x5410);
    }
};

/* A bit for each kept element of a patch. One shift brings four neighbours' to the tops of the bytes. */
struct mask {
    uint32_t bits;

    static __device__ constexpr uint32_t bit(int row, int column)
    {
        return 0x80u << column % 4 * 8 >> (2 * row + column / 4);
    }

    __device__ void apply(values<CHUNK> (&patch)[PATCH_ROWS]) const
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

    __device__ row_keys(const job &work, int piece, int row)
    {
        const vl_dropout &dropout = work.layers.dropouts[piece];
#pragma unroll
        for (int i = 0; i < PATCH_ROWS; i++)
            keys[i] = dropout.row_keys[min(row + i, work.rows - 1)] + dropout.key;
    }

    __device__ mask draw(const job &work, int column) const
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
                    : "r"(mixed(bits, 27, VL_RANDOM_SECOND_FACTOR).y), "r"(work.least_kept),
                      "r"(mask::bit(row, i)));
            }
        }
        return kept;
    }
};

template <bool STORED> __device__ mask mask_of(const job &work, int piece, int row, int column)
{
    if constexpr (STORED)
        return {row < work.rows && column < work.columns ? work.stored_mask(piece, row, column) : 0};
    else
        return row_keys(work, piece, row).draw(work, column);
}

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
 * their sums at the end. The draws set the pace, and hide the loads. */
constexpr int FORWARD_ROWS = 8 * PATCH_ROWS, FORWARD_WARPS = 12; /* on a multiprocessor */

template <int RANK> struct forward_sums {
    float4 fours[2 * RANK / 8][WARP];
};

template <int RANK>
__global__ void __launch_bounds__(FORWARD_WARPS *WARP)
    forward_kernel(const __grid_constant__ job work, unsigned tiles)
{
    await_earlier_kernels();
    rank_tile<RANK> tile(work, blockIdx.x % tiles);
    int row = blockIdx.x / tiles * FORWARD_ROWS + PATCH_ROWS * quad();
    int warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    row_keys keys(work, tile.piece, row);
    float sums[2 * RANK / 8][4] = {};
    values<CHUNK> x[PATCH_ROWS], a[RANK / 8];
    auto load_at = [&](int column) {
        bool inside = column < work.columns;
#pragma unroll
        for (int i = 0; i < PATCH_ROWS; i++)
            x[i] = values<CHUNK>::at(work.wide, row + i, column, inside && row + i < work.rows);
#pragma unroll
        for (int n = 0; n < RANK / 8; n++)
            a[n] = values<CHUNK>::at(work.layers.a, tile.first + 8 * n + quad(), column,
                                     inside && 8 * n < tile.count);
    };
    bool stores = work.layers.masks && row < work.rows && tile.count == work.rank;
    int column = (4 * warp + in_quad()) * CHUNK;
    load_at(column);
#pragma unroll 1
    for (; column - in_quad() * CHUNK < work.columns; load_at(column += 4 * warps * CHUNK)) {
        mask kept = keys.draw(work, column);
        if (stores && column < work.columns)
            work.stored_mask(tile.piece, row, column) = kept.bits;
        kept.apply(x);
#pragma unroll
        for (int j = 0; j < CHUNK / 2; j += 2)
#pragma unroll
            for (int m = 0; m < 2; m++) {
                const uint32_t *upper = x[2 * m].pairs, *lower = x[2 * m + 1].pairs;
                const uint32_t left[] = {upper[j], lower[j], upper[j + 1], lower[j + 1]};
#pragma unroll
                for (int n = 0; n < RANK / 8; n++)
                    mma(sums[2 * n + m], left, a[n].pairs[j], a[n].pairs[j + 1]);
            }
    }

    forward_sums<RANK> *of_warp = &tensor_cores::shared_storage<forward_sums<RANK>>();
#pragma unroll
    for (int i = 0; i < 2 * RANK / 8; i++)
        of_warp[warp].fours[i][lane()] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    __syncthreads();
    for (int i = warp; i < 2 * min(RANK, tile.count) / 8; i += warps) {
        float4 total = {};
        for (int other = 0; other < warps; other++) {
            float4 four = of_warp[other].fours[i][lane()];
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

/* For a forward pass that the kernel above cannot take, since the backward pass's may. */
struct store_masks {
    job work;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        int row = int(at.row) * PATCH_ROWS, column = int(at.column);
        for (int piece = 0; piece < work.layers.pieces; piece++)
            work.stored_mask(piece, row, column) = mask_of<false>(work, piece, row, column).bits;
    }
};

template <int RANK> void launch_forward(const vl_kernels *k, const job &work)
{
    unsigned tiles = rank_tile<RANK>::total(work),
             blocks = tiles * unsigned(vl_divide_up(work.rows, FORWARD_ROWS));
    unsigned sharing = unsigned(vl_divide_up(blocks, vl_cuda_state(k)->processors));
    unsigned warps = VL_MAX(FORWARD_WARPS / sharing, unsigned(WARPS));
    launch_early(k, "dropped_matmul", forward_kernel<RANK>,
                 {blocks, warps * WARP, int(warps * sizeof(forward_sums<RANK>))}, work, tiles);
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

/* Going backward, a warp takes a strip of 64 columns, a chunk for each quad. */
constexpr int STRIP = 8 * CHUNK, STEP_ROWS = 4 * PATCH_ROWS;

/* x's gradient is made transposed: two steps of rows for each warp, from 32 of the rank at a time. */
constexpr int STEPS = 2, PATCHES_ROWS = STEPS * PATCH_ROWS;

/* Adds to sums[step][half][pair], in which a half is two rows of a patch, and a pair two of its columns. */
__device__ void add_terms(float (&sums)[STEPS][2][CHUNK / 2][4], const job &work, int piece, int in_piece,
                          int top, int column)
{
    bool inside = in_piece < work.rank;
    int term = piece * work.rank + in_piece;
    values<CHUNK> a[CHUNK], d_low[STEPS][2];
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {
        int row = top + i / 2 * STEP_ROWS + quad() / 2 * PATCH_ROWS + i % 2 * 2 + quad() % 2;
        d_low[i / 2][i % 2] = values<CHUNK>::at(work.low, row, term, inside && row < work.rows);
    }
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        a[i] = values<CHUNK>::at(work.layers.a, term + i, column, inside && column < work.columns);
#pragma unroll
    for (int j = 0; j < CHUNK; j += 4)
#pragma unroll
        for (int pair = 0; pair < CHUNK / 2; pair++) {
            const uint32_t left[] = {a[j].above(a[j + 1], 2 * pair), a[j].above(a[j + 1], 2 * pair + 1),
                                     a[j + 2].above(a[j + 3], 2 * pair),
                                     a[j + 2].above(a[j + 3], 2 * pair + 1)};
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++) {
                const uint32_t *right = &d_low[i / 2][i % 2].pairs[j / 2];
                mma(sums[i / 2][i % 2][pair], left, right[0], right[1]);
            }
        }
}

template <bool STORED>
__global__ void __launch_bounds__(THREADS, 3)
    backward_kernel(const __grid_constant__ job work, unsigned across)
{
    await_earlier_kernels();
    int top = (blockIdx.x / across * WARPS + threadIdx.x / WARP) * STEPS * STEP_ROWS;
    int row = top + PATCH_ROWS * in_quad(), column = blockIdx.x % across * STRIP + quad() * CHUNK;
    __nv_bfloat162 totals[PATCHES_ROWS][CHUNK / 2] = {};
#pragma unroll 1
    for (int piece = 0; piece < work.layers.pieces; piece++) {
        mask kept[STEPS];
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            kept[step] = mask_of<STORED>(work, piece, row + step * STEP_ROWS, column);
        float sums[STEPS][2][CHUNK / 2][4] = {};
#pragma unroll 1
        for (int first = 0; first < work.rank; first += 4 * CHUNK)
            add_terms(sums, work, piece, first + in_quad() * CHUNK, top, column);
#pragma unroll
        for (int i = 0; i < PATCHES_ROWS; i++)
#pragma unroll
            for (int pair = 0; pair < CHUNK / 2; pair++) {
                const float *sum = &sums[i / PATCH_ROWS][i / 2 % 2][pair][i % 2];
                auto factor = [&](int in_chunk) {
                    return kept[i / PATCH_ROWS].bits & mask::bit(i % PATCH_ROWS, in_chunk) ? work.scale : 0;
                };
                float2 total = __bfloat1622float2(totals[i][pair]);
                totals[i][pair] = __floats2bfloat162_rn(total.x + factor(2 * pair) * sum[0],
                                                        total.y + factor(2 * pair + 1) * sum[2]);
            }
    }
#pragma unroll
    for (int i = 0; i < PATCHES_ROWS; i++) {
        int to_row = row + i / PATCH_ROWS * STEP_ROWS + i % PATCH_ROWS;
        uint4 bits;
        memcpy(&bits, totals[i], sizeof bits);
        store_bits(work.wide, {to_row, column, to_row < work.rows && column < work.columns ? CHUNK : 0},
                   bits);
    }
}

void backward(const vl_kernels *k, const vl_dropped_layers *layers, vl_tensor dx, vl_tensor d_low)
{
    job work(*layers, dx, d_low, 1);
    if (!work.is_fast())
        return vl_matmul_then_drop(k, layers, dx, d_low);
    unsigned across = unsigned(vl_divide_up(work.columns, STRIP));
    launch_early(k, "dropped_matmul_backward", layers->masks ? backward_kernel<true> : backward_kernel<false>,
                 {across * unsigned(vl_divide_up(work.rows, WARPS * STEPS * STEP_ROWS)), THREADS}, work,
                 across);
}

/* For A's gradient, a warp takes its strip down a run of rows, and leaves its share in the scratch. */
struct shares {
    vl_tensor all; /* one under another */
    int count, run_rows;
};

template <int RANK, bool STORED> struct gradient_step {
    values<CHUNK> x[PATCH_ROWS];
    values<RANK / 8> d_low[PATCH_ROWS];
    mask kept;

    __device__ gradient_step(const job &work, const rank_tile<RANK> &tile, int row, int end_row, int column)
        : kept(mask_of<STORED>(work, tile.piece, row, column))
    {
        int term = quad() * (RANK / 8);
#pragma unroll
        for (int i = 0; i < PATCH_ROWS; i++) {
            x[i] = values<CHUNK>::at(work.wide, row + i, column, row + i < end_row && column < work.columns);
            d_low[i] = values<RANK / 8>::at(work.low, row + i, tile.first + term,
                                            row + i < end_row && term < tile.count);
        }
    }

    /* sums[pair of terms][column in a chunk] */
    __device__ void add_to(float (&sums)[RANK / 16][CHUNK][4])
    {
        kept.apply(x);
#pragma unroll
        for (int m = 0; m < RANK / 16; m++) {
            const uint32_t left[] = {d_low[0].above(d_low[1], 2 * m), d_low[0].above(d_low[1], 2 * m + 1),
                                     d_low[2].above(d_low[3], 2 * m), d_low[2].above(d_low[3], 2 * m + 1)};
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                mma(sums[m][i], left, x[0].above(x[1], i), x[2].above(x[3], i));
        }
    }
};

template <int RANK> constexpr int RESIDENT_BLOCKS = RANK == WIDE ? 2 : 4;

template <int RANK, bool STORED>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS<RANK>)
    gradient_kernel(const __grid_constant__ job work, const shares to)
{
    await_earlier_kernels();
    rank_tile<RANK> tile(work, blockIdx.x);
    int left = (blockIdx.y * WARPS + threadIdx.x / WARP) * STRIP, top = blockIdx.z * to.run_rows;
    int end_row = min(top + to.run_rows, work.rows);
    auto step_at = [&](int first) {
        return gradient_step<RANK, STORED>(work, tile, first + PATCH_ROWS * in_quad(), end_row,
                                           left + quad() * CHUNK);
    };
    float sums[RANK / 16][CHUNK][4] = {};
    auto even = step_at(top), odd = step_at(top + STEP_ROWS);
#pragma unroll 1
    for (int next = top + 2 * STEP_ROWS; next < end_row + 2 * STEP_ROWS; next += 2 * STEP_ROWS) {
        even.add_to(sums);
        even = step_at(next);
        odd.add_to(sums);
        odd = step_at(next + STEP_ROWS);
    }
#pragma unroll
    for (int j = 0; j < RANK / 8; j++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int term = quad() * (RANK / 8) + j, column = left + (2 * in_quad() + half) * CHUNK,
                at = j % 2 * 2 + half;
            const float(&sum)[CHUNK][4] = sums[j / 2];
            if (term >= tile.count || column >= work.columns)
                continue;
            float4 *fours = reinterpret_cast<float4 *>(
                address<float>(to.all, {blockIdx.z * work.low.columns + tile.first + term, column}));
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

template <int RANK> bool launch_gradient(const vl_kernels *k, const job &work, vl_accumulator da)
{
    constexpr int LEAST_RUN_ROWS = 256;
    const vl_cuda *cuda = vl_cuda_state(k);
    dim3 grid(rank_tile<RANK>::total(work), unsigned(vl_divide_up(work.columns, WARPS * STRIP)));
    int64_t most_runs = VL_MAX(RESIDENT_BLOCKS<RANK> * cuda->processors / int(grid.x * grid.y), 1);
    int64_t run_rows = vl_round_up(VL_MAX(vl_divide_up(work.rows, most_runs), LEAST_RUN_ROWS), 2 * STEP_ROWS);
    grid.z = unsigned(vl_divide_up(work.rows, run_rows));
    shares parts = {vl_matrix(cuda->scratch, VL_F32, grid.z * da.tensor.rows, work.columns), int(grid.z),
                    int(run_rows)};
    if (vl_bytes_of(parts.all) > double(VL_CUDA_SCRATCH_BYTES))
        return false;
    const char *name = "accumulate_dropped_matmul";
    launch_early(k, name, work.layers.masks ? gradient_kernel<RANK, true> : gradient_kernel<RANK, false>,
                 {grid, THREADS}, work, parts);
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
    auto launch = work.rank <= NARROW ? launch_gradient<NARROW> : launch_gradient<WIDE>;
    if (!work.is_fast() || da.tensor.dtype != VL_F32 || !launch(k, work, da))
        vl_drop_then_accumulate(k, layers, da, d_low, x);
}

} // namespace

void vl_cuda_add_dropped_matmuls(vl_kernels *k)
{
    static const vl_dropped_matmul_kernels kernels = {
        .forward = forward, .backward = backward, .accumulate = accumulate_gradient};
    k->dropped_matmul = &kernels;
}
