/* The loss, the gradient's norm and the optimizer. */
#include "kernels/cuda/elements.cuh"

#include "kernels/common/moments.h"

#include <float.h>

namespace
{

constexpr int LOSS_THREADS = 1024;

/* What a thread has seen of a row: sum(exp(logit - top)), and the plain sum. */
struct softmax_sums {
    float top = -FLT_MAX, total = 0, logits = 0;

    template <bool FAST> __device__ void see(const chunk<FAST> &values, int count)
    {
        float new_top = top;
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            new_top = FAST || i < count ? fmaxf(new_top, values[i]) : new_top;
        total *= __expf(top - new_top);
        top = new_top;
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            total += FAST || i < count ? __expf(values[i] - top) : 0;
            logits += values[i];
        }
    }
};

/* A block takes a row. Its second pass runs backwards, to meet what is still in the cache. */
template <bool FAST>
__global__ void __launch_bounds__(LOSS_THREADS) cross_entropy_kernel(const vl_cross_entropy loss)
{
    int row = blockIdx.x, classes = int(loss.logits.columns), target = loss.targets[row];
    int chunks = (classes + CHUNK - 1) / CHUNK;
    float target_logit = target < 0 ? 0 : element(loss.logits, row, target);
    softmax_sums mine;
#pragma unroll(FAST ? 2 : 1)
    for (int c = threadIdx.x; c < chunks; c += LOSS_THREADS) {
        place at = {row, c * CHUNK, min(CHUNK, classes - c * CHUNK)};
        mine.see(load<FAST>(loss.logits, at), at.count);
    }
    float top = block_reduce(mine.top, take_larger());
    float total = block_reduce(mine.total * __expf(mine.top - top), add_up());
    float mean = block_reduce(mine.logits, add_up()) / float(classes);
    vl_row_loss result = vl_row_loss_of(&loss, logf(total) + (top - target_logit), logf(total) + (top - mean),
                                        loss.weights ? loss.weights[row] : 0);
    if (threadIdx.x == 0)
        loss.losses[row] = target < 0 ? 0 : result.loss;
    float scale = result.softmax / total;
    for (int c = chunks - 1 - int(threadIdx.x); loss.weights && c >= 0; c -= LOSS_THREADS) {
        place at = {row, c * CHUNK, min(CHUNK, classes - c * CHUNK)};
        chunk<FAST> logits = load<FAST>(loss.logits, at);
        float values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            float other = __expf(logits[i] - top) * scale - result.uniform;
            values[i] = target < 0 ? 0 : c * CHUNK + i == target ? result.target : other;
        }
        store<FAST>(loss.logits, at, values);
    }
}

void cross_entropy(const vl_kernels *k, const vl_cross_entropy *loss)
{
    auto kernel = all_fast(loss->logits) ? cross_entropy_kernel<true> : cross_entropy_kernel<false>;
    if (loss->logits.rows > 0)
        kernel<<<unsigned(loss->logits.rows), LOSS_THREADS, 0, vl_cuda_stream(k)>>>(*loss);
    vl_cuda_check(k, "cross_entropy", cudaGetLastError());
}

constexpr int SQUARES_THREADS = 512;

__global__ void __launch_bounds__(SQUARES_THREADS) squares_kernel(double *of_block, const vl_tensor x)
{
    unsigned across = unsigned((x.columns + CHUNK - 1) / CHUNK), total = across * unsigned(x.rows);
    double sum = 0;
    await_earlier_kernels();
    for (unsigned index = blockIdx.x * blockDim.x + threadIdx.x; index < total;
         index += gridDim.x * blockDim.x) {
        int64_t column = int64_t(index % across) * CHUNK;
        chunk<false> values =
            load<false>(x, {index / across, column, int(VL_MIN(CHUNK, x.columns - column))});
        float squares = 0;
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            squares += values[i] * values[i];
        sum += squares;
    }
    sum = block_reduce(sum, add_up());
    if (threadIdx.x == 0)
        of_block[blockIdx.x] = sum;
}

