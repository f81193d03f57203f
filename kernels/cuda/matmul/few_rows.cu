/* A block takes 16 rows of W, which go straight to registers as the left operand, and its warps share their
 * columns. It asks for them before it waits for the kernel before, so that memory stays busy between kernels.
 */
#include "kernels/cuda/matmul/few_rows.cuh"

#include "kernels/cuda/tensor_cores/fragments.cuh"

using tensor_cores::lane, tensor_cores::mma;

namespace
{

constexpr int WARPS = 8, THREADS = WARPS * WARP, STRIP = 4 * CHUNK, STRIPS = 6, MOST_ROWS = 16, LINE = 64;

/* A block's two eights of W's rows are neighbours, or a gate and its other half. */
struct job {
    vl_matmul matmul;
    vl_tensor gated;

    __device__ int first_output(int eight) const
    {
        return gated.data ? 8 * blockIdx.x + eight * int(gated.columns) : 16 * blockIdx.x + 8 * eight;
    }
};

/* Only into the L2 cache, where a kernel that still writes W would replace it. */
__device__ void prefetch(const job &work)
{
    const vl_tensor &w = work.matmul.b;
    int row = work.first_output(threadIdx.x / 16 / 8) + threadIdx.x / 16 % 8;
    for (int column = threadIdx.x % 16 * LINE; row < w.rows && column < w.columns; column += 16 * LINE)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address<uint16_t>(w, {row, column})));
}

__device__ uint4 piece(const vl_tensor &x, int row, int column)
{
    uint4 bits = {};
    load_bits(x, {row, column, row < int(x.rows) && column < int(x.columns) ? CHUNK : 0}, bits);
    return bits;
}

template <int EIGHTS> __global__ void __launch_bounds__(THREADS, 2) kernel(const __grid_constant__ job work)
{
    __shared__ float of_warp[WARPS][8 * EIGHTS][16];
    const vl_matmul &p = work.matmul;
    int warp = threadIdx.x / WARP, g = lane() / 4, t = lane() % 4;
    prefetch(work);
    await_earlier_kernels();

    float sums[EIGHTS][4] = {};
#pragma unroll 1
    for (int first = warp * STRIPS * STRIP; first < int(p.b.columns); first += WARPS * STRIPS * STRIP) {
        uint4 w[STRIPS][2], x[STRIPS][EIGHTS];
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            int column = first + strip * STRIP + t * CHUNK;
            w[strip][0] = piece(p.b, work.first_output(0) + g, column);
            w[strip][1] = piece(p.b, work.first_output(1) + g, column);
#pragma unroll
            for (int e = 0; e < EIGHTS; e++)
                x[strip][e] = piece(p.a, 8 * e + g, column);
        }
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++) {
            const uint4 &upper = w[strip][0], &lower = w[strip][1];
            const uint32_t early[] = {upper.x, lower.x, upper.y, lower.y},
                           late[] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
            for (int e = 0; e < EIGHTS; e++) {
                mma(sums[e], early, x[strip][e].x, x[strip][e].y);
                mma(sums[e], late, x[strip][e].z, x[strip][e].w);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 4 * EIGHTS; i++)
        of_warp[warp][i / 4 * 8 + 2 * t + i % 2][i / 2 % 2 * 8 + g] = sums[i / 4][i % 4];
    __syncthreads();

    int row = threadIdx.x / 16, index = threadIdx.x % 16, column = work.first_output(index / 8) + index % 8;
    bool inside = row < p.out.rows && column < p.out.columns;
    float value = 0;
    if (inside) {
#pragma unroll
        for (int w = 0; w < WARPS; w++)
            value += of_warp[w][row][index];
        value = (p.scale == 0 ? 1 : p.scale) * value + (p.bias.data ? element(p.bias, 0, column) : 0) +
                (p.addend.data ? element(p.addend, row, column) : 0);
    }
    float other_half = __shfl_down_sync(ALL_LANES, value, 8);
    if (work.gated.data)
        value = vl_activation_at(VL_SILU, value).value * other_half;
    if (inside && (!work.gated.data || index < 8))
        *address<uint16_t>(work.gated.data ? work.gated : p.out, {row, column}) =
            uint16_t(bf16_pair(value, 0));
}

} // namespace

bool vl_cuda_few_rows(const vl_kernels *k, const vl_matmul *matmul, vl_tensor gated)
{
    const vl_matmul &p = *matmul;
    /* It sums in another order than the library, so a row's result would depend on how many share its pack.
     */
    if (vl_cuda_state(k)->deterministic)
        return false;
    if (p.out.rows > MOST_ROWS || p.transpose_a || !p.transpose_b || p.a.dtype != VL_BF16 ||
        p.b.dtype != VL_BF16 || p.out.dtype != VL_BF16 || gated.largest || !all_fast(p.a, p.b, gated))
        return false;
    launch_early(k, "matmul", p.out.rows <= 8 ? kernel<1> : kernel<2>,
                 {unsigned(p.out.rows ? vl_divide_up(p.out.columns, 16) : 0), THREADS}, job{p, gated});
    return true;
}
