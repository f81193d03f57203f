/* The softmax and its derivative on fragments of scores. Scores arrive unscaled, and exponents are taken in
 * base 2, so that scaling and shifting are one multiply-add. */
#pragma once

#include "kernels/cuda/attention/heads.cuh"

namespace attention
{

constexpr float LOG2_E = 1.4426950408889634f;

__device__ inline float power_of_two(float exponent)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

__device__ inline float weight_of(float score, float scale, float shift)
{
    return power_of_two(fmaf(score, scale * LOG2_E, -shift));
}

/* For scores whose rows are queries from `query` on, and whose columns are keys from `key` on. */
template <int KEYS>
__device__ void mask_by_query(fragment<KEYS> &scores, const vl_attention_span &span, bool causal, int query,
                              int key)
{
    int ends[2];
    for (int half = 0; half < 2; half++)
        ends[half] = keys_seen(span, causal, query + lane_row(half)) - key - lane_column();
#pragma unroll
    for (int i = 0; i < scores.SIZE; i++)
        if (element_column(i) >= ends[half_of(i)])
            scores.values[i] = -INFINITY;
}

/* For transposed scores. Queries beyond the span need no mask: see backward_shift(). */
template <int QUERIES>
__device__ void mask_by_key(fragment<QUERIES> &scores, const vl_attention_span &span, bool causal, int key,
                            int query)
{
    int starts[2];
    for (int half = 0; half < 2; half++)
        starts[half] = first_query_seeing(span, causal, key + lane_row(half)) - query - lane_column();
#pragma unroll
    for (int i = 0; i < scores.SIZE; i++)
        if (element_column(i) < starts[half_of(i)])
            scores.values[i] = -INFINITY;
}

/* The softmax of a lane's two rows, over keys that come a tile at a time. */
struct running_softmax {
    /* The largest exponent of the tiles that weigh() has seen. It is finite from the start, so that a wholly
     * masked row never subtracts infinity from itself. */
    float shifts[2] = {-1e30f, -1e30f};
    float sums[2] = {0, 0}; /* of this lane's weights */

    /* Returns a tile's weights, and brings `out`, the values weighted so far, to their scale. */
    template <int KEYS, int WIDTH>
    __device__ operand<KEYS> weigh(const fragment<KEYS> &scores, fragment<WIDTH> &out, float scale)
    {
        float maxima[2] = {scores.values[0], scores.values[2]}, corrections[2], tile_sums[2];
#pragma unroll
        for (int i = 0; i < scores.SIZE; i++)
            maxima[half_of(i)] = fmaxf(maxima[half_of(i)], scores.values[i]);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float shift = fmaxf(shifts[half], quad_maximum(maxima[half]) * (scale * LOG2_E));
            corrections[half] = power_of_two(shifts[half] - shift);
            shifts[half] = shift;
        }
        out.scale_rows({corrections[0], corrections[1]});
        operand<KEYS> weights = weights_of(scores, scale, tile_sums);
        for (int half = 0; half < 2; half++)
            sums[half] = sums[half] * corrections[half] + tile_sums[half];
        return weights;
    }

    /* The same for a later tile, mostly without maxima or corrections. A shift only has to prevent overflow,
     * since bf16 has float32's range, so the old one serves until a weight comes near that. The price is one
     * more rounding of a row's largest weight, which is no longer exactly 1. */
    template <int KEYS, int WIDTH>
    __device__ operand<KEYS> weigh_quickly(const fragment<KEYS> &scores, fragment<WIDTH> &out, float scale)
    {
        float tile_sums[2];
        operand<KEYS> weights = weights_of(scores, scale, tile_sums);
        if (__any_sync(ALL_LANES, tile_sums[0] + tile_sums[1] > 1e15f))
            return weigh(scores, out, scale);
        for (int half = 0; half < 2; half++)
            sums[half] += tile_sums[half];
        return weights;
    }

    template <int KEYS>
    __device__ operand<KEYS> weights_of(const fragment<KEYS> &scores, float scale,
                                        float (&tile_sums)[2]) const
    {
        fragment<KEYS> weights;
#pragma unroll
        for (int i = 0; i < scores.SIZE; i++) {
            float weight = weights.values[i] = weight_of(scores.values[i], scale, shifts[half_of(i)]);
            tile_sums[half_of(i)] = element_column(i) == 0 ? weight : tile_sums[half_of(i)] + weight;
        }
        return weights.rounded();
    }

