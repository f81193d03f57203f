/* How kernels reach tensors: in chunks of eight elements of a row. A kernel is compiled twice. The FAST one
 * knows that every chunk is 16 aligned bytes of bf16; the other takes float32, any alignment and short ends.
 */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.cuh"

constexpr int CHUNK = 8, WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

struct place {
    int64_t row, column;
    int count;     /* of elements, up to CHUNK */
    bool streamed; /* known at compile time; store_bits() and load_bits() then let the chunk leave L2 first */
};

template <bool FAST> struct chunk;

/* Stays packed until it is read, so that several loads can be under way at once. */
template <> struct chunk<true> {
    uint4 bits;
    __device__ float operator[](int i) const
    {
        uint32_t pair = i < 2 ? bits.x : i < 4 ? bits.y : i < 6 ? bits.z : bits.w;
        return __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
    }
};

template <> struct chunk<false> {
    float values[CHUNK];
    __device__ float operator[](int i) const
    {
        return values[i];
    }
};

static inline __device__ uint32_t bf16_pair(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* Of two chunks of bf16. The sum is a multiply-add by 1, which sm_80 has too. */
static inline __device__ uint4 sum_of_chunks(uint4 a, uint4 b)
{
    auto sum = [](uint32_t left, uint32_t right) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(left) : "r"(0x3f803f80), "r"(right));
        return left;
    };
    return {sum(a.x, b.x), sum(a.y, b.y), sum(a.z, b.z), sum(a.w, b.w)};
}

static inline __device__ float element(const vl_tensor &x, int64_t row, int64_t column)
{
    int64_t at = row * x.stride + column;
    return x.dtype == VL_F32 ? static_cast<const float *>(x.data)[at]
                             : __uint_as_float(uint32_t(static_cast<const uint16_t *>(x.data)[at]) << 16);
}

/* One wide multiplication: only a single row can be longer than 32 bits count. */
template <typename T> static inline __device__ T *address(const vl_tensor &x, place at)
{
    char *top = reinterpret_cast<char *>(static_cast<T *>(x.data) + at.column);
    return reinterpret_cast<T *>(top + uint64_t(uint32_t(at.row)) * uint32_t(x.stride * sizeof(T)));
}

/* An empty place in a tensor that was left out. */
static inline __device__ place if_present(const vl_tensor &x, place at)
{
    return {at.row, at.column, x.data ? at.count : 0, at.streamed};
}

static inline __device__ bool whole(const void *first, place at)
{
    return at.count == CHUNK && reinterpret_cast<uintptr_t>(first) % 16 == 0;
}

