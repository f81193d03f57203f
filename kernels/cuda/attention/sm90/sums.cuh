/* The float32 sums to which the blocks of Hopper's backward pass add, and the kernels before and after it. */
#pragma once

#include "kernels/cuda/attention/sm90/barriers.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace attention::sm90
{

constexpr int SUM_ROWS = VL_ATTENTION_SUM_ROWS;
using statistics_tile = query_statistics<SUM_ROWS>;

/* Four values of each lane's fragment: 16 rows of 8 columns. Sums keep this order, so that a warp's
 * additions go to consecutive addresses. */
struct sum_piece {
    float4 lanes[32];
};

template <int WIDTH> struct sum_tile {
    sum_piece strips[SUM_ROWS / 16][WIDTH / 8];
};

/* A T for each head and each SUM_ROWS rows of each span. */
template <typename T> struct tile_array {
    T *tiles;
    side of;
    int slots;

    __device__ T &at(const work &w, int head, int row) const
    {
        return tiles[(int64_t)head * slots + first_slot(first_row(w.span, of), w.span_index, SUM_ROWS) +
                     row / SUM_ROWS];
    }
};

/* Keys and values have sums only where heads share them. */
template <int WIDTH> struct backward_scratch {
    tile_array<statistics_tile> statistics;
    tile_array<sum_tile<WIDTH>> queries, keys, values;
    char *end;

    backward_scratch(const vl_attention &a, void *memory) : end(static_cast<char *>(memory))
    {
        int shared_heads = a.heads > a.key_heads ? a.key_heads : 0;
        carve(statistics, side::queries, a.queries.rows, a.span_count, a.heads);
        carve(queries, side::queries, a.queries.rows, a.span_count, a.heads);
        carve(keys, side::keys, a.keys.rows, a.span_count, shared_heads);
        carve(values, side::keys, a.keys.rows, a.span_count, shared_heads);
    }

  private:
    template <typename T> void carve(tile_array<T> &array, side of, int rows, int spans, int heads)
    {
        array = {reinterpret_cast<T *>(end), of, first_slot(rows, spans, SUM_ROWS)};
        end += sizeof(T) * array.slots * heads;
    }
};

template <int COLUMNS> __device__ float4 piece_of(const fragment<COLUMNS> &x, int piece)
{
    const float *values = &x.values[4 * piece];
    return {values[0], values[1], values[2], values[3]};
}

/* Adds a warp's fragment to `sums`. */
template <int COLUMNS> __device__ void add_directly(sum_piece *sums, const fragment<COLUMNS> &x)
{
#pragma unroll
    for (int piece = 0; piece < COLUMNS / 8; piece++) {
        float4 v = piece_of(x, piece);
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&sums[piece].lanes[lane()]),
                     "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
                     : "memory");
    }
}

/* Waits until all but the warp's latest PENDING additions have left shared memory. */
template <int PENDING> __device__ void await_additions()
{
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
    __syncwarp();
}

/* The same through the copy engine, by way of `staging` in shared memory. In a loop, this is faster. */
template <int COLUMNS>
__device__ void start_addition(sum_piece *sums, sum_piece *staging, const fragment<COLUMNS> &x)
{
#pragma unroll
    for (int piece = 0; piece < COLUMNS / 8; piece++)
        staging[piece].lanes[lane()] = piece_of(x, piece);
    publish_shared_writes();
    __syncwarp();
    if (lane() == 0)
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
                     "cp.async.bulk.commit_group;" ::"l"(sums),
                     "r"(shared_address(staging)), "n"(COLUMNS / 8 * sizeof(sum_piece))
                     : "memory");
}

constexpr int PREPARING_THREADS = 4 * SUM_ROWS;

/* Writes the queries' statistics, and clears their sums. */
template <int WIDTH>
__global__ void __launch_bounds__(PREPARING_THREADS)
    prepare_queries(const vl_attention a, const vl_attention_gradients g, const schedule tiles,
                    const backward_scratch<WIDTH> scratch)
{
    work w = tiles.find(blockIdx.x);
    if (w.row < 0)
        return;
    int row = threadIdx.x / 4;
    float shift = backward_shift(a, w.span, w.head, w.row + row);
    float mean = mean_gradient<WIDTH>(a, g, w, w.row + row);
    if (lane_column() == 0) {
        statistics_tile &statistics = scratch.statistics.at(w, w.head, w.row);
        statistics.shifts[row] = shift;
        statistics.means[row] = mean;
    }
    float4 *sums = reinterpret_cast<float4 *>(&scratch.queries.at(w, w.head, w.row));
    for (int i = threadIdx.x; i < SUM_ROWS * WIDTH / 4; i += PREPARING_THREADS)
        sums[i] = {};
}

/* A thread takes what a quad added to one piece: eight columns of two rows. */
template <int WIDTH>
__global__ void __launch_bounds__(4 * WIDTH)
    round_sums(const vl_attention a, const schedule tiles, const tile_array<sum_tile<WIDTH>> sums,
               const vl_tensor gradient, float scale)
{
    work w = tiles.find(blockIdx.x);
    if (w.row < 0)
        return;
    int piece = threadIdx.x % (WIDTH / 8), quad = threadIdx.x / (WIDTH / 8) % 8, strip = threadIdx.x / WIDTH;
    const float4 *lanes = &sums.at(w, w.head, w.row).strips[strip][piece].lanes[4 * quad];
    uint32_t pairs[2][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float4 values = lanes[i];
        pairs[0][i] = pack(values.x * scale, values.y * scale);
        pairs[1][i] = pack(values.z * scale, values.w * scale);
    }
    head_view to(a, gradient, w.span, sums.of, w.head, w.row + 16 * strip + quad);
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (8 * half < to.rows && 8 * piece < to.columns)
            *reinterpret_cast<uint4 *>(to.row(8 * half) + 8 * piece) = {pairs[half][0], pairs[half][1],
                                                                        pairs[half][2], pairs[half][3]};
}

} // namespace attention::sm90
