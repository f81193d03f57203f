/* Moving, adding and summing rows. */
#include "kernels/cuda/elements.cuh"

namespace
{

struct move_rows {
    vl_accumulator to;
    int64_t first_row; /* of `to` */
    vl_tensor from;
    float scale;
    const int32_t *indices;
    const float *scales;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        int64_t row = indices ? indices[at.row] : at.row;
        if (row < 0 && !to.empty)
            return;
        float factor = row < 0 ? 0 : scales ? scales[at.row] : scale, values[CHUNK];
        chunk<FAST> moved = row < 0 ? chunk<FAST>{} : load<FAST>(from, {row, at.column, at.count});
        at.row += first_row;
        chunk<FAST> before = load_sum<FAST>(to, at);
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = __fmul_rn(moved[i], factor);
        accumulate(to, at, before, values);
    }
};

void gather_rows(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                 const float *scales)
{
    VL_ASSERT(to.tensor.columns == from.columns);
    each_chunk(k, "gather_rows", all_fast(to.tensor, from), {to.tensor.rows, from.columns},
               move_rows{to, 0, from, 1, indices, scales});
}

void add(const vl_kernels *k, vl_accumulator sum, vl_tensor x, float scale)
{
    VL_ASSERT(vl_same_shape(sum.tensor, x));
    vl_cuda_add_to_rows(k, sum, 0, x, scale);
}

/* A row of the grid for each tensor, and a thread for each chunk. */
__global__ void copy_kernel(const __grid_constant__ vl_copies copies)
{
    const vl_tensor &from = copies.from[blockIdx.y];
    unsigned across = unsigned(from.columns / CHUNK), index = blockIdx.x * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (index >= across * unsigned(from.rows))
        return;
    place at = {index / across, index % across * CHUNK, CHUNK};
    store_bits(copies.to[blockIdx.y], at, load<true>(from, at).bits);
}

void copy(const vl_kernels *k, const vl_copies *copies)
{
    vl_copies fast = {};
    int64_t chunks = 0;
    for (int i = 0; i < copies->count; i++) {
        vl_tensor to = copies->to[i], from = copies->from[i];
        VL_ASSERT(vl_same_shape(to, from) && from.rows * from.columns <= INT32_MAX);
        if (all_fast(to, from)) {
            fast.to[fast.count] = to, fast.from[fast.count++] = from;
            chunks = VL_MAX(chunks, from.rows * from.columns / CHUNK);
        } else {
            add(k, {to, true}, from, 1);
        }
    }
    launch_early(k, "copy", copy_kernel,
                 {dim3(unsigned(vl_divide_up(chunks, CHUNK_THREADS)), fast.count), CHUNK_THREADS}, fast);
}

struct transposing {
    vl_accumulator to;
    vl_tensor from;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        float values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = i < at.count ? element(from, at.column + i, at.row) : 0;
        accumulate(to, at, load_sum<FAST>(to, at), values);
    }
};

void transpose(const vl_kernels *k, vl_accumulator to, vl_tensor from)
{
    VL_ASSERT(to.tensor.rows == from.columns && to.tensor.columns == from.rows);
    each_chunk<false>(k, "transpose", {from.columns, from.rows}, transposing{to, from});
}

void zero(const vl_kernels *k, vl_tensor x)
{
    size_t size = vl_dtype_size(x.dtype);
    if (x.rows == 0 || x.columns == 0)
        return;
    vl_cuda_check(
        k, "zero",
        x.rows == 1 || x.stride == x.columns
            ? cudaMemsetAsync(x.data, 0, x.rows * x.columns * size, vl_cuda_stream(k))
            : cudaMemset2DAsync(x.data, x.stride * size, 0, x.columns * size, x.rows, vl_cuda_stream(k)));
}

/* For each row of a scatter's target, the first and the last source row that go there. */
struct reach {
    unsigned *first;
    int *last;
};

__global__ void reach_kernel(reach sources, const int32_t *indices, int rows)
{
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < rows && indices[row] >= 0) {
        atomicMin(&sources.first[indices[row]], unsigned(row));
        atomicMax(&sources.last[indices[row]], row);
    }
}

/* A warp takes 32 chunks of a source row. If that row is the first with its index, the warp adds up all such
 * rows, in order. */
__global__ void scatter_kernel(const move_rows move, reach sources)
{
    constexpr int AT_ONCE = 4;
    int first = blockIdx.x, index = move.indices[first];
    if (index < 0 || sources.first[index] != unsigned(first))
        return;
    int64_t column = (int64_t(blockIdx.y) * blockDim.x + threadIdx.x) * CHUNK;
    int count = int(VL_MAX(0, VL_MIN(CHUNK, move.from.columns - column))), last = sources.last[index];
    float values[CHUNK] = {};
    for (int base = first; base <= last; base += WARP) {
        int mine = base + threadIdx.x % WARP;
        for (unsigned found = __ballot_sync(ALL_LANES, mine <= last && move.indices[mine] == index); found;) {
            chunk<false> rows[AT_ONCE] = {};
            float factors[AT_ONCE] = {};
#pragma unroll
            for (int j = 0; j < AT_ONCE; j++, found &= found - 1)
                if (found) {
                    int row = base + __ffs(found) - 1;
                    rows[j] = load<false>(move.from, {row, column, count});
                    factors[j] = move.scales ? move.scales[row] : 1;
                }
#pragma unroll
            for (int j = 0; j < AT_ONCE; j++)
#pragma unroll
                for (int i = 0; i < CHUNK; i++)
                    values[i] += __fmul_rn(factors[j], rows[j][i]);
        }
    }
    place at = {index, column, count};
    accumulate(move.to, at, load_sum<false>(move.to, at), values);
}