static inline __device__ chunk<false> joined(float4 low, float4 high)
{
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

/* Elements past `at.count` are zero. */
template <bool FAST> static inline __device__ chunk<FAST> load(const vl_tensor &x, place at)
{
    chunk<FAST> result;
    if constexpr (FAST) {
        result.bits = *reinterpret_cast<const uint4 *>(address<uint16_t>(x, at));
    } else if (x.dtype == VL_F32 && whole(address<float>(x, at), at)) {
        const float4 *fours = reinterpret_cast<const float4 *>(address<float>(x, at));
        result = joined(fours[0], fours[1]);
    } else if (x.dtype == VL_BF16 && whole(address<uint16_t>(x, at), at)) {
        chunk<true> packed = load<true>(x, at);
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            result.values[i] = packed[i];
    } else {
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            result.values[i] = i < at.count ? element(x, at.row, at.column + i) : 0;
    }
    return result;
}

/* Nothing, if the count is 0. Without a branch, the compiler can interleave the work on several chunks. */
static inline __device__ void store_bits(const vl_tensor &x, place at, uint4 bits)
{
#define STORE(caching)                                                             \
    asm volatile("{\n"                                                             \
                 ".reg .pred inside;\n"                                            \
                 "setp.gt.s32 inside, %5, 0;\n"                                    \
                 "@inside st.global" caching ".v4.b32 [%0], {%1, %2, %3, %4};\n"   \
                 "}" ::"l"(address<uint16_t>(x, at)),                              \
                 "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(at.count) \
                 : "memory")
    if (at.streamed)
        STORE(".cs");
    else
        STORE("");
#undef STORE
}

/* Likewise: `bits` stay as they are if the count is 0. */
static inline __device__ void load_bits(const vl_tensor &x, place at, uint4 &bits)
{
#define LOAD(caching)                                                            \
    asm volatile("{\n"                                                           \
                 ".reg .pred inside;\n"                                          \
                 "setp.gt.s32 inside, %5, 0;\n"                                  \
                 "@inside ld.global" caching ".v4.b32 {%0, %1, %2, %3}, [%4];\n" \
                 "}"                                                             \
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)        \
                 : "l"(address<uint16_t>(x, at)), "r"(at.count)                  \
                 : "memory")
    if (at.streamed)
        LOAD(".cs");
    else
        LOAD("");
#undef LOAD
}

/* Asks a chunk of bf16 into L2, if it is there. */
static inline __device__ void prefetch(const vl_tensor &x, place at)
{
    asm volatile("{\n"
                 ".reg .pred inside;\n"
                 "setp.gt.s32 inside, %1, 0;\n"
                 "@inside prefetch.global.L2 [%0];\n"
                 "}" ::"l"(address<uint16_t>(x, at)),
                 "r"(if_present(x, at).count));
}

template <bool FAST>
static inline __device__ void store(const vl_tensor &x, place at, const float (&v)[CHUNK])
{
    if (FAST || (x.dtype == VL_BF16 && whole(address<uint16_t>(x, at), at))) {
        store_bits(x, at,
                   make_uint4(bf16_pair(v[0], v[1]), bf16_pair(v[2], v[3]), bf16_pair(v[4], v[5]),
                              bf16_pair(v[6], v[7])));
    } else if (x.dtype == VL_F32 && whole(address<float>(x, at), at)) {
        float4 *fours = reinterpret_cast<float4 *>(address<float>(x, at));
        fours[0] = make_float4(v[0], v[1], v[2], v[3]);
        fours[1] = make_float4(v[4], v[5], v[6], v[7]);
    } else {
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            if (i < at.count && x.dtype == VL_F32)
                address<float>(x, at)[i] = v[i];
            else if (i < at.count)
                address<uint16_t>(x, at)[i] = uint16_t(bf16_pair(v[i], 0));
    }
}

/* What accumulate() adds to. Load it early, beside the other operands. */
template <bool FAST> static inline __device__ chunk<FAST> load_sum(const vl_accumulator &sum, place at)
{
    return sum.empty ? chunk<FAST>{} : load<FAST>(sum.tensor, at);
}

template <bool FAST>
static inline __device__ void accumulate(const vl_accumulator &sum, place at, const chunk<FAST> &before,
                                         float (&values)[CHUNK])
{
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        values[i] += before[i];
    if (sum.rounding_key && sum.tensor.dtype == VL_BF16) {
        uint64_t first = uint64_t(at.row * sum.tensor.columns + at.column);
        if (FAST) /* true already; said so that four elements visibly share each draw */
            first = first / CHUNK * CHUNK;
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = vl_round_stochastically(values[i], vl_rounding_noise(sum.rounding_key, first + i));
    }
    store<FAST>(sum.tensor, at, values);
}

static inline bool rows_aligned(vl_tensor x)
{
    int64_t stride_bytes = x.rows > 1 ? x.stride * int64_t(vl_dtype_size(x.dtype)) : 0;
    return (reinterpret_cast<uintptr_t>(x.data) | uintptr_t(stride_bytes)) % 16 == 0;
}

/* Whether a FAST kernel can take all of these. Those left out do not count. */
template <typename... Tensors> static inline bool all_fast(Tensors... tensors)
{
    VL_ASSERT(((!tensors.data || tensors.dtype == VL_BF16 || tensors.dtype == VL_F32) && ...));
    return ((!tensors.data ||
             (tensors.dtype == VL_BF16 && rows_aligned(tensors) && tensors.columns % CHUNK == 0)) &&
            ...);
}

struct add_up {
    template <typename T> __device__ T operator()(T a, T b) const
    {
        return a + b;
    }
};

struct take_larger {
    __device__ float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }
};

