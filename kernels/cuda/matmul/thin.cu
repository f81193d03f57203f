/* One matmul sums along the wide tensor's rows and the other down its columns. A block takes a rectangle of
 * it and leaves its share of both sums in the scratch, and a second kernel adds the shares in a fixed order.
 *
 * The wide tensor goes straight to registers. A lane's chunk counts as its pairs of four 8 x 8 matrices,
 * which permutes the columns: lane 4g + t has columns 8t + 2j and 8t + 2j + 1 of row g in matrix j. */
#include "kernels/cuda/matmul/thin.cuh"

#include "kernels/cuda/tensor_cores/fragments.cuh"

using tensor_cores::lane, tensor_cores::mma, tensor_cores::transposed;

namespace
{

constexpr int RANK = 16, STRIP = 4 * CHUNK, STRIPS = 2; /* a warp's columns are two strips */
constexpr int WARPS = 8, THREADS = WARPS * WARP, BLOCK_COLUMNS = WARPS * STRIPS * STRIP;
constexpr int STEP_ROWS = 32, EIGHTS = STEP_ROWS / 8, LEAST_BLOCK_ROWS = 256, RESIDENT_BLOCKS = 2;
constexpr int LEAST_COLUMNS = BLOCK_COLUMNS; /* below that, warps idle and the library is faster */

/* Each share is a float32 matrix of RANK columns. */
struct shares {
    float *values;
    int count, rows;

    __device__ float *row(int share, int index) const
    {
        return values + (int64_t(share) * rows + index) * RANK;
    }
};

struct job {
    vl_tensor wide, weights, x;
    int block_rows;
    shares of_out, of_sum;
};

__device__ int quad()
{
    return lane() / 4;
}

__device__ int in_quad()
{
    return threadIdx.x % 4;
}

/* The first of a lane's eight columns. */
__device__ int column_in(int strip)
{
    return blockIdx.x * BLOCK_COLUMNS + (threadIdx.x / WARP * STRIPS + strip) * STRIP + in_quad() * CHUNK;
}

/* The weights' rows that go with a warp's columns, by strip, matrix and half of the rank. */
struct warp_weights {
    uint32_t pairs[STRIPS][4][2] = {};

    __device__ explicit warp_weights(const vl_tensor &weights)
    {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
#pragma unroll
                for (int half = 0; half < 2; half++)
                    if (column_in(strip) < weights.rows && 8 * half < weights.columns)
                        pairs[strip][i / 2][half] |=
                            uint32_t(*address<uint16_t>(weights, {column_in(strip) + i, 8 * half + quad()}))
                            << i % 2 * 16;
    }
};

/* A warp's part of STEP_ROWS rows, by eights. What lies outside is zero. */
struct step {
    uint32_t wide[EIGHTS][STRIPS][4], x[EIGHTS][2];

    __device__ step(const job &work, int first_row, int end_row)
    {
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++) {
            int row = first_row + 8 * eight + quad();
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                bool inside = row < end_row && column_in(strip) < int(work.wide.columns);
                uint4 bits = inside ? load<true>(work.wide, {row, column_in(strip)}).bits : uint4{};
                uint32_t(&pairs)[4] = wide[eight][strip];
                pairs[0] = bits.x, pairs[1] = bits.y, pairs[2] = bits.z, pairs[3] = bits.w;
            }
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint16_t *pair = address<uint16_t>(work.x, {row, 8 * half + 2 * in_quad()});
                bool inside = row < end_row && 8 * half < int(work.x.columns);
                x[eight][half] = inside ? *reinterpret_cast<const uint32_t *>(pair) : 0;
            }
        }
    }
};

/* A warp's part of the weights' gradient, transposed. */
struct column_sums {
    float values[STRIPS][4][4] = {};

    __device__ void add(const step &in)
    {
#pragma unroll
        for (int e = 0; e < EIGHTS; e += 2) {
            const uint32_t x[] = {transposed(in.x[e][0]), transposed(in.x[e][1]), transposed(in.x[e + 1][0]),
                                  transposed(in.x[e + 1][1])};
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++)
#pragma unroll
                for (int j = 0; j < 4; j++)
                    mma(values[strip][j], x, transposed(in.wide[e][strip][j]),
                        transposed(in.wide[e + 1][strip][j]));
        }
    }

    __device__ void write(const shares &to) const
    {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                if (column_in(strip) < to.rows) {
                    float *row = to.row(blockIdx.y, column_in(strip) + i);
                    row[quad()] = values[strip][i / 2][i % 2];
                    row[8 + quad()] = values[strip][i / 2][2 + i % 2];
                }
    }
};

/* One warp's sums along a step's rows: a pair for each thread of the block. */
struct row_sums {
    float2 pairs[EIGHTS][2][WARP];

    __device__ void make(const step &in, const warp_weights &weights)
    {
#pragma unroll
        for (int e = 0; e < EIGHTS; e += 2)
#pragma unroll
            for (int half = 0; half < 2; half++) {
                float sum[4] = {};
#pragma unroll
                for (int strip = 0; strip < STRIPS; strip++) {
                    const uint32_t(&upper)[4] = in.wide[e][strip], (&lower)[4] = in.wide[e + 1][strip];
#pragma unroll
                    for (int j = 0; j < 4; j += 2) {
                        const uint32_t wide[] = {upper[j], lower[j], upper[j + 1], lower[j + 1]};
                        mma(sum, wide, weights.pairs[strip][j][half], weights.pairs[strip][j + 1][half]);
                    }
                }
                pairs[e][half][lane()] = {sum[0], sum[1]};
                pairs[e + 1][half][lane()] = {sum[2], sum[3]};
            }
    }
};

