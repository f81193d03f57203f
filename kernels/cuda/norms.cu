/* RMS and layer norms. A team of blockDim.x threads holds one group in registers, so each tensor is read
 * once. A team is a power of two within a warp, or else the whole block. */
#include "kernels/cuda/trained_norm.cuh"

namespace
{

constexpr int MOST_THREADS = 512, SMALL_TEAMS_THREADS = 128;

/* How many chunks a thread holds. The general kernel's lie in local memory; with more, they would outgrow the
 * stack that the driver has reserved, and it would take memory that the plan does not know of. */
template <bool FAST> constexpr int HELD = FAST ? 2 : 4;
template <bool FAST> constexpr int UNROLLED = FAST ? HELD<FAST> : 1;
/* The forward pass has registers for more, so that one warp takes a small model's row, and needs no barrier.
 */
template <bool FAST> constexpr int HELD_FORWARD = FAST ? 6 : HELD<false>;

__device__ float team_sum(float value)
{
    return blockDim.x > WARP ? block_reduce(value, add_up()) : warp_reduce(value, add_up(), blockDim.x);
}

/* Where a thread's chunks lie. Past the last group it has none, but still joins the sums. */
struct seat {
    unsigned group, row, first_column;
    int width;

    __device__ seat(const vl_norm &norm, const vl_tensor &x, unsigned turn)
    {
        width = int(norm.weight.columns);
        unsigned per_row = unsigned(x.columns) / unsigned(width);
        group = turn * blockDim.y + threadIdx.y;
        row = group / per_row;
        first_column = group % per_row * width;
        if (row >= x.rows)
            width = 0;
    }

    __device__ place in_weight(int held) const
    {
        int column = (held * blockDim.x + threadIdx.x) * CHUNK;
        return {0, column, min(CHUNK, width - column)};
    }

    __device__ place in_row(int held) const
    {
        place at = in_weight(held);
        return {row, first_column + at.column, at.count};
    }

    template <bool FAST> __device__ chunk<FAST> from_row(const vl_tensor &x, int held) const
    {
        return x.data && in_row(held).count > 0 ? load<FAST>(x, in_row(held)) : chunk<FAST>{};
    }

    template <bool FAST> __device__ chunk<FAST> from_weight(const vl_tensor &x, int held) const
    {
        return x.data && in_weight(held).count > 0 ? load<FAST>(x, in_weight(held)) : chunk<FAST>{};
    }
};

struct forward_pass {
    vl_norm norm;
    vl_tensor out, x;
};

/* Subtracts the group's mean, and returns it. */
template <bool FAST, int COUNT>
__device__ float centre(const seat &mine, float (&x)[COUNT][CHUNK], float share)
{
    float total = 0;
#pragma unroll(FAST ? COUNT : 1)
    for (int h = 0; h < COUNT; h++)
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            total += x[h][i];
    float mean = team_sum(total) * share;
#pragma unroll(FAST ? COUNT : 1)
    for (int h = 0; h < COUNT; h++)
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            x[h][i] -= (FAST ? 0 : i) < mine.in_row(h).count ? mean : 0;
    return mean;
}

template <bool FAST> __global__ void __launch_bounds__(MOST_THREADS) forward_kernel(const forward_pass pass)
{
    constexpr int COUNT = HELD_FORWARD<FAST>;
    const vl_norm &norm = pass.norm;
    /* The last rows first: the kernel before has left them in L2, and the next wants the first ones there. */
    seat mine(norm, pass.x, gridDim.x - 1 - blockIdx.x);
    await_earlier_kernels();
    chunk<FAST> loaded[COUNT];
    float x[COUNT][CHUNK], share = 1.0f / float(norm.weight.columns), squares = 0;
#pragma unroll(FAST ? COUNT : 1)
    for (int h = 0; h < COUNT; h++)
        loaded[h] = mine.from_row<FAST>(pass.x, h);
#pragma unroll(FAST ? COUNT : 1)
    for (int h = 0; h < COUNT; h++)
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            x[h][i] = loaded[h][i];
    float mean = norm.kind == VL_LAYER_NORM ? centre<FAST>(mine, x, share) : 0;
#pragma unroll(FAST ? COUNT : 1)
    for (int h = 0; h < COUNT; h++)
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            squares += x[h][i] * x[h][i];
    float inverse = rsqrtf(team_sum(squares) * share + norm.epsilon);
    if (norm.statistics && threadIdx.x == 0 && mine.width > 0) {
        norm.statistics[2 * size_t(mine.group)] = mean;
        norm.statistics[2 * size_t(mine.group) + 1] = inverse;
    }
    peak written;
#pragma unroll(FAST ? COUNT : 1)
    for (int h = 0; h < COUNT; h++) {
        if (mine.in_row(h).count <= 0)
            break;
        chunk<FAST> weight = load<FAST>(norm.weight, mine.in_weight(h)),
                    bias = mine.from_weight<FAST>(norm.bias, h);
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            x[h][i] = x[h][i] * inverse * (weight[i] + norm.weight_offset) + bias[i];
        written.see<FAST>(x[h], mine.in_row(h));
        store<FAST>(pass.out, mine.in_row(h), x[h]);
    }
    written.report(pass.out.largest);
}

template <bool FAST> struct parameter_sums {
    float weight[HELD<FAST>][CHUNK], bias[HELD<FAST>][CHUNK];
};

template <bool FAST>
__device__ void backward_group(const backward_pass &pass, const seat &mine, parameter_sums<FAST> &sums,
                               peak &written)
{
    const vl_norm &norm = pass.norm;
    chunk<FAST> x[HELD<FAST>], out[HELD<FAST>], skip[HELD<FAST>], weight[HELD<FAST>];
#pragma unroll UNROLLED < FAST>
    for (int h = 0; h < HELD<FAST>; h++) {
        x[h] = mine.from_row<FAST>(pass.x, h);
        out[h] = mine.from_row<FAST>(pass.gradients.out, h);
        skip[h] = mine.from_row<FAST>(pass.gradients.skip, h);
        weight[h] = mine.from_weight<FAST>(norm.weight, h);
    }
    float mean = mine.width > 0 ? norm.statistics[2 * size_t(mine.group)] : 0;
    float inverse = mine.width > 0 ? norm.statistics[2 * size_t(mine.group) + 1] : 0, total = 0, along = 0;
#pragma unroll UNROLLED < FAST>
    for (int h = 0; h < HELD<FAST>; h++)
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            float normal = (x[h][i] - mean) * inverse;
            sums.weight[h][i] += out[h][i] * normal;
            sums.bias[h][i] += out[h][i];
            float scaled = out[h][i] * (weight[h][i] + norm.weight_offset);
            total += scaled;
            along += scaled * normal;
        }
    float share = 1.0f / float(norm.weight.columns);
    float shift = norm.kind == VL_LAYER_NORM ? team_sum(total) * share : 0, stretch = team_sum(along) * share;
#pragma unroll UNROLLED < FAST>
    for (int h = 0; h < HELD<FAST>; h++) {
        if (mine.in_row(h).count <= 0)
            break;
        float values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = inverse * (out[h][i] * (weight[h][i] + norm.weight_offset) - shift -
                                   (x[h][i] - mean) * inverse * stretch) +
                        skip[h][i];
        written.see<FAST>(values, mine.in_row(h));
        store<FAST>(pass.gradients.x, mine.in_row(h), values);
    }
}

