/* Flash attention's backward pass for Hopper. An item takes 128 keys past one head's queries, 64 at a step.
 * A block's four groups of warps have these roles:
 *
 *   0     one thread loads tiles, and two add what group 1 has staged to the queries' float32 sums;
 *   1     multiplies the scores' gradients by the keys, and stages that;
 *   2, 3  each recompute the transposed scores of 64 keys, keep those keys' and values' gradients in
 *         registers, and pass the scores' gradients to group 1. Neither waits for the other.
 *
 * If ORDERED, each sum gets its additions in the order in which their items are drawn: from the last tile of
 * keys to the first, and from the last head to the first. Under a causal mask, a later tile also starts at
 * later queries, so it is ahead of the one that waits for it. */
#include "kernels/cuda/attention/sm90/items.cuh"
#include "kernels/cuda/attention/sm90/rounding.cuh"
#include "kernels/cuda/attention/sm90/tiles.cuh"

namespace attention::sm90
{
namespace
{

constexpr int KEYS = SUM_KEYS, QUERIES = SUM_ROWS, THREADS = 4 * GROUP_THREADS;

/* As many as shared memory holds. */
template <int WIDTH> constexpr int STAGES = WIDTH == 128 ? 3 : 4;

template <int WIDTH> struct backward_block {
    static constexpr int PART = WIDTH == 128 ? 64 : WIDTH; /* the columns that group 1 has registers for */
    static constexpr int PARTS = WIDTH / PART;
    using key_tile = tile<KEYS, WIDTH>;
    using query_tile = tile<QUERIES, WIDTH>;

    key_tile keys, values;
    query_tile queries[STAGES<WIDTH>], out_gradients[STAGES<WIDTH>];
    tile<KEYS, QUERIES> score_gradients[2];
    sum_tile<PART> staging[ADDERS];
    statistics_tile statistics[STAGES<WIDTH>];
    item_queue items;
    ring<STAGES<WIDTH>> query_ring, out_ring;
    ring<2> gradient_ring;
    ring<ADDERS> staging_ring;
};

struct backward_maps {
    CUtensorMap queries, out_gradients, keys, values;
};

__device__ int first_query_tile(const work &w, bool causal)
{
    return first_query_seeing(w.span, causal, w.row) / QUERIES * QUERIES;
}

/* Unless a role says otherwise, `count` is of the steps that the block has been through. */
template <int WIDTH>
__device__ void load_items(backward_block<WIDTH> &shared, const vl_attention &a, const backward_maps &maps,
                           const item_source &source, const tile_array<statistics_tile> &statistics)
{
    uint32_t count = 0;
    shared.items.draw(source, [&](const work &w, auto announce) {
        int key_head = key_head_of(a, w.head), query = first_query_tile(w, a.causal);
        const statistics_tile *next_statistics = &statistics.at(w, w.head, query);
        barrier &loaded = announce(sizeof shared.keys + sizeof shared.values);
        shared.keys.load(maps.keys, w.span, side::keys, key_head, w.row, loaded);
        shared.values.load(maps.values, w.span, side::keys, key_head, w.row, loaded);
#pragma unroll 1
        for (; query < w.span.queries; query += QUERIES, count++) {
            int stage = count % STAGES<WIDTH>;
            barrier &full = shared.query_ring.await_empty(count);
            full.arrive_expecting(sizeof *shared.queries + sizeof *shared.statistics);
            shared.queries[stage].load(maps.queries, w.span, side::queries, w.head, query, full);
            load_whole(shared.statistics[stage], *next_statistics++, full);
            barrier &out_full = shared.out_ring.await_empty(count);
            out_full.arrive_expecting(sizeof *shared.out_gradients);
            shared.out_gradients[stage].load(maps.out_gradients, w.span, side::queries, w.head, query,
                                             out_full);
        }
    });
}

template <int WIDTH>
__device__ void stage_query_gradients(backward_block<WIDTH> &shared, const vl_attention &a, const work &w,
                                      uint32_t &count)
{
    constexpr int PART = backward_block<WIDTH>::PART, PARTS = backward_block<WIDTH>::PARTS;
    int strip = uniform(threadIdx.x / 32 % 4);
    uint32_t end = count + uniform((w.span.queries - first_query_tile(w, a.causal) + QUERIES - 1) / QUERIES);
    if (count == end)
        shared.items.release();
#pragma unroll 1
    for (; count != end; count++) {
        shared.gradient_ring.await_full(count);
        publish_shared_writes(); /* those of groups 2 and 3 */
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            fragment<PART> gradient;
            begin_matmuls();
            start_matmul<false, KEYS>(gradient, shared.score_gradients[count % 2].over_rows(),
                                      shared.keys.over_rows(part * PART));
            await_matmuls<0>(gradient);
            if (part == PARTS - 1) {
                shared.gradient_ring.release(count);
                if (count + 1 == end)
                    shared.items.release();
            }
            uint32_t place = count * PARTS + part;
            barrier &staged = shared.staging_ring.await_empty(place);
            stage(shared.staging[place % ADDERS].strips[strip], gradient);
            staged.arrive_after_writes();
        }
    }
}

/* An adder serves one staging buffer. Here `count` is of the parts that have been staged. */
template <bool ORDERED, int WIDTH>
__device__ void add_query_gradients(backward_block<WIDTH> &shared, const vl_attention &a, const work &w,
                                    const backward_scratch<WIDTH> &scratch, int adder, uint32_t &count)
{
    constexpr int PART = backward_block<WIDTH>::PART, PARTS = backward_block<WIDTH>::PARTS;
    shared.items.release();
    int query = first_query_tile(w, a.causal);
    sum_tile<WIDTH> *sums = &scratch.queries.at(w, w.head, query);
    query_tile_turns *turns = &scratch.query_turns.at(w, w.head, query);
    sum_turn &finished = scratch.query_turns.at(w, w.head, 0).finished;
#pragma unroll 1
    for (; query < w.span.queries; query += QUERIES, sums++, turns++, count += PARTS) {
        int part = int((adder - count) % ADDERS);
        if (part >= PARTS || lane() > 0)
            continue;
        if (ORDERED)
            turns->parts[part].await((keys_seen(w.span, a.causal, query + QUERIES - 1) - 1 - w.row) / KEYS);
        shared.staging_ring.await_full(count + part);
        start_addition(*sums, part * PART, shared.staging[adder]);
        shared.staging_ring.release(count + part);
        if (ORDERED)
            pass_after_additions(turns->parts[part]);
    }
    if (lane() == 0)
        pass_after_additions(finished);
    __syncwarp();
}

/* A group's keys or values, as the left operand of every step. Narrow heads leave registers to hold them in,
 * which spares shared memory's bandwidth. */
template <int WIDTH> __device__ auto left_operand(const tile<KEYS, WIDTH> &rows, int strip_row)
{
    if constexpr (WIDTH <= 80)
        return rows.read(strip_row);
    else
        return rows.over_columns(strip_row / 64 * 64);
}

/* The fence between these writes and wgmma is left to group 1, which has time for it. */
template <int WIDTH>
__device__ void pass_score_gradients(backward_block<WIDTH> &shared, uint32_t count, int strip_row,
                                     const operand<QUERIES> &gradients, barrier &written)
{
    shared.score_gradients[count % 2].write(strip_row, gradients);
    __syncwarp();
    written.arrive();
}

/* Each step has two halves, and each half starts two matmuls: one that gives 64 x 64 dots, and one that
 * takes the factors that the half before made of its dots. So only one set of each is in registers.
 * Buffers are awaited while matmuls run, since any other delay here lengthens the step. */
template <int WIDTH>
__device__ void sum_key_gradients(fragment<WIDTH> &key_sum, fragment<WIDTH> &value_sum,
                                  backward_block<WIDTH> &shared, const vl_attention &a, const work &w,
                                  int strip_row, uint32_t &count)
{
    int query = uniform(first_query_tile(w, a.causal)), query_end = uniform(w.span.queries);
    int masked_end = uniform(first_query_seeing(w.span, a.causal, w.row + strip_row + 15));
    auto keys = left_operand(shared.keys, strip_row), values = left_operand(shared.values, strip_row);
    operand<QUERIES> factors;

    auto start_dots = [&](fragment<QUERIES> &dots, const auto &left, const tile<QUERIES, WIDTH> *stages) {
        begin_matmuls();
        start_matmul<false, WIDTH>(dots, left, stages[count % STAGES<WIDTH>].over_columns());
    };
    auto start_sum = [&](fragment<WIDTH> &sum, const tile<QUERIES, WIDTH> &right) {
        begin_matmuls(sum, factors);
        start_matmul<true, QUERIES>(sum, factors, right.over_rows());
    };
    auto to_probabilities = [&](fragment<QUERIES> &scores) {
        if (query < masked_end)
            mask_by_key(scores, w.span, a.causal, w.row + strip_row, query);
        shared.statistics[count % STAGES<WIDTH>].to_probabilities(scores, a.scale);
        pin(scores);
        /* Here, its branch also keeps ptxas from moving the next wait for matmuls above the exponentials. */
        shared.out_ring.await_full(count);
    };
    auto set_factors = [&](const fragment<QUERIES> &dots) {
        factors = dots.rounded();
        pin(factors);
    };

    fragment<QUERIES> first_scores;
    shared.query_ring.await_full(count);
    start_dots(first_scores, keys, shared.queries);
    await_matmuls<0>(first_scores);
    to_probabilities(first_scores);
    set_factors(first_scores);
#pragma unroll 1
    for (;;) {
        int stage = count % STAGES<WIDTH>;
        fragment<QUERIES> gradients, scores;
        start_dots(gradients, values, shared.out_gradients);
        start_sum(value_sum, shared.out_gradients[stage]);
        if (query + QUERIES < query_end)
            shared.query_ring.await_full(count + 1);
        barrier &written = shared.gradient_ring.await_empty(count);
        await_matmuls<0>(gradients, value_sum);
        shared.out_ring.release(count);
        shared.statistics[stage].to_score_gradients(factors, gradients);
        pin(factors);
        pass_score_gradients(shared, count, strip_row, factors, written);

        count++;
        query += QUERIES;
        if (query >= query_end) {
            shared.items.release();
            start_sum(key_sum, shared.queries[stage]);
            await_matmuls<0>(key_sum);
            shared.query_ring.release(count - 1);
            return;
        }
        start_dots(scores, keys, shared.queries);
        start_sum(key_sum, shared.queries[stage]);
        await_matmuls<1>(scores);
        to_probabilities(scores);
        await_matmuls<0>(key_sum, scores);
        shared.query_ring.release(count - 1);
        set_factors(scores);
    }
}

/* For a group that has no key, or no query. */
template <int WIDTH>
__device__ void pass_steps_on(backward_block<WIDTH> &shared, const vl_attention &a, const work &w,
                              int strip_row, uint32_t &count)
{
    shared.items.release();
    int query = uniform(first_query_tile(w, a.causal)), query_end = uniform(w.span.queries);
#pragma unroll 1
    for (; query < query_end; query += QUERIES, count++) {
        shared.query_ring.await_full(count);
        shared.query_ring.release(count);
        shared.out_ring.await_full(count);
        shared.out_ring.release(count);
        pass_score_gradients(shared, count, strip_row, {}, shared.gradient_ring.await_empty(count));
    }
}

template <bool ORDERED, int WIDTH>
__device__ void write_key_gradients(backward_block<WIDTH> &shared, const vl_attention &a,
                                    const vl_attention_gradients &g, const backward_scratch<WIDTH> &scratch,
                                    const work &w, uint32_t &count)
{
    int strip_row = uniform(threadIdx.x / 32 % 8) * 16;
    fragment<WIDTH> key_sum = {}, value_sum = {};

    if (uniform(w.span.queries) > 0 && uniform(w.span.keys - w.row) > strip_row / 64 * 64)
        sum_key_gradients(key_sum, value_sum, shared, a, w, strip_row, count);
    else
        pass_steps_on(shared, a, w, strip_row, count);

    int key = w.row + strip_row, strip = strip_row % SUM_ROWS / 16;
    if (a.heads == a.key_heads) {
        write_head(head_view(a, g.values, w.span, side::keys, w.head, key), value_sum);
        key_sum.scale_rows({a.scale, a.scale});
        if (g.angles.data)
            rotate_back(key_sum, g.angles, w.span, key);
        write_head(head_view(a, g.keys, w.span, side::keys, w.head, key), key_sum);
    } else if (key < w.span.keys) {
        int members = a.heads / a.key_heads, key_head = w.head / members;
        sum_turn &turn = scratch.key_turns.at(w, key_head, key).strips[strip];
        if (ORDERED)
            turn.await(members - 1 - w.head % members);
        add_directly(scratch.keys.at(w, key_head, key).strips[strip], key_sum);
        add_directly(scratch.values.at(w, key_head, key).strips[strip], value_sum);
        __syncwarp();
        if (ORDERED && lane() == 0)
            turn.pass();
    }
}

template <bool ORDERED, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1)
    backward(const __grid_constant__ vl_attention a, const __grid_constant__ vl_attention_gradients g,
             const __grid_constant__ backward_maps maps, const __grid_constant__ item_source source,
             const __grid_constant__ backward_scratch<WIDTH> scratch)
{
    auto &shared = shared_storage<backward_block<WIDTH>>();
    if (threadIdx.x == 0) {
        shared.items.own_tiles.initialise(1, 12 + ADDERS);
        shared.query_ring.initialise(1, 8);
        shared.out_ring.initialise(1, 8);
        shared.gradient_ring.initialise(8, 4);
        shared.staging_ring.initialise(4, 1);
        publish_shared_writes();
    }
    __syncthreads();
    await_earlier_kernels();

    /* Of 512 registers, wgmma can use all but 26 of a role's. */
    int role = uniform(threadIdx.x / GROUP_THREADS);
    uint32_t count = 0;
    if (role == 0) {
        give_up_registers<WIDTH == 128 ? 32 : 40>();
        int adder = uniform(threadIdx.x / 32) - 1;
        if (threadIdx.x == 0) {
            load_items(shared, a, maps, source, scratch.statistics);
        } else if (adder >= 0 && adder < ADDERS) {
            shared.items.each(
                [&](const work &w) { add_query_gradients<ORDERED>(shared, a, w, scratch, adder, count); });
        }
    } else if (role == 1) {
        give_up_registers<WIDTH == 128 ? 64 : 72>();
        shared.items.each([&](const work &w) { stage_query_gradients(shared, a, w, count); });
    } else {
        claim_registers<WIDTH == 128 ? 208 : 200>();
        shared.items.each(
            [&](const work &w) { write_key_gradients<ORDERED>(shared, a, g, scratch, w, count); });
    }
}

