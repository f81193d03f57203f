/* Rounding a matmul's operands to FP8. A thread takes 8 x 8 elements, and transposes them in registers. */
#include "kernels/cuda/elements.cuh"

namespace
{

constexpr int FIRST_FP8_CAPABILITY = 89;
constexpr int TILE_CHUNKS = 8, TILE_LANES = 32; /* threads across and down a block */

struct measure {
    vl_tensor x;

    template <bool FAST> __device__ void run(place at, peak *peaks) const
    {
        chunk<FAST> values = load<FAST>(x, at);
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            peaks[0].largest = fmaxf(peaks[0].largest, fabsf(values[i]));
    }
};

__device__ uint32_t two_codes([[maybe_unused]] vl_dtype dtype, [[maybe_unused]] float low,
                              [[maybe_unused]] float high)
{
    uint16_t codes = 0;
#if __CUDA_ARCH__ >= 890
    if (dtype == VL_F8_E4M3)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    else
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
#endif
    return codes;
}

template <bool FAST>
__device__ uint32_t four_codes(vl_dtype dtype, const chunk<FAST> &values, int first, float inverse)
{
    return two_codes(dtype, values[first] * inverse, values[first + 1] * inverse) |
           two_codes(dtype, values[first + 2] * inverse, values[first + 3] * inverse) << 16;
}

/* Byte `which` of each of four words. */
__device__ uint32_t bytes_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int which)
{
    int pair = which | (4 + which) << 4;
    return __byte_perm(__byte_perm(a, b, pair), __byte_perm(c, d, pair), 0x5410);
}

template <bool FAST>
__device__ void store_codes(const vl_tensor &out, int64_t row, int64_t column, uint2 codes)
{
    if (!out.data || row >= out.rows || column >= out.columns)
        return;
    uint8_t *first = address<uint8_t>(out, {row, column});
    if (FAST) {
        *reinterpret_cast<uint2 *>(first) = codes;
    } else {
#pragma unroll 1
        for (int i = 0; i < CHUNK && column + i < out.columns; i++)
            first[i] = uint8_t((i < 4 ? codes.x : codes.y) >> i % 4 * 8);
    }
}

struct rounding_pass {
    vl_tensor out, transposed, x;
    vl_dtype dtype;
    float *largest;
};

template <bool FAST>
__global__ void __launch_bounds__(TILE_CHUNKS *TILE_LANES) rounding_kernel(const rounding_pass pass)
{
    await_earlier_kernels();
    const vl_tensor &x = pass.x;
    int64_t column = (int64_t(blockIdx.x) * TILE_CHUNKS + threadIdx.x) * CHUNK;
    int64_t row = (int64_t(blockIdx.y) * TILE_LANES + threadIdx.y) * CHUNK;
    float largest = *x.largest, inverse = 1 / vl_fp8_scale(pass.dtype, largest);
    if (row == 0 && column == 0 && pass.largest != x.largest)
        *pass.largest = largest;
    if (column >= x.columns)
        return;
    chunk<FAST> values[CHUNK];
#pragma unroll(FAST ? CHUNK : 1)
    for (int i = 0; i < CHUNK; i++)
        values[i] = row + i < x.rows
                        ? load<FAST>(x, {row + i, column, int(VL_MIN(CHUNK, x.columns - column))})
                        : chunk<FAST>{};
    uint32_t codes[2][CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        codes[0][i] = four_codes(pass.dtype, values[i], 0, inverse);
        codes[1][i] = four_codes(pass.dtype, values[i], 4, inverse);
        store_codes<FAST>(pass.out, row + i, column, make_uint2(codes[0][i], codes[1][i]));
    }
    if (!pass.transposed.data)
        return;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        const uint32_t(&c)[CHUNK] = codes[i / 4];
        store_codes<FAST>(
            pass.transposed, column + i, row,
            make_uint2(bytes_of(c[0], c[1], c[2], c[3], i % 4), bytes_of(c[4], c[5], c[6], c[7], i % 4)));
    }
}

bool codes_fast(vl_tensor codes)
{
    return !codes.data ||
           (reinterpret_cast<intptr_t>(codes.data) | codes.stride | codes.columns) % CHUNK == 0;
}

void to_fp8(const vl_kernels *k, vl_tensor out, vl_tensor transposed, vl_tensor x)
{
    vl_tensor target = vl_fp8_target(out, transposed, x);
    if (!k->has_fp8)
        return vl_cuda_fail(k, "to_fp8", "this card, or this build's code for it, has no FP8");
    if (!x.largest) {
        x.largest = target.largest;
        each_chunk(k, "to_fp8", all_fast(x), {x.rows, x.columns, {x.largest}}, measure{x});
    }
    int64_t rows = transposed.data ? transposed.columns : x.rows;
    dim3 grid(unsigned(vl_divide_up(VL_MAX(x.columns, 1), TILE_CHUNKS * CHUNK)),
              unsigned(vl_divide_up(VL_MAX(rows, 1), TILE_LANES * CHUNK)));
    auto kernel = all_fast(x) && codes_fast(out) && codes_fast(transposed) ? rounding_kernel<true>
                                                                           : rounding_kernel<false>;
    launch_early(k, "to_fp8", kernel, {grid, dim3(TILE_CHUNKS, TILE_LANES)},
                 rounding_pass{out, transposed, x, target.dtype, target.largest});
}

} // namespace

void vl_cuda_add_fp8(vl_kernels *k)
{
    k->has_fp8 = vl_cuda_code_capability(k) >= FIRST_FP8_CAPABILITY;
    static const vl_fp8_kernels fp8_kernels = {.round = to_fp8};
    k->fp8 = &fp8_kernels;
}
