/* Flash attention's backward pass for sm_80 and newer, in two kernels that each recompute the scores: one
 * for the queries' gradient, and one for the keys' and values'. Every sum is made by one warp in a fixed
 * order, so the result repeats bit for bit. The first leaves each query's mean_gradient() in the scratch. */
#include "kernels/cuda/attention/sm80/tiles.cuh"

namespace attention::sm80
{
namespace
{

/* The rows that pass at a step, few enough for the shared memory of every card; and the columns of the keys'
 * and the values' gradients that a block has registers for. */
template <int WIDTH> constexpr int STEP = WIDTH <= 128 ? TILE : 16;
template <int WIDTH> constexpr int PART = WIDTH <= 128 ? WIDTH : 128;

template <int WIDTH, int QUERIES, int KEYS> struct backward_storage {
    tile<QUERIES, WIDTH> queries, out_gradients;
    tile<KEYS, WIDTH> keys, values;
    query_statistics<QUERIES> statistics;
};

template <int WIDTH> using query_storage = backward_storage<WIDTH, TILE, STEP<WIDTH>>;
template <int WIDTH> using key_storage = backward_storage<WIDTH, STEP<WIDTH>, TILE>;

template <int WIDTH>
__global__ void __launch_bounds__(THREADS, WIDTH <= 80 ? 3 : 2)
    query_gradients(const vl_attention a, const vl_attention_gradients g, const schedule tiles)
{
    constexpr int KEYS = STEP<WIDTH>;
    auto &shared = shared_storage<query_storage<WIDTH>>();
    await_earlier_kernels();
    work w = tiles.find(blockIdx.x);
    if (w.row < 0)
        return;
    head_view keys(a, a.keys, w.span, side::keys, key_head_of(a, w.head));
    head_view values(a, a.values, w.span, side::keys, key_head_of(a, w.head));
    int key_end = keys_seen(w.span, a.causal, w.row + TILE - 1);
    if (key_end > 0) {
        shared.queries.load(head_view(a, a.queries, w.span, side::queries, w.head, w.row));
        shared.out_gradients.load(head_view(a, g.out, w.span, side::queries, w.head, w.row));
        shared.keys.load(keys);
        shared.values.load(values);
    }

    int query = w.row + 16 * warp();
    float shifts[2], means[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        shifts[half] = backward_shift(a, w.span, w.head, query + lane_row(half));
        means[half] = mean_gradient<WIDTH>(a, g, w, query + lane_row(half));
    }

    fragment<WIDTH> sum = {};
    for (int key = 0; key < key_end; key += KEYS) {
        finish_loads();
        if (key > 0)
            shared.keys.load(keys.from(key));
        fragment<KEYS> gradients = {}, scores = {};
        add_dots<1>(&gradients, shared.out_gradients, shared.values);

        finish_loads();
        if (key + KEYS < key_end)
            shared.values.load(values.from(key + KEYS));
        add_dots<1>(&scores, shared.queries, shared.keys);
        if (key + KEYS > keys_seen(w.span, a.causal, query))
            mask_by_query(scores, w.span, a.causal, query, key);
#pragma unroll
        for (int i = 0; i < scores.SIZE; i++)
            gradients.values[i] = weight_of(scores.values[i], a.scale, shifts[half_of(i)]) *
                                  (gradients.values[i] - means[half_of(i)]);
        operand<KEYS> score_gradients = gradients.rounded();
        add_matmul<1>(&sum, &score_gradients, shared.keys);
    }
    sum.scale_rows({a.scale, a.scale});
    write_head(head_view(a, g.queries, w.span, side::queries, w.head, query), sum);
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (int row = query + lane_row(half); lane_column() == 0 && row < w.span.queries)
            static_cast<float *>(g.scratch)[statistic_index(a, w.span, w.head, row)] = means[half];
}

template <int WIDTH> __device__ int first_column()
{
    return WIDTH == PART<WIDTH> ? 0 : blockIdx.y * PART<WIDTH>;
}

/* Adds what one head's queries give to the gradients of the block's keys and values. */
template <int WIDTH>
__device__ void add_head(fragment<PART<WIDTH>> &key_sum, fragment<PART<WIDTH>> &value_sum,
                         const vl_attention &a, const vl_attention_gradients &g, const work &w, int head)
{
    auto &shared = shared_storage<key_storage<WIDTH>>();
    constexpr int QUERIES = STEP<WIDTH>;
    head_view queries(a, a.queries, w.span, side::queries, head);
    head_view out_gradients(a, g.out, w.span, side::queries, head);
    const float *means = static_cast<float *>(g.scratch) + statistic_index(a, w.span, head, 0);
    int first_query = first_query_seeing(w.span, a.causal, w.row), key = w.row + 16 * warp();
    __syncthreads();
    shared.out_gradients.load(out_gradients.from(first_query));
    shared.queries.load(queries.from(first_query));

    for (int query = first_query; query < w.span.queries; query += QUERIES) {
        int own_query = query + threadIdx.x % QUERIES;
        float shift = backward_shift(a, w.span, head, own_query);
        float mean = own_query < w.span.queries ? means[own_query] : 0;
        finish_loads();
        if (query > first_query)
            shared.queries.load(queries.from(query));
        fragment<QUERIES> gradients = {}, scores = {};
        add_dots<1>(&gradients, shared.values, shared.out_gradients);
        if (threadIdx.x < QUERIES) {
            shared.statistics.shifts[threadIdx.x] = shift;
            shared.statistics.means[threadIdx.x] = mean;
        }

        finish_loads();
        add_dots<1>(&scores, shared.keys, shared.queries);
        if (query < first_query_seeing(w.span, a.causal, key + 15))
            mask_by_key(scores, w.span, a.causal, key, query);
        shared.statistics.to_probabilities(scores, a.scale);
        shared.statistics.to_score_gradients(gradients, scores);
        operand<QUERIES> probabilities = scores.rounded(), score_gradients = gradients.rounded();
        add_matmul<1>(&value_sum, &probabilities, shared.out_gradients, first_column<WIDTH>());

        __syncthreads();
        if (query + QUERIES < w.span.queries)
            shared.out_gradients.load(out_gradients.from(query + QUERIES));
        add_matmul<1>(&key_sum, &score_gradients, shared.queries, first_column<WIDTH>());
    }
}

template <int WIDTH>
__global__ void __launch_bounds__(THREADS, WIDTH <= 80 ? 3 : 2)
    key_gradients(const vl_attention a, const vl_attention_gradients g, const schedule tiles)
{
    auto &shared = shared_storage<key_storage<WIDTH>>();
    await_earlier_kernels();
    work w = tiles.find(blockIdx.x);
    if (w.row < 0)
        return;
    fragment<PART<WIDTH>> key_sum = {}, value_sum = {};
    if (w.span.queries > 0) {
        shared.keys.load(head_view(a, a.keys, w.span, side::keys, w.head, w.row));
        shared.values.load(head_view(a, a.values, w.span, side::keys, w.head, w.row));
        int group = a.heads / a.key_heads;
        for (int head = w.head * group; head < (w.head + 1) * group; head++)
            add_head<WIDTH>(key_sum, value_sum, a, g, w, head);
    }
    key_sum.scale_rows({a.scale, a.scale});
    write_head(head_view(a, g.keys, w.span, side::keys, w.head, w.row + 16 * warp())
                   .from_column(first_column<WIDTH>()),
               key_sum);
    write_head(head_view(a, g.values, w.span, side::keys, w.head, w.row + 16 * warp())
                   .from_column(first_column<WIDTH>()),
               value_sum);
}

} // namespace

void run_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g)
{
    schedule queries(a, side::queries, TILE, a.heads), keys(a, side::keys, TILE, a.key_heads);
    with_width<256>(a.head_size, [&](auto width) {
        constexpr int WIDTH = decltype(width)::value;
        launch(k, query_gradients<WIDTH>, queries.items, THREADS, sizeof(query_storage<WIDTH>), a, g,
               queries);
        launch_early(k, "attention", key_gradients<WIDTH>,
                     {dim3(keys.items, WIDTH / PART<WIDTH>), THREADS, sizeof(key_storage<WIDTH>)}, a, g,
                     keys);
    });
}

} // namespace attention::sm80
