/* The backward pass for heads of 256 on Hopper. Such a gradient fills a group's registers, so each group
 * makes only one, in a fixed order and without float32 sums in memory:
 *
 *   - one kernel takes 128 queries past their keys, 64 for each of two groups, and leaves their statistics;
 *   - the other takes 64 keys past the queries of all their heads. One group makes the probabilities and the
 *     values' gradient, and passes the probabilities to the other, which makes the keys' gradient. */
#include "kernels/cuda/attention/sm90/items.cuh"
#include "kernels/cuda/attention/sm90/sums.cuh"

namespace attention::sm90
{
namespace
{

constexpr int WIDTH = 256, ROWS = SUM_ROWS, THREADS = 3 * GROUP_THREADS, WORKING_WARPS = 8;
using row_tile = tile<ROWS, WIDTH>;

struct job {
    vl_attention a;
    vl_attention_gradients g;
    CUtensorMap queries, out_gradients, keys, values;
    tile_array<statistics_tile> statistics;
};

template <int STAGES>
__device__ void load_next(ring<STAGES> &stages, row_tile (&buffers)[STAGES], uint32_t count,
                          const CUtensorMap &map, const work &w, int head, int key)
{
    barrier &full = stages.await_empty(count);
    full.arrive_expecting(sizeof(row_tile));
    buffers[count % STAGES].load(map, w.span, side::keys, head, key, full);
}

/* In both blocks, `count` is of the steps that they have been through. */
struct query_block {
    row_tile queries[2], out_gradients[2], keys[2], values[1];
    item_queue items;
    ring<2> key_ring;
    ring<1> value_ring;

    __device__ void initialise()
    {
        key_ring.initialise(1, WORKING_WARPS);
        value_ring.initialise(1, WORKING_WARPS);
    }

    /* Queries that see no key take one masked tile. */
    static __device__ int key_end(const job &j, const work &w)
    {
        return max(keys_seen(w.span, j.a.causal, w.row + 2 * ROWS - 1), 1);
    }

    template <typename Announce>
    __device__ void load(const job &j, const work &w, Announce announce, uint32_t &count)
    {
#pragma unroll 1
        for (int key = 0, end = key_end(j, w); key < end; key += ROWS, count++) {
            load_next(key_ring, keys, count, j.keys, w, key_head_of(j.a, w.head), key);
            if (key == 0) {
                barrier &loaded = announce(sizeof queries + sizeof out_gradients);
#pragma unroll 1
                for (int group = 0; group < 2; group++) {
                    queries[group].load(j.queries, w.span, side::queries, w.head, w.row + group * ROWS,
                                        loaded);
                    out_gradients[group].load(j.out_gradients, w.span, side::queries, w.head,
                                              w.row + group * ROWS, loaded);
                }
            }
            load_next(value_ring, values, count, j.values, w, key_head_of(j.a, w.head), key);
        }
    }

    __device__ void process(const job &j, const work &w, int group, uint32_t &count)
    {
        const vl_attention &a = j.a;
        int query = uniform(w.row + (threadIdx.x / 32 - 4) * 16), end = uniform(key_end(j, w));
        int unmasked_keys = uniform(keys_seen(w.span, a.causal, query));
        float shifts[2], means[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int row = query + lane_row(half);
            shifts[half] = backward_shift(a, w.span, w.head, row);
            means[half] = mean_gradient<WIDTH>(a, j.g, w, row);
            if (lane_column() == 0 && w.row + group * ROWS < w.span.queries) {
                statistics_tile &kept = j.statistics.at(w, w.head, row);
                kept.shifts[row % ROWS] = shifts[half], kept.means[row % ROWS] = means[half];
            }
        }

        fragment<WIDTH> sum = {};
#pragma unroll 1
        for (int key = 0; key < end; key += ROWS, count++) {
            fragment<ROWS> scores, gradients;
            key_ring.await_full(count);
            begin_matmuls();
            start_matmul<false, WIDTH>(scores, queries[group].over_columns(), keys[count % 2].over_columns());
            value_ring.await_full(count);
            begin_matmuls();
            start_matmul<false, WIDTH>(gradients, out_gradients[group].over_columns(),
                                       values[0].over_columns());
            await_matmuls<0>(scores, gradients);
            value_ring.release(count);
            if (key + ROWS >= end)
                items.release();
            if (key + ROWS > unmasked_keys)
                mask_by_query(scores, w.span, a.causal, query, key);
#pragma unroll
            for (int i = 0; i < scores.SIZE; i++)
                gradients.values[i] = weight_of(scores.values[i], a.scale, shifts[half_of(i)]) *
                                      (gradients.values[i] - means[half_of(i)]);
            operand<ROWS> factors = gradients.rounded();
            begin_matmuls(sum, factors);
            start_matmul<true, ROWS>(sum, factors, keys[count % 2].over_rows());
            await_matmuls<0>(sum);
            key_ring.release(count);
        }
        sum.scale_rows({a.scale, a.scale});
        write_head(head_view(a, j.g.queries, w.span, side::queries, w.head, query), sum);
    }
};

/* Of each pair of tiles, the first group multiplies by the first: keys by queries, and values by gradients.
 */
struct key_block {
    static constexpr int STAGES = 2;
    row_tile own[2], passing[STAGES][2];
    uint4 probabilities[2][ROWS / 16][GROUP_THREADS];
    statistics_tile statistics[STAGES];
    item_queue items;
    ring<STAGES> query_ring;
    ring<2> probability_ring;

    __device__ void initialise()
    {
        query_ring.initialise(1, WORKING_WARPS);
        probability_ring.initialise(WORKING_WARPS / 2, WORKING_WARPS / 2);
    }

    static __device__ int first_query(const job &j, const work &w)
    {
        return first_query_seeing(w.span, j.a.causal, w.row) / ROWS * ROWS;
    }

