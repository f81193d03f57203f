/* Attention over windows on Hopper. A window's scores fit one tile, so a block of four warps takes one head
 * of one window in a single step, and reads and writes everything once. Memory sets the pace: several blocks
 * share a multiprocessor, and some load while others multiply. */
#include "kernels/cuda/attention/sm90/tiles.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace attention::windows
{
namespace
{

using namespace hopper;
template <int WIDTH> using head_tile = sm90::tile<ROWS, WIDTH>;

enum input { QUERIES, KEYS, VALUES, OUT_GRADIENTS };

template <int COUNT> struct input_maps {
    CUtensorMap of[COUNT];
};

/* The first COUNT inputs, for the block's head of the block's window. */
template <int WIDTH, int COUNT> struct input_tiles {
    head_tile<WIDTH> of[COUNT];
    barrier loaded;

    /* All threads call it, before anything else. */
    __device__ work start_loading(const vl_attention &a, const input_maps<COUNT> &maps)
    {
        if (threadIdx.x == 0) {
            loaded.initialise(1);
            publish_shared_writes();
        }
        __syncthreads();
        await_earlier_kernels();
        int span_index = blockIdx.x / a.heads;
        work w = {a.spans[span_index], span_index, int(blockIdx.x % a.heads), 0};
        if (threadIdx.x == 0) {
            loaded.arrive_expecting(sizeof of);
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                if (i == KEYS || i == VALUES)
                    of[i].load(maps.of[i], w.span, side::keys, key_head_of(a, w.head), 0, loaded);
                else
                    of[i].load(maps.of[i], w.span, side::queries, w.head, 0, loaded);
        }
        __syncwarp();
        return w;
    }

    /* Each row of `left` with each row of `right`. */
    __device__ void start_dots(fragment<ROWS> &dots, input left, input right) const
    {
        begin_matmuls();
        start_matmul<false, WIDTH>(dots, of[left].over_columns(), of[right].over_columns());
    }
};

__device__ int first_row_of_warp()
{
    return uniform(threadIdx.x / 32) * 16;
}

template <int WIDTH> using forward_block = input_tiles<WIDTH, 3>;

template <int WIDTH>
__global__ void __launch_bounds__(GROUP_THREADS, WIDTH <= 80 ? 5 : 4)
    forward(const __grid_constant__ vl_attention a, const __grid_constant__ input_maps<3> maps)
{
    auto &inputs = shared_storage<forward_block<WIDTH>>();
    work w = inputs.start_loading(a, maps);
    int row = first_row_of_warp();

    fragment<ROWS> scores;
    inputs.loaded.await_phase(0);
    inputs.start_dots(scores, QUERIES, KEYS);
    await_matmuls<0>(scores);
    mask_by_query(scores, w.span, a.causal, row, 0);

    fragment<WIDTH> out = {};
    running_softmax softmax;
    operand<ROWS> weights = softmax.weigh(scores, out, a.scale);
    begin_matmuls(weights);
    start_matmul<false, ROWS>(out, weights, inputs.of[VALUES].over_rows());
    await_matmuls<0>(out);
    softmax.finish(out, a, w, row);
}

/* Turns scores into probabilities, and the probabilities' gradients into the scaled scores'. A row is whole
 * here, so its mean gradient needs no look at the output. */
__device__ void differentiate_softmax(fragment<ROWS> &scores, fragment<ROWS> &gradients,
                                      const float (&shifts)[2], float scale)
{
    float means[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < scores.SIZE; i++) {
        scores.values[i] = weight_of(scores.values[i], scale, shifts[half_of(i)]);
        means[half_of(i)] += scores.values[i] * gradients.values[i];
    }
    for (float &mean : means)
        mean = quad_sum(mean);
#pragma unroll
    for (int i = 0; i < scores.SIZE; i++)
        gradients.values[i] = scores.values[i] * (gradients.values[i] - means[half_of(i)]);
}

template <int WIDTH> struct backward_block {
    input_tiles<WIDTH, 4> inputs;
    tile<ROWS, ROWS> probabilities, score_gradients; /* to be read transposed */
};

template <int WIDTH>
__global__ void __launch_bounds__(GROUP_THREADS, WIDTH <= 80 ? 3 : 2)
    backward(const __grid_constant__ vl_attention a, const __grid_constant__ vl_attention_gradients g,
             const __grid_constant__ input_maps<4> maps)
{
    auto &shared = shared_storage<backward_block<WIDTH>>();
    auto &inputs = shared.inputs;
    work w = inputs.start_loading(a, maps);
    int row = first_row_of_warp();
    float shifts[] = {backward_shift(a, w.span, w.head, row + lane_row(0)),
                      backward_shift(a, w.span, w.head, row + lane_row(1))};

    fragment<ROWS> scores, gradients;
    inputs.loaded.await_phase(0);
    inputs.start_dots(scores, QUERIES, KEYS);
    inputs.start_dots(gradients, OUT_GRADIENTS, VALUES);
    await_matmuls<0>(scores, gradients);
    mask_by_query(scores, w.span, a.causal, row, 0);
    differentiate_softmax(scores, gradients, shifts, a.scale);
    operand<ROWS> score_gradients = gradients.rounded();
    shared.probabilities.write(row, scores.rounded());
    shared.score_gradients.write(row, score_gradients);
    publish_shared_writes();
    __syncthreads();

    fragment<WIDTH> of_queries, of_keys, of_values;
    begin_matmuls(score_gradients);
    start_matmul<false, ROWS>(of_queries, score_gradients, inputs.of[KEYS].over_rows());
    start_matmul<false, ROWS>(of_keys, shared.score_gradients.over_rows(), inputs.of[QUERIES].over_rows());
    start_matmul<false, ROWS>(of_values, shared.probabilities.over_rows(),
                              inputs.of[OUT_GRADIENTS].over_rows());
    await_matmuls<0>(of_queries, of_keys, of_values);

    write_head(head_view(a, g.values, w.span, side::keys, w.head, row), of_values);
    of_queries.scale_rows({a.scale, a.scale});
    of_keys.scale_rows({a.scale, a.scale});
    if (g.angles.data) {
        rotate_back(of_queries, g.angles, w.span, row);
        rotate_back(of_keys, g.angles, w.span, row);
    }
    write_head(head_view(a, g.queries, w.span, side::queries, w.head, row), of_queries);
    write_head(head_view(a, g.keys, w.span, side::keys, w.head, row), of_keys);
}

template <int WIDTH, typename... Tensors>
input_maps<sizeof...(Tensors)> map_inputs(const vl_kernels *k, const vl_attention &a, Tensors... inputs)
{
    return {head_tile<WIDTH>::map(k, a, inputs, int(inputs.columns / a.head_size))...};
}

} // namespace

void run_forward(const vl_kernels *k, const vl_attention &a)
{
    with_width<128>(a.head_size, [&](auto width) {
        constexpr int WIDTH = decltype(width)::value;
        launch(k, forward<WIDTH>, a.span_count * a.heads, GROUP_THREADS, sizeof(forward_block<WIDTH>), a,
               map_inputs<WIDTH>(k, a, a.queries, a.keys, a.values));
    });
}

void run_backward(const vl_kernels *k, const vl_attention &a, const vl_attention_gradients &g)
{
    with_width<128>(a.head_size, [&](auto width) {
        constexpr int WIDTH = decltype(width)::value;
        launch(k, backward<WIDTH>, a.span_count * a.heads, GROUP_THREADS, sizeof(backward_block<WIDTH>), a, g,
               map_inputs<WIDTH>(k, a, a.queries, a.keys, a.values, g.out));
    });
}

} // namespace attention::windows
