/* The float32 sums to which the blocks of Hopper's backward pass add, and the kernel that clears them. */
#pragma once

#include "kernels/cuda/attention/sm90/tiles.cuh"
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

/* Counts the additions that a sum has had, for those who must come after them. Every thread that adds in a
 * fixed order awaits its turn, and one passes it on. */
struct sum_turn {
    int taken;

    __device__ bool has_come(int turn) const
    {
        int seen;
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(&taken) : "memory");
        return seen == turn;
    }

    __device__ void await(int turn) const
    {
        while (!has_come(turn))
            ;
    }

    __device__ void pass()
    {
        asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(&taken) : "memory");
    }
};

struct key_tile_turns {
    sum_turn strips[SUM_ROWS / 16];
};

/* For each tile of SUM_KEYS keys, so many threads add to the queries' sums. */
constexpr int SUM_KEYS = 128, ADDERS = 2;

struct alignas(16) query_tile_turns {
    sum_turn parts[ADDERS]; /* of the columns, which are added to separately */
    sum_turn finished;      /* in a head's first tile: counts the adders that are done with the head */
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
    tile_array<query_tile_turns> query_turns;
    tile_array<key_tile_turns> key_turns;
    char *end;

    backward_scratch(const vl_attention &a, void *memory) : end(static_cast<char *>(memory))
    {
        int shared_heads = a.heads > a.key_heads ? a.key_heads : 0;
        carve(statistics, side::queries, a.queries.rows, a.span_count, a.heads);
        carve(queries, side::queries, a.queries.rows, a.span_count, a.heads);
        carve(keys, side::keys, a.keys.rows, a.span_count, shared_heads);
        carve(values, side::keys, a.keys.rows, a.span_count, shared_heads);
        carve(query_turns, side::queries, a.queries.rows, a.span_count, a.heads);
        carve(key_turns, side::keys, a.keys.rows, a.span_count, shared_heads);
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
    for (int piece = 0; piece < COLUMNS / 8; piece++)
        add_four(&sums[piece].lanes[lane()], piece_of(x, piece));
}

/* The same through the copy engine, which is faster in a loop. A warp stages its fragment in shared memory,
 */
template <int COLUMNS> __device__ void stage(sum_piece *staging, const fragment<COLUMNS> &x)
{
#pragma unroll
    for (int piece = 0; piece < COLUMNS / 8; piece++)
        staging[piece].lanes[lane()] = piece_of(x, piece);
}

/* and one thread adds a staged tile to the columns of `sums` from `column` on. It returns once the tile has
 * left shared memory. */
template <int WIDTH, int COLUMNS>
__device__ void start_addition(sum_tile<WIDTH> &sums, int column, const sum_tile<COLUMNS> &staged)
{
#pragma unroll
    for (int strip = 0; strip < SUM_ROWS / 16; strip++)
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                         &sums.strips[strip][column / 8]),
                     "r"(shared_address(staged.strips[strip])), "n"(sizeof *staged.strips)
                     : "memory");
    asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* Passes a turn on once this thread's additions have arrived. */
__device__ inline void pass_after_additions(sum_turn &turn)
{
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    turn.pass();
}

constexpr int PREPARING_THREADS = 4 * SUM_ROWS;

/* Writes the queries' statistics, and clears all the sums and turns. */
template <int WIDTH>
__global__ void __launch_bounds__(PREPARING_THREADS, 4)
    prepare_queries(const vl_attention a, const vl_attention_gradients g, const schedule tiles,
                    const backward_scratch<WIDTH> scratch)
{
    await_earlier_kernels();
    float4 *key_sums = reinterpret_cast<float4 *>(scratch.keys.tiles) + blockIdx.x * PREPARING_THREADS;
    for (float4 *at = key_sums + threadIdx.x; at < reinterpret_cast<float4 *>(scratch.end);
         at += gridDim.x * PREPARING_THREADS)
        *at = {};
    if (int(blockIdx.x) >= tiles.items)
        return;
    work w = tiles.find(tiles.items - 1 - blockIdx.x); /* the last rows are still in L2 */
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

} // namespace attention::sm90