__global__ void total_kernel(double *sum, const double *of_block, int blocks)
{
    await_earlier_kernels();
    double total = block_reduce(int(threadIdx.x) < blocks ? of_block[threadIdx.x] : 0.0, add_up());
    if (threadIdx.x == 0)
        *sum += total;
}

void sum_squares(const vl_kernels *k, double *sum, vl_tensor x)
{
    vl_cuda *cuda = vl_cuda_state(k);
    int64_t chunks = x.rows * vl_divide_up(x.columns, CHUNK);
    VL_ASSERT(chunks <= INT32_MAX);
    int blocks = int(VL_MIN(vl_divide_up(chunks, SQUARES_THREADS), VL_MIN(4 * cuda->processors, 1024)));
    if (blocks == 0)
        return;
    double *of_block = static_cast<double *>(cuda->scratch);
    launch_early(k, "sum_squares", squares_kernel, {unsigned(blocks), SQUARES_THREADS}, of_block, x);
    launch_early(k, "sum_squares", total_kernel, {1, unsigned(vl_round_up(blocks, WARP))}, sum,
                 static_cast<const double *>(of_block), blocks);
}

struct adamw_step {
    vl_adamw update;
    vl_adamw_factors factors;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        chunk<FAST> gradient = load<FAST>(update.gradient, at), old_master = load<FAST>(update.master, at);
        chunk<FAST> old_first = load<FAST>(update.first_moment, at),
                    old_second = load<FAST>(update.second_moment, at);
        float master[CHUNK], first[CHUNK], second[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            master[i] = old_master[i], first[i] = old_first[i], second[i] = old_second[i];
            vl_adamw_element(&factors, gradient[i], &master[i], &first[i], &second[i]);
        }
        if (vl_adamw_rounds(&update)) {
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                vl_adamw_round(&update, at.column + i, &master[i], &first[i], &second[i]);
        }
        store<FAST>(update.master, at, master);
        store<FAST>(update.first_moment, at, first);
        store<FAST>(update.second_moment, at, second);
        if (update.weights.data)
            store<FAST>(update.weights, at, master);
    }
};

void adamw(const vl_kernels *k, const vl_adamw *update)
{
    bool fast = all_fast(update->master, update->weights, update->gradient, update->first_moment,
                         update->second_moment);
    each_chunk(k, "adamw", fast, {update->master.rows, update->master.columns},
               adamw_step{*update, vl_adamw_factors_of(update)});
}

constexpr int CODED_THREADS = VL_MOMENT_LEVELS, CODED_WARPS = CODED_THREADS / WARP;
static_assert(WARP * CHUNK == VL_MOMENT_BLOCK, "a warp takes a block of moments");

/* A chunk of codes, the first in the lowest byte. Those past `at.count` are zero. */
__device__ uint64_t load_codes(const vl_tensor &codes, place at)
{
    const uint8_t *bytes = address<uint8_t>(codes, at);
    if (at.count == CHUNK && reinterpret_cast<uintptr_t>(bytes) % CHUNK == 0)
        return *reinterpret_cast<const uint64_t *>(bytes);
    uint64_t packed = 0;
    for (int i = 0; i < at.count; i++)
        packed |= uint64_t(bytes[i]) << 8 * i;
    return packed;
}

__device__ void store_codes(const vl_tensor &codes, place at, uint64_t packed)
{
    uint8_t *bytes = address<uint8_t>(codes, at);
    if (at.count == CHUNK && reinterpret_cast<uintptr_t>(bytes) % CHUNK == 0)
        *reinterpret_cast<uint64_t *>(bytes) = packed;
    else
        for (int i = 0; i < at.count; i++)
            bytes[i] = uint8_t(packed >> 8 * i);
}