    template <typename Announce>
    __device__ void load(const job &j, const work &w, Announce announce, uint32_t &count)
    {
        barrier &loaded = announce(sizeof own);
        own[0].load(j.keys, w.span, side::keys, w.head, w.row, loaded);
        own[1].load(j.values, w.span, side::keys, w.head, w.row, loaded);
        int members = j.a.heads / j.a.key_heads;
#pragma unroll 1
        for (int head = w.head * members; head < (w.head + 1) * members; head++)
#pragma unroll 1
            for (int query = first_query(j, w); query < w.span.queries; query += ROWS, count++) {
                barrier &full = query_ring.await_empty(count);
                full.arrive_expecting(sizeof *passing + sizeof *statistics);
                passing[count % STAGES][0].load(j.queries, w.span, side::queries, head, query, full);
                passing[count % STAGES][1].load(j.out_gradients, w.span, side::queries, head, query, full);
                load_whole(statistics[count % STAGES], j.statistics.at(w, head, query), full);
            }
    }

    __device__ operand<ROWS> pass_probabilities(const fragment<ROWS> &dots, uint32_t count)
    {
        operand<ROWS> x = dots.rounded();
        barrier &written = probability_ring.await_empty(count);
#pragma unroll
        for (int i = 0; i < ROWS / 16; i++)
            probabilities[count % 2][i][threadIdx.x % GROUP_THREADS] = {
                x.pairs[4 * i], x.pairs[4 * i + 1], x.pairs[4 * i + 2], x.pairs[4 * i + 3]};
        __syncwarp();
        written.arrive();
        return x;
    }

    __device__ operand<ROWS> take_probabilities(uint32_t count)
    {
        operand<ROWS> x;
        probability_ring.await_full(count);
#pragma unroll
        for (int i = 0; i < ROWS / 16; i++) {
            uint4 four = probabilities[count % 2][i][threadIdx.x % GROUP_THREADS];
            x.pairs[4 * i] = four.x, x.pairs[4 * i + 1] = four.y, x.pairs[4 * i + 2] = four.z,
                        x.pairs[4 * i + 3] = four.w;
        }
        __syncwarp();
        probability_ring.release(count);
        return x;
    }

    __device__ void process(const job &j, const work &w, int group, uint32_t &count)
    {
        const vl_attention &a = j.a;
        int key = uniform(w.row + threadIdx.x / 32 % 4 * 16), first = uniform(first_query(j, w)),
            end = uniform(w.span.queries);
        int masked_end = uniform(first_query_seeing(w.span, a.causal, key + 15));
        uint32_t last = count + (end - first + ROWS - 1) / ROWS * (a.heads / a.key_heads);
        if (count == last)
            items.release();
        fragment<WIDTH> sum = {};
#pragma unroll 1
        for (int query = first; count != last; query = query + ROWS < end ? query + ROWS : first, count++) {
            int stage = count % STAGES;
            fragment<ROWS> dots;
            operand<ROWS> factors;
            query_ring.await_full(count);
            begin_matmuls();
            start_matmul<false, WIDTH>(dots, own[group].over_columns(), passing[stage][group].over_columns());
            await_matmuls<0>(dots);
            if (count + 1 == last)
                items.release();
            if (group == 0) {
                if (query < masked_end)
                    mask_by_key(dots, w.span, a.causal, key, query);
                statistics[stage].to_probabilities(dots, a.scale);
                factors = pass_probabilities(dots, count);
            } else {
                statistics[stage].to_score_gradients(dots, widened(take_probabilities(count)));
                factors = dots.rounded();
            }
            begin_matmuls(sum, factors);
            start_matmul<true, ROWS>(sum, factors, passing[stage][1 - group].over_rows());
            await_matmuls<0>(sum);
            query_ring.release(count);
        }
        float scale = group ? a.scale : 1;
        sum.scale_rows({scale, scale});
        write_head(head_view(a, group ? j.g.keys : j.g.values, w.span, side::keys, w.head, key), sum);
    }
};

template <typename Block>
__global__ void __launch_bounds__(THREADS, 1)
    backward(const __grid_constant__ job j, const __grid_constant__ item_source source)
{
    Block &shared = shared_storage<Block>();
    if (threadIdx.x == 0) {
        shared.items.own_tiles.initialise(1, WORKING_WARPS);
        shared.initialise();
        publish_shared_writes();
    }
    __syncthreads();
    await_earlier_kernels();

    int role = uniform(threadIdx.x / GROUP_THREADS);
    uint32_t count = 0;
    if (role == 0) {
        give_up_registers<40>();
        if (threadIdx.x == 0)
            shared.items.draw(source,
                              [&](const work &w, auto announce) { shared.load(j, w, announce, count); });
    } else {
        claim_registers<232>();
        shared.items.each([&](const work &w) { shared.process(j, w, role - 1, count); });
    }
}

} // namespace

void run_wide_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g)
{
    job j = {a,
             g,
             row_tile::map(k, a, a.queries, a.heads),
             row_tile::map(k, a, g.out, a.heads),
             row_tile::map(k, a, a.keys, a.key_heads),
             row_tile::map(k, a, a.values, a.key_heads),
             {static_cast<statistics_tile *>(g.scratch), side::queries,
              first_slot(int(a.queries.rows), a.span_count, ROWS)}};
    item_source queries(k, schedule(a, side::queries, 2 * ROWS, a.heads)),
        keys(k, schedule(a, side::keys, ROWS, a.key_heads));
    launch(k, backward<query_block>, queries.blocks, THREADS, sizeof(query_block), j, queries);
    launch(k, backward<key_block>, keys.blocks, THREADS, sizeof(key_block), j, keys);
}

} // namespace attention::sm90