/* With SUMS, each team takes many groups, and sums their parameters' gradients in registers. */
template <bool FAST, bool SUMS = true>
__global__ void __launch_bounds__(MOST_THREADS) backward_kernel(const backward_pass pass)
{
    parameter_sums<FAST> sums = {};
    peak written;
    await_earlier_kernels();
    for (unsigned turn = blockIdx.x; turn < pass.turns; turn += gridDim.x)
        backward_group(pass, seat(pass.norm, pass.x, pass.turns - 1 - turn), sums, written);
    written.report(pass.gradients.x.largest);
    if (!SUMS)
        return;

    seat team(pass.norm, pass.x, blockIdx.x);
    team.width = int(pass.norm.weight.columns);
#pragma unroll UNROLLED < FAST>
    for (int h = 0; h < HELD<FAST>; h++) {
        place at = team.in_weight(h);
        at.row = team.group;
        if (pass.weight_sums.data)
            store<false>(pass.weight_sums, at, sums.weight[h]);
        if (pass.bias_sums.data)
            store<false>(pass.bias_sums, at, sums.bias[h]);
    }
}

constexpr int TOTAL_THREADS = 512;

/* A block adds up the teams' sums for a chunk of the weight or, in the grid's second row, of the bias. */
__global__ void __launch_bounds__(TOTAL_THREADS) total_kernel(const __grid_constant__ backward_pass pass)
{
    const vl_tensor &sums = blockIdx.y ? pass.bias_sums : pass.weight_sums;
    const vl_accumulator &total = blockIdx.y ? pass.gradients.bias : pass.gradients.weight;
    __shared__ float of_warp[TOTAL_THREADS / WARP][CHUNK];
    await_earlier_kernels();
    if (!sums.data)
        return;
    place at = {0, blockIdx.x * CHUNK, min(CHUNK, int(sums.columns - blockIdx.x * CHUNK))};
    int column = threadIdx.x % CHUNK;
    float sum = 0;
#pragma unroll 16
    for (int row = threadIdx.x / CHUNK; row < (column < at.count ? int(sums.rows) : 0);
         row += TOTAL_THREADS / CHUNK)
        sum += *address<float>(sums, {row, at.column + column});
    sum += __shfl_xor_sync(ALL_LANES, sum, CHUNK);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2 * CHUNK);
    if (threadIdx.x % WARP < CHUNK)
        of_warp[threadIdx.x / WARP][column] = sum;
    __syncthreads();
    if (threadIdx.x > 0)
        return;
    float values[CHUNK] = {};
    for (const float(&of_one)[CHUNK] : of_warp)
        for (int i = 0; i < CHUNK; i++)
            values[i] += of_one[i];
    accumulate(total, at, load_sum<false>(total, at), values);
}

