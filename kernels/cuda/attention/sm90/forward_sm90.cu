/* Flash attention's forward pass for Hopper. One thread of a block loads tiles, and groups of four warps each
 * take 64 of an item's queries past the keys, last tile first. */
#include "kernels/cuda/attention/sm90/items.cuh"
#include "kernels/cuda/attention/sm90/tiles.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace attention::sm90
{
namespace
{

/* The tiles are as large as the registers allow. */
template <int WIDTH_> struct forward_block {
    static constexpr int WIDTH = WIDTH_, STAGES = WIDTH == 256 ? 2 : 3;
    static constexpr int GROUPS = WIDTH >= 128 ? 2 : 3, KEYS = WIDTH == 256 ? 80 : WIDTH == 80 ? 112 : 128;
    static constexpr int QUERIES = 64 * GROUPS, THREADS = GROUP_THREADS * (GROUPS + 1);
    using query_tile = tile<QUERIES, WIDTH>;
    using key_tile = tile<KEYS, WIDTH>;

    query_tile queries;
    key_tile keys[STAGES], values[STAGES];
    item_queue items;
    ring<STAGES> key_ring, value_ring;
};

struct forward_maps {
    CUtensorMap queries, keys, values;
};

/* Queries that see no key take one masked tile. */
template <typename Block> __device__ int last_key_tile(const work &w, bool causal)
{
    return max(keys_seen(w.span, causal, w.row + Block::QUERIES - 1) - 1, 0) / Block::KEYS * Block::KEYS;
}

template <typename Block>
__device__ void load_items(Block &shared, const vl_attention &a, const forward_maps &maps,
                           const item_source &source)
{
    constexpr int KEYS = Block::KEYS;
    uint32_t count = 0;
    shared.items.draw(source, [&](const work &w, auto announce) {
        int key_head = key_head_of(a, w.head);
        auto load = [&](auto &ring, auto *buffers, const CUtensorMap &map, uint32_t place, int key) {
            barrier &full = ring.await_empty(place);
            full.arrive_expecting(sizeof *buffers);
            buffers[place % Block::STAGES].load(map, w.span, side::keys, key_head, key, full);
        };
        int key = last_key_tile<Block>(w, a.causal);
        load(shared.key_ring, shared.keys, maps.keys, count, key);
        shared.queries.load(maps.queries, w.span, side::queries, w.head, w.row,
                            announce(sizeof shared.queries));
        for (; key >= 0; key -= KEYS, count++) {
            if (key > 0)
                load(shared.key_ring, shared.keys, maps.keys, count + 1, key - KEYS);
            load(shared.value_ring, shared.values, maps.values, count, key);
        }
    });
}

/* A group's share of one item. `count` is of the tiles of keys that the block has been through. */
template <typename Block>
__device__ void attend(Block &shared, const vl_attention &a, const work &w, const turns<Block::GROUPS> &turn,
                       uint32_t &count)
{
    constexpr int WIDTH = Block::WIDTH, KEYS = Block::KEYS, STAGES = Block::STAGES;
    int strip = uniform(threadIdx.x / 32 - 4) * 16;
    int key = uniform(last_key_tile<Block>(w, a.causal));
    int unmasked_keys = uniform(keys_seen(w.span, a.causal, w.row + strip));
    fragment<WIDTH> out = {};
    [[maybe_unused]] running_softmax softmax; /* CUDA 12.2 overlooks its use */
    operand<KEYS> weights;

    auto start_scores = [&](fragment<KEYS> &scores) {
        begin_matmuls();
        start_matmul<false, WIDTH>(scores, shared.queries.over_columns(64 * turn.group),
                                   shared.keys[count % STAGES].over_columns());
    };
    auto receive_scores = [&](fragment<KEYS> &scores) {
        shared.key_ring.release(count);
        if (key == 0)
            shared.items.release();
        if (key + KEYS > unmasked_keys)
            mask_by_query(scores, w.span, a.causal, w.row + strip, key);
    };
    auto start_values = [&](uint32_t place) {
        begin_matmuls(out, weights);
        start_matmul<true, KEYS>(out, weights, shared.values[place % STAGES].over_rows());
    };

    /* For the group's next turn. That costs nothing while its matmuls run, if the tiles can be there by then.
     */
    constexpr bool AWAITS_EARLY = STAGES > 2;
    auto await_tiles = [&] {
        if (key > 0)
            shared.key_ring.await_full(count + 1);
        shared.value_ring.await_full(count);
    };

    fragment<KEYS> first_scores;
    shared.key_ring.await_full(count);
    start_scores(first_scores);
    await_matmuls<0>(first_scores);
    receive_scores(first_scores);
    weights = softmax.weigh(first_scores, out, a.scale);
    pin(weights);
    await_tiles();

    /* In its turn, a group starts a tile's scores, and the matmul of the tile before with its values. */
#pragma unroll 1
    for (count++, key -= KEYS; key >= 0; count++, key -= KEYS) {
        fragment<KEYS> scores;
        turn.take();
        start_scores(scores);
        start_values(count - 1);
        turn.pass();
        if (AWAITS_EARLY)
            await_tiles();
        await_matmuls<0>(scores, out);
        shared.value_ring.release(count - 1);
        receive_scores(scores);
        /* A wide head's matmuls leave time for the more exact way. */
        weights =
            WIDTH <= 80 ? softmax.weigh_quickly(scores, out, a.scale) : softmax.weigh(scores, out, a.scale);
        pin(weights);
        if (!AWAITS_EARLY)
            await_tiles();
    }
    start_values(count - 1);
    await_matmuls<0>(out);
    shared.value_ring.release(count - 1);
    softmax.finish(out, a, w, w.row + strip);
}

template <typename Block>
__global__ void __launch_bounds__(Block::THREADS, 1)
    forward(const __grid_constant__ vl_attention a, const __grid_constant__ forward_maps maps,
            const __grid_constant__ item_source source)
{
    Block &shared = shared_storage<Block>();
    if (threadIdx.x == 0) {
        shared.items.own_tiles.initialise(1, 4 * Block::GROUPS);
        shared.key_ring.initialise(1, 4 * Block::GROUPS);
        shared.value_ring.initialise(1, 4 * Block::GROUPS);
        publish_shared_writes();
    }
    __syncthreads();
    await_earlier_kernels();

    int role = uniform(threadIdx.x / GROUP_THREADS);
    if (role == 0) {
        give_up_registers<Block::GROUPS == 2 ? 40 : 32>();
        if (threadIdx.x == 0)
            load_items(shared, a, maps, source);
    } else {
        claim_registers<Block::GROUPS == 2 ? 232 : 160>();
        turns<Block::GROUPS> turn(role - 1);
        uint32_t count = 0;
        shared.items.each([&](const work &w) { attend(shared, a, w, turn, count); });
    }
}

template <typename Block> void launch_forward(const vl_kernels *k, const vl_attention &a)
{
    forward_maps maps = {Block::query_tile::map(k, a, a.queries, a.heads),
                         Block::key_tile::map(k, a, a.keys, a.key_heads),
                         Block::key_tile::map(k, a, a.values, a.key_heads)};
    schedule items(a, side::queries, Block::QUERIES, a.heads);
    items.go_head_by_head(a);
    item_source source(k, items);
    launch(k, forward<Block>, source.blocks, Block::THREADS, sizeof(Block), a, maps, source);
}

} // namespace

void run_forward(const vl_kernels *k, const vl_attention &a)
{
    with_width<256>(a.head_size,
                    [&](auto width) { launch_forward<forward_block<decltype(width)::value>>(k, a); });
}

} // namespace attention::sm90