void scatter_rows(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                  const float *scales)
{
    constexpr int THREADS = 64;
    size_t reach_bytes = 2 * sizeof(int) * size_t(to.tensor.rows);
    VL_ASSERT(to.tensor.columns == from.columns && reach_bytes <= VL_CUDA_SCRATCH_BYTES);
    if (to.empty)
        zero(k, to.tensor);
    if (from.rows == 0 || from.columns == 0 || to.tensor.rows == 0)
        return;
    cudaStream_t stream = vl_cuda_stream(k);
    void *scratch = vl_cuda_state(k)->scratch;
    reach sources = {static_cast<unsigned *>(scratch), static_cast<int *>(scratch) + to.tensor.rows};
    cudaMemsetAsync(scratch, 0xff, reach_bytes, stream); /* the most as unsigned, and -1 as signed */
    reach_kernel<<<unsigned(vl_divide_up(from.rows, THREADS)), THREADS, 0, stream>>>(sources, indices,
                                                                                     int(from.rows));
    dim3 grid(unsigned(from.rows), unsigned(vl_divide_up(from.columns, THREADS * CHUNK)));
    scatter_kernel<<<grid, THREADS, 0, stream>>>(move_rows{to, 0, from, 1, indices, scales}, sources);
    vl_cuda_check(k, "scatter_rows", cudaGetLastError());
}

constexpr int STRIP_CHUNKS = 8, STRIP_LANES = 32;

/* A block sums its share of the rows over a strip of columns, into row blockIdx.y of `sums`. */
template <bool FAST> __global__ void sum_rows_kernel(const vl_accumulator sums, const vl_tensor x)
{
    __shared__ float of_lane[STRIP_LANES][STRIP_CHUNKS][CHUNK];
    int64_t column = (int64_t(blockIdx.x) * STRIP_CHUNKS + threadIdx.x) * CHUNK;
    int count = int(VL_MIN(CHUNK, x.columns - column));
    float values[CHUNK] = {};
    await_earlier_kernels();
#pragma unroll(FAST ? 4 : 1)
    for (int row = blockIdx.y * STRIP_LANES + threadIdx.y; count > 0 && row < int(x.rows);
         row += gridDim.y * STRIP_LANES) {
        chunk<FAST> added = load<FAST>(x, {row, column, count});
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] += added[i];
    }
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        of_lane[threadIdx.y][threadIdx.x][i] = values[i];
    __syncthreads();
    if (threadIdx.y > 0 || count <= 0)
        return;
    for (int lane = 1; lane < STRIP_LANES; lane++)
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] += of_lane[lane][threadIdx.x][i];
    place at = {blockIdx.y, column, count};
    accumulate(sums, at, load_sum<false>(sums, at), values);
}

void sum_shares(const vl_kernels *k, vl_accumulator sums, int64_t shares, vl_tensor x)
{
    dim3 grid(unsigned(vl_divide_up(x.columns, STRIP_CHUNKS * CHUNK)), unsigned(shares));
    auto kernel = all_fast(x) ? sum_rows_kernel<true> : sum_rows_kernel<false>;
    launch_early(k, "sum_rows", kernel, {grid, dim3(STRIP_CHUNKS, STRIP_LANES)}, sums, x);
}

} // namespace

void vl_cuda_add_to_rows(const vl_kernels *k, vl_accumulator sum, int64_t first_row, vl_tensor x, float scale)
{
    each_chunk(k, "add", all_fast(sum.tensor, x), {x.rows, x.columns}, move_rows{sum, first_row, x, scale});
}

void vl_cuda_sum_rows(const vl_kernels *k, vl_accumulator sum, vl_tensor x)
{
    VL_ASSERT(sum.tensor.columns == x.columns);
    if (x.columns == 0)
        return;
    vl_cuda *cuda = vl_cuda_state(k);
    int64_t strips = vl_divide_up(x.columns, STRIP_CHUNKS * CHUNK);
    int64_t shares = VL_MIN(x.rows / (4 * STRIP_LANES), 6 * cuda->processors / strips);
    if (shares > 1) {
        vl_tensor partial = vl_matrix(cuda->scratch, VL_F32, shares, x.columns);
        sum_shares(k, {partial, true}, shares, x);
        x = partial;
    }
    sum_shares(k, sum, 1, x);
}

void vl_cuda_add_rows(vl_kernels *k)
{
    static const vl_gather_kernels gather_kernels = {.gather = gather_rows, .scatter = scatter_rows};
    static const vl_add_kernels add_kernels = {
        .zero = zero, .add = add, .copy = copy, .transpose = transpose, .sum_rows = vl_cuda_sum_rows};
    k->gather = &gather_kernels;
    k->add = &add_kernels;
}