/* A whole warp calls it. A lane past the range's end works on zeros, and stores nothing. */
__device__ void update_block(const vl_adamw_8bit &coded, const vl_adamw_factors &factors,
                             const vl_moment_levels &levels, int64_t block)
{
    const vl_adamw &update = coded.adamw;
    int64_t column = block * VL_MOMENT_BLOCK + threadIdx.x % WARP * CHUNK,
            left = update.master.columns - column;
    place at = {0, column, int(left < 0 ? 0 : left < CHUNK ? left : CHUNK)};
    chunk<false> gradient = load<false>(update.gradient, at), master = load<false>(update.master, at);
    uint64_t first_codes = load_codes(update.first_moment, at),
             second_codes = load_codes(update.second_moment, at);
    float first_scale = coded.first_scales[block], second_scale = coded.second_scales[block];
    float first[CHUNK], second[CHUNK], largest_first = 0, largest_second = 0;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        first[i] = vl_first_moment_of(&levels, uint8_t(first_codes >> 8 * i), first_scale);
        second[i] = levels.second[uint8_t(second_codes >> 8 * i)] * second_scale;
        vl_adamw_element(&factors, gradient[i], &master.values[i], &first[i], &second[i]);
        if (vl_adamw_rounds(&update))
            vl_adamw_round(&update, column + i, &master.values[i], &first[i], &second[i]);
        largest_first = fmaxf(largest_first, fabsf(first[i]));
        largest_second = fmaxf(largest_second, second[i]);
    }
    first_scale = warp_reduce(largest_first, take_larger());
    second_scale = warp_reduce(largest_second, take_larger());
    first_codes = second_codes = 0;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        first_codes |= uint64_t(vl_first_moment_code(&levels, first[i], first_scale)) << 8 * i;
        second_codes |= uint64_t(vl_second_moment_code(&levels, second[i], second_scale)) << 8 * i;
    }
    store_codes(update.first_moment, at, first_codes);
    store_codes(update.second_moment, at, second_codes);
    store<false>(update.master, at, master.values);
    if (update.weights.data)
        store<false>(update.weights, at, master.values);
    __syncwarp(); /* every lane has read the old scales */
    if (threadIdx.x % WARP == 0) {
        coded.first_scales[block] = first_scale;
        coded.second_scales[block] = second_scale;
    }
}

/* The levels lie in shared memory, which serves each lane another at once. */
__global__ void __launch_bounds__(CODED_THREADS)
    adamw_8bit_kernel(const __grid_constant__ vl_adamw_8bit coded, const vl_adamw_factors factors,
                      const __grid_constant__ vl_moment_levels given, int64_t blocks)
{
    __shared__ vl_moment_levels levels;
    levels.first[threadIdx.x] = given.first[threadIdx.x];
    levels.second[threadIdx.x] = given.second[threadIdx.x];
    __syncthreads();
    for (int64_t block = blockIdx.x * CODED_WARPS + threadIdx.x / WARP; block < blocks;
         block += gridDim.x * CODED_WARPS)
        update_block(coded, factors, levels, block);
}

void adamw_8bit(const vl_kernels *k, const vl_adamw_8bit *update)
{
    int64_t blocks = vl_divide_up(update->adamw.master.columns, VL_MOMENT_BLOCK);
    if (blocks == 0)
        return;
    vl_moment_levels levels;
    vl_moment_levels_fill(&levels);
    unsigned grid = unsigned(VL_MIN(vl_divide_up(blocks, CODED_WARPS), 12 * vl_cuda_state(k)->processors));
    adamw_8bit_kernel<<<grid, CODED_THREADS, 0, vl_cuda_stream(k)>>>(
        *update, vl_adamw_factors_of(&update->adamw), levels, blocks);
    vl_cuda_check(k, "adamw_8bit", cudaGetLastError());
}

} // namespace

void vl_cuda_add_training(vl_kernels *k)
{
    static const vl_cross_entropy_kernels cross_entropy_kernels = {.run = cross_entropy};
    static const vl_optimizer_kernels optimizer_kernels = {
        .sum_squares = sum_squares, .adamw = adamw, .adamw_8bit = adamw_8bit};
    k->cross_entropy = &cross_entropy_kernels;
    k->optimizer = &optimizer_kernels;
}
