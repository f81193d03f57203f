/* Flash attention's forward pass for sm_80 and newer. A block takes a tile of queries past their keys. Values
 * load during the matmul with the keys, and the next keys during the matmul with the values. */
#include "kernels/cuda/attention/sm80/tiles.cuh"

namespace attention::sm80
{
namespace
{

template <int WIDTH, int STRIPS> struct forward_storage {
    tile<STRIPS * TILE, WIDTH> queries;
    tile<TILE, WIDTH> keys, values;
};

template <int WIDTH, int STRIPS>
__global__ void __launch_bounds__(THREADS, STRIPS == 1 && WIDTH <= 80 ? 4 : 2)
    forward(const vl_attention a, const schedule tiles)
{
    auto &shared = shared_storage<forward_storage<WIDTH, STRIPS>>();
    await_earlier_kernels();
    work w = tiles.find(blockIdx.x);
    if (w.row < 0)
        return;
    head_view keys(a, a.keys, w.span, side::keys, key_head_of(a, w.head));
    head_view values(a, a.values, w.span, side::keys, key_head_of(a, w.head));
    int key_end = keys_seen(w.span, a.causal, w.row + STRIPS * TILE - 1);
    int query = w.row + 16 * STRIPS * warp();
    if (key_end > 0) {
        shared.queries.load(head_view(a, a.queries, w.span, side::queries, w.head, w.row));
        shared.keys.load(keys);
        shared.values.load(values);
    }

    fragment<WIDTH> out[STRIPS] = {};
    running_softmax softmax[STRIPS];
    for (int key = 0; key < key_end; key += TILE) {
        finish_loads();
        if (key > 0)
            shared.values.load(values.from(key));
        fragment<TILE> scores[STRIPS] = {};
        add_dots<STRIPS>(scores, shared.queries, shared.keys);

        finish_loads();
        if (key + TILE < key_end)
            shared.keys.load(keys.from(key + TILE));
        if (key + TILE > keys_seen(w.span, a.causal, query)) {
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++)
                mask_by_query(scores[strip], w.span, a.causal, query + 16 * strip, key);
        }
        operand<TILE> weights[STRIPS];
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            weights[strip] = softmax[strip].weigh(scores[strip], out[strip], a.scale);
        add_matmul<STRIPS>(out, weights, shared.values);
    }
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++)
        softmax[strip].finish(out[strip], a, w, query + 16 * strip);
}

template <int WIDTH, int STRIPS> void launch_forward(const vl_kernels *k, const vl_attention &a)
{
    schedule tiles(a, side::queries, STRIPS * TILE, a.heads);
    launch(k, forward<WIDTH, STRIPS>, tiles.items, THREADS, sizeof(forward_storage<WIDTH, STRIPS>), a, tiles);
}

} // namespace

void run_forward(const vl_kernels *k, const vl_attention &a)
{
    with_width<256>(a.head_size, [&](auto width) {
        /* Two strips for each warp halve the reads of shared memory, but a window would leave one idle. */
        if (longest_span(a, side::queries) > TILE)
            launch_forward<decltype(width)::value, decltype(width)::value <= 128 ? 2 : 1>(k, a);
        else
            launch_forward<decltype(width)::value, 1>(k, a);
    });
}

} // namespace attention::sm80
