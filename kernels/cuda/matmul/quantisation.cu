/* Frozen weights to 4 or 8 bits, and back. */
#include "kernels/cuda/elements.cuh"

extern "C" {
#include "kernels/common/codebook.h"
}

namespace
{

constexpr int THREADS = 256;

/* A warp takes a block. */
__global__ void code_kernel(const __grid_constant__ vl_codebook book, const vl_tensor weights,
                            float *block_scales)
{
    int64_t block = (int64_t(blockIdx.x) * THREADS + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    if (block >= book.blocks)
        return;
    int64_t first = block * book.block_size, end = VL_MIN(first + book.block_size, book.elements);
    auto value = [&](int64_t at) {
        return at < end ? element(weights, at / weights.columns, at % weights.columns) : 0;
    };
    float scale = 0;
    for (int64_t at = first + lane; at < end; at += WARP)
        scale = fmaxf(scale, fabsf(value(at)));
    scale = warp_reduce(scale, take_larger());
    if (lane == 0)
        block_scales[block] = scale;
    for (int64_t at = first + 2 * lane; at < end; at += 2 * WARP) {
        float pair[2] = {value(at), value(at + 1)};
        vl_code_pair(&book, at, pair, at + 1 < end ? 2 : 1, scale);
    }
}

__global__ void mean_kernel(float *mean, const float *block_scales, int64_t blocks)
{
    double total = 0;
    for (int64_t block = threadIdx.x; block < blocks; block += blockDim.x)
        total += block_scales[block];
    total = block_reduce(total, add_up());
    if (threadIdx.x == 0)
        *mean = float(total / double(blocks));
}

__global__ void code_scales_kernel(const __grid_constant__ vl_codebook book, const float *block_scales)
{
    int64_t group = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (group < book.groups)
        vl_code_scales(&book, group, block_scales);
}

void quantise(const vl_kernels *k, const vl_quantised *out, vl_tensor weights)
{
    VL_ASSERT(weights.rows == out->rows && weights.columns == out->columns);
    vl_codebook book;
    vl_codebook_of(out, &book);
    if (book.blocks == 0)
        return;
    if (book.groups && book.blocks * sizeof(float) > VL_CUDA_SCRATCH_BYTES)
        return vl_cuda_fail(k, "quantise", "a tensor is too large for double quantisation");
    cudaStream_t stream = vl_cuda_stream(k);
    float *block_scales = book.groups ? static_cast<float *>(vl_cuda_state(k)->scratch) : book.scales;
    code_kernel<<<unsigned(vl_divide_up(book.blocks * WARP, THREADS)), THREADS, 0, stream>>>(book, weights,
                                                                                             block_scales);
    if (book.groups) {
        mean_kernel<<<1, 1024, 0, stream>>>(book.mean_scale, block_scales, book.blocks);
        code_scales_kernel<<<unsigned(vl_divide_up(book.groups, WARP)), WARP, 0, stream>>>(book,
                                                                                           block_scales);
    }
    vl_cuda_check(k, "quantise", cudaGetLastError());
}

struct decode {
    vl_codebook book;
    vl_tensor out;
    vl_submatrix part;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        int64_t first = part.first + at.row * part.stride + at.column;
        float values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = i < at.count ? vl_decode(&book, first + i) : 0;
        store<FAST>(out, at, values);
    }
};

/* Whole chunks, none of which crosses a block's edge. The 4-bit levels lie in shared memory, which serves
 * each lane another at once. */
constexpr int CHUNKS_AT_ONCE = 4;

template <bool BYTES>
__global__ void __launch_bounds__(THREADS)
    decode_kernel(const __grid_constant__ vl_codebook book, const vl_tensor out, const vl_submatrix part)
{
    __shared__ float levels[VL_LEVELS];
    if (threadIdx.x < VL_LEVELS)
        levels[threadIdx.x] = book.levels[threadIdx.x];
    unsigned across = unsigned(out.columns / CHUNK), total = unsigned(out.rows) * across;
    unsigned in_block = unsigned(BYTES ? book.block_size : VL_FOUR_BIT_BLOCK) / CHUNK;
    unsigned first = blockIdx.x * THREADS * CHUNKS_AT_ONCE + threadIdx.x;
    uint2 codes[CHUNKS_AT_ONCE];
    float scales[CHUNKS_AT_ONCE];
#pragma unroll
    for (int c = 0; c < CHUNKS_AT_ONCE; c++) {
        unsigned index = min(first + c * THREADS, total - 1);
        unsigned source =
            unsigned(part.first / CHUNK) + index / across * unsigned(part.stride / CHUNK) + index % across;
        codes[c] = BYTES ? reinterpret_cast<const uint2 *>(book.codes)[source]
                         : make_uint2(reinterpret_cast<const unsigned *>(book.codes)[source], 0);
        scales[c] = vl_block_scale(&book, source / in_block);
    }
    __syncthreads();
#pragma unroll
    for (int c = 0; c < CHUNKS_AT_ONCE; c++) {
        unsigned index = first + c * THREADS;
        float values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] =
                BYTES ? vl_decode_byte(uint8_t((i < 4 ? codes[c].x : codes[c].y) >> i % 4 * 8), scales[c])
                      : levels[codes[c].x >> 4 * (i ^ 1) & 15] * scales[c];
        if (index < total)
            store<true>(out, {index / across, index % across * CHUNK, CHUNK}, values);
    }
}

void dequantise(const vl_kernels *k, vl_tensor out, const vl_quantised *weights, vl_submatrix part)
{
    vl_codebook book;
    vl_codebook_of(weights, &book);
    VL_ASSERT(vl_submatrix_fits(&book, part, out));
    int64_t elements = out.rows * out.columns;
    if (!all_fast(out) || (part.first | part.stride | book.block_size) % CHUNK != 0 || elements == 0)
        return each_chunk<false>(k, "dequantise", {out.rows, out.columns}, decode{book, out, part});
    unsigned blocks = unsigned(vl_divide_up(elements, THREADS * CHUNKS_AT_ONCE * CHUNK));
    auto kernel = book.kind == VL_INT8 ? decode_kernel<true> : decode_kernel<false>;
    kernel<<<blocks, THREADS, 0, vl_cuda_stream(k)>>>(book, out, part);
    vl_cuda_check(k, "dequantise", cudaGetLastError());
}

} // namespace

void vl_cuda_add_quantisation(vl_kernels *k)
{
    static const vl_quantise_kernels quantise_kernels = {.quantise = quantise, .dequantise = dequantise};
    k->quantise = &quantise_kernels;
}