template <int WIDTH>
void launch_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g)
{
    using block = backward_block<WIDTH>;
    backward_scratch<WIDTH> scratch(a, g.scratch);
    schedule queries(a, side::queries, SUM_ROWS, a.heads), keys(a, side::keys, SUM_ROWS, a.key_heads);
    launch(k, prepare_queries<WIDTH>, VL_MAX(queries.items, keys.items), PREPARING_THREADS, 0, a, g, queries,
           scratch);

    backward_maps maps = {
        block::query_tile::map(k, a, a.queries, a.heads), block::query_tile::map(k, a, g.out, a.heads),
        block::key_tile::map(k, a, a.keys, a.key_heads), block::key_tile::map(k, a, a.values, a.key_heads)};
    bool ordered = vl_cuda_state(k)->deterministic;
    schedule items(a, side::keys, KEYS, a.heads);
    items.last_first = ordered;
    if (!ordered) /* ordered items of one head would start together only to wait for each other */
        items.go_head_by_head(a);
    item_source source(k, items, ordered);
    bool keys_summed = a.heads > a.key_heads,
         rotated_later = g.angles.data && !keys_summed && a.head_size < WIDTH;
    vl_attention_gradients written = g; /* a padded head has the pairs of its rotation in different lanes */
    if (rotated_later)
        written.angles = {}, written.keys.largest = nullptr;
    launch(k, ordered ? backward<true, WIDTH> : backward<false, WIDTH>, source.blocks, THREADS, sizeof(block),
           a, written, maps, source, scratch);

    queries.section_heads = items.section_heads; /* heads are rounded in the order in which they end */
    roundings<WIDTH> all = {{{queries, scratch.queries, g.queries, g.angles, a.scale},
                             {keys, scratch.keys, g.keys, g.angles, a.scale},
                             {keys, scratch.values, g.values, {}, 1}},
                            scratch.query_turns};
    launch(k, round_sums<WIDTH>, queries.items + (keys_summed ? 2 * keys.items : 0), 2 * WIDTH, 0, a, all);
    if (rotated_later)
        k->rotary->rotate(k, g.keys, int(g.angles.columns), g.angles, true);
}

} // namespace

void run_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g)
{
    with_width<128>(a.head_size, [&](auto width) { launch_backward<decltype(width)::value>(k, a, g); });
}

} // namespace attention::sm90
