/* The backward pass of a norm whose parameters train, over whole rows of bf16. A thread keeps one chunk of
 * the columns, so the parameters' sums take few registers, and that leaves room for several rows at once. */
#pragma once

#include "kernels/cuda/elements.cuh"

/* The kernels of norms.cu take this too. */
struct backward_pass {
    vl_norm norm;
    vl_tensor x;
    vl_norm_gradients gradients;
    vl_tensor weight_sums, bias_sums; /* optional; a row for each team */
    unsigned turns;
};

namespace trained_norm
{

constexpr int ROWS = 4, SUMS = 2 * ROWS, MOST_THREADS = 512;

inline bool suits(const vl_norm &norm, vl_tensor x)
{
    return norm.weight.columns == x.columns && x.columns >= WARP * CHUNK && x.columns <= MOST_THREADS * CHUNK;
}

/* Over the block, with one barrier; calls take turns at two buffers. Within a warp, lanes halve the sums
 * that they are responsible for until each has one. */
__device__ inline void sum_over_block(float (&sums)[SUMS], int buffer)
{
    __shared__ __align__(16) float of_warp[2][MOST_THREADS / WARP][SUMS];
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int half = SUMS / 2; half > 0; half /= 2)
#pragma unroll
        for (int i = 0; i < half; i++) {
            float low = sums[i], high = sums[half + i];
            sums[i] = (lane & half ? high : low) + __shfl_xor_sync(ALL_LANES, lane & half ? low : high, half);
        }
    auto over_eights = [](float x) {
        x += __shfl_xor_sync(ALL_LANES, x, SUMS);
        return x + __shfl_xor_sync(ALL_LANES, x, 2 * SUMS);
    };
    float sum = over_eights(sums[0]);
    if (lane < SUMS)
        of_warp[buffer][threadIdx.x / WARP][lane] = sum;
    __syncthreads();
    sum = 0;
#pragma unroll
    for (int first = 0; first < MOST_THREADS / WARP; first += WARP / SUMS)
        if (int warp = first + lane / SUMS; warp < int(blockDim.x) / WARP)
            sum += of_warp[buffer][warp][lane % SUMS];
    sum = over_eights(sum);
#pragma unroll
    for (int i = 0; i < SUMS; i++)
        sums[i] = __shfl_sync(ALL_LANES, sum, i);
}

/* A turn is ROWS rows. The last go first, since the kernel before has left them in L2. */
static __global__ void __launch_bounds__(MOST_THREADS) kernel(const __grid_constant__ backward_pass pass)
{
    const vl_norm &norm = pass.norm;
    const vl_norm_gradients &gradients = pass.gradients;
    int column = threadIdx.x * CHUNK, count = column < int(pass.x.columns) ? CHUNK : 0,
        rows = int(pass.x.rows);
    float share = 1.0f / float(pass.x.columns), of_weight[CHUNK] = {}, of_bias[CHUNK] = {};
    peak written;
    await_earlier_kernels();
    chunk<true> weight = {};
    load_bits(norm.weight, {0, column, count}, weight.bits);

    for (int turn = int(pass.turns - 1 - blockIdx.x), buffer = 0; turn >= 0; turn -= gridDim.x, buffer ^= 1) {
        auto place_of = [&](int row) -> place {
            return {turn * ROWS + row, column, turn * ROWS + row < rows ? count : 0};
        };
        chunk<true> x[ROWS] = {}, out[ROWS] = {}, skip[ROWS] = {};
        float means[ROWS], inverses[ROWS], scaled[ROWS][CHUNK], sums[SUMS] = {};
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            load_bits(pass.x, place_of(row), x[row].bits);
            load_bits(gradients.out, place_of(row), out[row].bits);
            load_bits(gradients.skip, if_present(gradients.skip, place_of(row)), skip[row].bits);
            const float *statistics = norm.statistics + 2 * size_t(min(turn * ROWS + row, rows - 1));
            means[row] = statistics[0], inverses[row] = statistics[1];
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++)
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                float normal = (x[row][i] - means[row]) * inverses[row];
                of_weight[i] += out[row][i] * normal;
                of_bias[i] += out[row][i];
                scaled[row][i] = out[row][i] * (weight[i] + norm.weight_offset);
                sums[row] += scaled[row][i];
                sums[ROWS + row] += scaled[row][i] * normal;
            }
        sum_over_block(sums, buffer);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            float shift = norm.kind == VL_LAYER_NORM ? sums[row] * share : 0, values[CHUNK];
            float stretch = sums[ROWS + row] * share * inverses[row];
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                values[i] = inverses[row] * (scaled[row][i] - shift - (x[row][i] - means[row]) * stretch) +
                            skip[row][i];
            written.see<true>(values, place_of(row));
            store<true>(gradients.x, place_of(row), values);
        }
    }
    written.report(gradients.x.largest);
    if (pass.weight_sums.data && count)
        store<false>(pass.weight_sums, {blockIdx.x, column, count}, of_weight);
    if (pass.bias_sums.data && count)
        store<false>(pass.bias_sums, {blockIdx.x, column, count}, of_bias);
}

} // namespace trained_norm