    /* Divides the weighted values by the weights' sum, and writes them and the log sums from `query` on. */
    template <int WIDTH>
    __device__ void finish(fragment<WIDTH> &out, const vl_attention &a, const work &w, int query) const
    {
        [[maybe_unused]] float factors[2]; /* CUDA 12.2 overlooks their use */
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float sum = quad_sum(sums[half]);
            factors[half] = sum == 0 ? 0 : __fdividef(1, sum);
            int row = query + lane_row(half);
            if (a.log_sums && lane_column() == 0 && row < w.span.queries)
                a.log_sums[statistic_index(a, w.span, w.head, row)] =
                    shifts[half] * (1 / LOG2_E) + __logf(sum);
        }
        out.scale_rows({factors[0], factors[1]});
        write_head(head_view(a, a.out, w.span, side::queries, w.head, query), out);
    }
};

/* What the backward pass subtracts from a query's exponents to get its probabilities. It is infinite for a
 * query that is beyond the span or sees no key, which makes them zeros. */
__device__ inline float backward_shift(const vl_attention &a, const vl_attention_span &span, int head,
                                       int query)
{
    float log_sum = query < span.queries ? a.log_sums[statistic_index(a, span, head, query)] : -INFINITY;
    return log_sum == -INFINITY ? INFINITY : log_sum * LOG2_E;
}

/* The mean, under the softmax, of the gradients of a query's probabilities: the dot product of its output
 * and that output's gradient. Each quad of a whole warp takes one query. */
template <int WIDTH>
__device__ float mean_gradient(const vl_attention &a, const vl_attention_gradients &g, const work &w,
                               int query)
{
    head_view out(a, a.out, w.span, side::queries, w.head, query);
    head_view gradient(a, g.out, w.span, side::queries, w.head, query);
    float sum = 0;
#pragma unroll
    for (int first = 0; first < WIDTH; first += 32) {
        int column = first + lane() % 4 * 8;
        bool inside = out.rows > 0 && column < out.columns;
        sum = add_dot(sum, inside ? load_eight(out.data + column) : uint4{},
                      inside ? load_eight(gradient.data + column) : uint4{});
    }
    return quad_sum(sum);
}

/* backward_shift() and mean_gradient() of a tile of queries, for work on transposed scores. */
template <int QUERIES> struct alignas(16) query_statistics {
    float shifts[QUERIES], means[QUERIES];

    static __device__ float of_element(const float *by_query, int element)
    {
        float2 pair = *reinterpret_cast<const float2 *>(by_query + element / 4 * 8 + lane_column());
        return element % 2 ? pair.y : pair.x;
    }

    __device__ void to_probabilities(fragment<QUERIES> &scores, float scale) const
    {
#pragma unroll
        for (int i = 0; i < scores.SIZE; i++)
            scores.values[i] = weight_of(scores.values[i], scale, of_element(shifts, i));
    }

    /* From the probabilities' gradients to the scaled scores'. */
    __device__ void to_score_gradients(fragment<QUERIES> &gradients,
                                       const fragment<QUERIES> &probabilities) const
    {
#pragma unroll
        for (int i = 0; i < gradients.SIZE; i++)
            gradients.values[i] = probabilities.values[i] * (gradients.values[i] - of_element(means, i));
    }

    /* The same in the place of rounded probabilities. Multiplying pairs of bf16 takes half the instructions,
     * at the price of one more rounding. */
    __device__ void to_score_gradients(operand<QUERIES> &probabilities,
                                       const fragment<QUERIES> &gradients) const
    {
#pragma unroll
        for (int i = 0; i < gradients.SIZE; i += 2)
            asm("mul.rn.bf16x2 %0, %0, %1;"
                : "+r"(probabilities.pairs[i / 2])
                : "r"(bf16_pair(gradients.values[i] - of_element(means, i),
                                gradients.values[i + 1] - of_element(means, i + 1))));
    }
};

} // namespace attention