__device__ void write_row_sums(const shares &to, const row_sums (&of_warp)[WARPS], int first_row, int end_row)
{
    static_assert(2 * EIGHTS == WARPS);
    int eight = threadIdx.x / WARP / 2, half = threadIdx.x / WARP % 2, row = first_row + 8 * eight + quad();
    float2 total = {};
#pragma unroll
    for (const row_sums &sums : of_warp) {
        float2 pair = sums.pairs[eight][half][lane()];
        total = {total.x + pair.x, total.y + pair.y};
    }
    if (row < end_row)
        *reinterpret_cast<float2 *>(to.row(blockIdx.x, row) + 8 * half + 2 * in_quad()) = total;
}

__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) share_kernel(const __grid_constant__ job work)
{
    __shared__ row_sums of_warp[2][WARPS];
    await_earlier_kernels();
    int row = blockIdx.y * work.block_rows, end_row = min(row + work.block_rows, int(work.wide.rows));
    warp_weights weights(work.weights);
    step in(work, row, end_row);
    column_sums sums;
#pragma unroll 1
    for (int turn = 0; row < end_row; row += STEP_ROWS, turn ^= 1) {
        of_warp[turn][threadIdx.x / WARP].make(in, weights);
        sums.add(in);
        in = step(work, row + STEP_ROWS, end_row);
        __syncthreads();
        write_row_sums(work.of_out, of_warp[turn], row, end_row);
    }
    sums.write(work.of_sum);
}

struct total {
    shares from;
    vl_accumulator to;
    float scale;
};

constexpr int TOTAL_LANES = 4, TOTAL_ROWS = THREADS / TOTAL_LANES / (RANK / CHUNK);

/* Four lanes take turns at the shares of a chunk. */
__global__ void __launch_bounds__(THREADS)
    total_kernel(const __grid_constant__ total out, const __grid_constant__ total sum, int blocks_of_out)
{
    await_earlier_kernels();
    bool of_out = int(blockIdx.x) < blocks_of_out;
    const total &mine = of_out ? out : sum;
    int index = ((blockIdx.x - (of_out ? 0 : blocks_of_out)) * THREADS + threadIdx.x) / TOTAL_LANES;
    place at = {index / (RANK / CHUNK), index % (RANK / CHUNK) * CHUNK, CHUNK};
    bool inside = at.row < mine.to.tensor.rows && at.column < mine.to.tensor.columns;
    float values[CHUNK] = {};
#pragma unroll 4
    for (int share = threadIdx.x % TOTAL_LANES; share < (inside ? mine.from.count : 0);
         share += TOTAL_LANES) {
        const float4 *fours = reinterpret_cast<const float4 *>(mine.from.row(share, int(at.row)) + at.column);
        chunk<false> added = joined(fours[0], fours[1]);
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] += added[i];
    }
#pragma unroll
    for (float &value : values)
        value = warp_reduce(value, add_up(), TOTAL_LANES) * mine.scale;
    if (inside && threadIdx.x % TOTAL_LANES == 0)
        accumulate(mine.to, at, load_sum<false>(mine.to, at), values);
}

bool suits(const vl_matmul &p, vl_accumulator sum, vl_tensor x)
{
    return !p.transpose_a && !p.transpose_b && !p.bias.data && !p.addend.data && p.a.rows > 0 &&
           p.a.columns >= LEAST_COLUMNS && p.out.columns <= RANK && x.columns <= RANK && sum.tensor.data &&
           all_fast(p.a, p.b, x);
}

} // namespace

bool vl_cuda_thin_gradients(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator sum, vl_tensor x)
{
    int64_t rows = matmul->out.rows, columns = vl_matmul_depth(matmul);
    VL_ASSERT(x.rows == rows && sum.tensor.rows == columns && sum.tensor.columns == x.columns);
    if (!suits(*matmul, sum, x))
        return false;
    const vl_cuda *cuda = vl_cuda_state(k);
    int64_t across = vl_divide_up(columns, BLOCK_COLUMNS);
    int64_t most_down = VL_MAX(RESIDENT_BLOCKS * cuda->processors / across, 1);
    int64_t block_rows = vl_round_up(VL_MAX(vl_divide_up(rows, most_down), LEAST_BLOCK_ROWS), STEP_ROWS);
    int64_t down = vl_divide_up(rows, block_rows);
    if ((across * rows + down * columns) * RANK * int64_t(sizeof(float)) > VL_CUDA_SCRATCH_BYTES)
        return false;

    shares of_out = {static_cast<float *>(cuda->scratch), int(across), int(rows)};
    shares of_sum = {of_out.values + across * rows * RANK, int(down), int(columns)};
    launch_early(k, "matmul_and_gradient", share_kernel, {dim3(unsigned(across), unsigned(down)), THREADS},
                 job{matmul->a, matmul->b, x, int(block_rows), of_out, of_sum});
    int64_t blocks_of_out = vl_divide_up(rows, TOTAL_ROWS);
    launch_early(k, "matmul_and_gradient", total_kernel,
                 {unsigned(blocks_of_out + vl_divide_up(columns, TOTAL_ROWS)), THREADS},
                 total{of_out, {matmul->out, true}, matmul->scale == 0 ? 1 : matmul->scale},
                 total{of_sum, sum, 1}, int(blocks_of_out));
    return true;
}