struct launch {
    bool fast;
    dim3 block;
    unsigned turns; /* of a block, to cover every group */
};

/* `held` is the FAST kernel's. */
launch plan(const vl_kernels *k, const vl_norm *norm, vl_tensor x, bool tensors_fast, int held)
{
    int64_t width = norm->weight.columns, chunks = vl_divide_up(width, CHUNK);
    VL_ASSERT(x.columns % width == 0 && x.rows * (x.columns / width) <= INT32_MAX);
    if (chunks > MOST_THREADS * HELD<false>) {
        vl_cuda_fail(k, "norm", "it is wider than 16,384");
        return {};
    }
    bool fast = tensors_fast && all_fast(norm->weight, norm->bias) && chunks <= MOST_THREADS * held;
    int64_t team = 1;
    while (team * (fast ? held : HELD<false>) < chunks)
        team += VL_MIN(team, WARP);
    int64_t teams = team > WARP ? 1 : SMALL_TEAMS_THREADS / team;
    return {fast, dim3(unsigned(team), unsigned(teams)),
            unsigned(vl_divide_up(x.rows * (x.columns / width), teams))};
}

void norm_forward(const vl_kernels *k, const vl_norm *norm, vl_tensor out, vl_tensor x)
{
    VL_ASSERT(vl_same_shape(out, x));
    launch shape = plan(k, norm, x, all_fast(out, x), HELD_FORWARD<true>);
    clear_largest(k, out.largest);
    auto kernel = shape.fast ? forward_kernel<true> : forward_kernel<false>;
    launch_early(k, "norm", kernel, {shape.turns, shape.block}, forward_pass{*norm, out, x});
}

void norm_backward(const vl_kernels *k, const vl_norm *norm, vl_tensor x, const vl_norm_gradients *gradients)
{
    VL_ASSERT(vl_same_shape(gradients->out, x) && vl_same_shape(gradients->x, x));
    VL_ASSERT(vl_absent_or_like(gradients->skip, x) && (norm->statistics || x.rows == 0));
    vl_cuda *cuda = vl_cuda_state(k);
    launch shape = plan(k, norm, x, all_fast(x, gradients->out, gradients->skip, gradients->x), HELD<true>);
    backward_pass pass = {*norm, x, *gradients, {}, {}, shape.turns};
    clear_largest(k, gradients->x.largest);
    if (shape.fast && !gradients->weight.tensor.data && !gradients->bias.tensor.data)
        return launch_early(k, "norm_backward", backward_kernel<true, false>, {shape.turns, shape.block},
                            pass);

    auto kernel = shape.fast ? backward_kernel<true> : backward_kernel<false>;
    int64_t width = norm->weight.columns;
    if (shape.fast && trained_norm::suits(*norm, x)) {
        kernel = trained_norm::kernel;
        shape.block = unsigned(vl_round_up(width / CHUNK, WARP));
        shape.turns = pass.turns = unsigned(vl_divide_up(x.rows, trained_norm::ROWS));
    }
    int resident = 1;
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, shape.block.x * shape.block.y, 0);

    constexpr int64_t QUARTER = VL_CUDA_SCRATCH_BYTES / 4;
    int64_t room = QUARTER / int64_t(sizeof(float)) / width / shape.block.y;
    int64_t blocks = VL_MIN(VL_MIN(int64_t(shape.turns), room), int64_t(resident) * cuda->processors);
    char *upper_half = static_cast<char *>(vl_cuda_upper_scratch(k));
    if (gradients->weight.tensor.data)
        pass.weight_sums = vl_matrix(upper_half, VL_F32, blocks * shape.block.y, width);
    if (gradients->bias.tensor.data)
        pass.bias_sums = vl_matrix(upper_half + QUARTER, VL_F32, blocks * shape.block.y, width);

    launch_early(k, "norm_backward", kernel, {unsigned(blocks), shape.block}, pass);
    if (pass.weight_sums.data || pass.bias_sums.data)
        launch_early(k, "norm_backward", total_kernel,
                     {dim3(unsigned(vl_divide_up(width, CHUNK)), 2), TOTAL_THREADS}, pass);
}

} // namespace

void vl_cuda_add_norms(vl_kernels *k)
{
    static const vl_norm_kernels norm_kernels = {.forward = norm_forward, .backward = norm_backward};
    k->norm = &norm_kernels;
}