/* Over each run of `lanes` threads, a power of two. The whole warp calls it, and all get their result. */
template <typename T, typename Combine>
static inline __device__ T warp_reduce(T value, Combine combine, int lanes = WARP)
{
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        if (distance < lanes)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* Over a block of whole warps, in a fixed order. All threads call it, and all get the result. */
template <typename T, typename Combine> static inline __device__ T block_reduce(T value, Combine combine)
{
    __shared__ T of_warp[WARP];
    int thread = threadIdx.y * blockDim.x + threadIdx.x, warps = blockDim.x * blockDim.y / WARP;
    value = warp_reduce(value, combine);
    if (thread % WARP == 0)
        of_warp[thread / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < warps; warp++)
        value = combine(value, of_warp[warp]);
    __syncthreads();
    return value;
}

/* The largest magnitude that a thread has written to a tensor. */
struct peak {
    float largest = 0;

    template <bool FAST> __device__ void see(const float (&values)[CHUNK], place at)
    {
        float of_chunk = 0;
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            of_chunk = fmaxf(of_chunk, FAST || i < at.count ? fabsf(values[i]) : 0);
        largest = fmaxf(largest, of_chunk * float(at.count > 0)); /* a product makes no branch */
    }

    /* All threads of the block call it. */
    __device__ void report(float *target) const
    {
        if (target)
            raise(target, block_reduce(largest, take_larger()), threadIdx.x == 0 && threadIdx.y == 0);
    }

    __device__ void report_by_warp(float *target) const
    {
        if (target)
            raise(target, warp_reduce(largest, take_larger()), threadIdx.x % WARP == 0);
    }

  private:
    /* Floats without a sign order as their bits do, and a maximum is the same in any sequence. */
    static __device__ void raise(float *target, float value, bool leader)
    {
        if (leader)
            atomicMax(reinterpret_cast<unsigned *>(target), __float_as_uint(value));
    }
};

static inline void clear_largest(const vl_kernels *k, float *largest)
{
    if (largest)
        vl_cuda_check(k, "FP8 scale", cudaMemsetAsync(largest, 0, sizeof(float), vl_cuda_stream(k)));
}

struct chunk_grid {
    int64_t rows, columns;
    float *largest[2]; /* optional: where the operation's two peaks go */
    bool raises;       /* they already hold peaks, which stand unless these are higher */
};

constexpr int CHUNK_THREADS = 256, MOST_TURNS = 4;

template <bool FAST, typename Operation>
__global__ void __launch_bounds__(CHUNK_THREADS)
    chunk_kernel(const __grid_constant__ Operation operation, const chunk_grid grid, int turns)
{
    unsigned across = unsigned((grid.columns + CHUNK - 1) / CHUNK), total = across * unsigned(grid.rows);
    unsigned index = blockIdx.x * CHUNK_THREADS * turns + threadIdx.x;
    peak peaks[2];
    await_earlier_kernels();
#pragma unroll 1
    for (int turn = 0; turn < turns && index < total; turn++, index += CHUNK_THREADS) {
        place at = {index / across, int64_t(index % across) * CHUNK, CHUNK};
        if (!FAST && grid.columns - at.column < CHUNK)
            at.count = int(grid.columns - at.column);
        operation.template run<FAST>(at, peaks);
    }
    peaks[0].report(grid.largest[0]);
    peaks[1].report(grid.largest[1]);
}

/* Calls `operation.run<FAST>(place, peak *)` once for each chunk of the grid. */
template <bool FAST, typename Operation>
static void each_chunk(const vl_kernels *k, const char *name, chunk_grid grid, const Operation &operation)
{
    for (float *largest : grid.largest)
        clear_largest(k, grid.raises ? nullptr : largest);
    int64_t total = grid.rows * vl_divide_up(grid.columns, CHUNK);
    VL_ASSERT(total <= INT32_MAX);
    /* A thread's turns each wait for memory, so it takes only one until the card is full. */
    int turns = int(VL_MIN(1 + total / (4 * CHUNK_THREADS * vl_cuda_state(k)->processors), MOST_TURNS));
    unsigned blocks = unsigned(vl_divide_up(total, CHUNK_THREADS * turns));
    launch_early(k, name, chunk_kernel<FAST, Operation>, {blocks, CHUNK_THREADS}, operation, grid, turns);
}

template <typename Operation>
static void each_chunk(const vl_kernels *k, const char *name, bool fast, chunk_grid grid,
                       const Operation &operation)
{
    if (fast)
        each_chunk<true>(k, name, grid, operation);
    else
        each_chunk<false>(k, name, grid, operation);
}
