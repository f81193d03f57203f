/* Hopper's asynchronous matmuls, in which a group of four warps makes 64 rows. A series goes between
 * begin_matmuls() and commit_matmuls(), and its registers are not touched until await_matmuls(). */
#pragma once

#include "kernels/cuda/tensor_cores/fragments.cuh"

namespace hopper
{

using namespace tensor_cores;

/* 16 steps of a matmul's inner dimension, in shared memory. They run along a row, or if TRANSPOSED, down
 * the rows. */
template <bool TRANSPOSED> struct shared_operand {
    uint64_t descriptor;
};

/* These keep the compiler from moving work on registers across a fence or a wait. */
template <int COLUMNS> __device__ void pin(fragment<COLUMNS> &x)
{
#pragma unroll
    for (int i = 0; i < x.SIZE; i++)
        asm volatile("" : "+f"(x.values[i])::"memory");
}

template <int COLUMNS> __device__ void pin(operand<COLUMNS> &x)
{
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i++)
        asm volatile("" : "+r"(x.pairs[i])::"memory");
}

/* Takes the registers that were written since the last series, and that this one reads. */
template <typename... Registers> __device__ void begin_matmuls(Registers &...inputs)
{
    (pin(inputs), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_matmuls()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all but the latest PENDING series. */
template <int PENDING, typename... Registers> __device__ void await_matmuls(Registers &...results)
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(results), ...);
}

/* The instruction names each of its registers. */
#define VALUES_4(i) \
    "+f"(sum.values[i]), "+f"(sum.values[i + 1]), "+f"(sum.values[i + 2]), "+f"(sum.values[i + 3])
#define VALUES_8(i) VALUES_4(i), VALUES_4(i + 4)
#define VALUES_32 VALUES_8(0), VALUES_8(8), VALUES_8(16), VALUES_8(24)
#define VALUES_40 VALUES_32, VALUES_8(32)
#define VALUES_56 VALUES_40, VALUES_8(40), VALUES_8(48)
#define VALUES_64 VALUES_56, VALUES_8(56)
#define VALUES_128                                                                                  \
    VALUES_64, VALUES_8(64), VALUES_8(72), VALUES_8(80), VALUES_8(88), VALUES_8(96), VALUES_8(104), \
        VALUES_8(112), VALUES_8(120)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_56 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_64 NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128                                                                                  \
    NAMES_64                                                                                       \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA(columns, count, other_names, ...)                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" NAMES_##count \
                 "}, " other_names                                                                \
                 : VALUES_##count                                                                 \
                 : __VA_ARGS__)

/* sum = a * b, or with ADD, sum += a * b */
template <bool ADD, int COLUMNS, bool TRANSPOSED_A, bool TRANSPOSED_B>
__device__ void wgmma(fragment<COLUMNS> &sum, shared_operand<TRANSPOSED_A> a, shared_operand<TRANSPOSED_B> b)
{
#define INPUTS "l"(a.descriptor), "l"(b.descriptor), "n"(+ADD), "n"(+TRANSPOSED_A), "n"(+TRANSPOSED_B)
    static_assert(COLUMNS == 64 || COLUMNS == 80 || COLUMNS == 112 || COLUMNS == 128);
    if constexpr (COLUMNS == 64)
        WGMMA(64, 32, "%32, %33, %34, 1, 1, %35, %36;", INPUTS);
    if constexpr (COLUMNS == 80)
        WGMMA(80, 40, "%40, %41, %42, 1, 1, %43, %44;", INPUTS);
    if constexpr (COLUMNS == 112)
        WGMMA(112, 56, "%56, %57, %58, 1, 1, %59, %60;", INPUTS);
    if constexpr (COLUMNS == 128)
        WGMMA(128, 64, "%64, %65, %66, 1, 1, %67, %68;", INPUTS);
#undef INPUTS
}

/* The same, with four pairs of an operand in registers. */
template <bool ADD, int COLUMNS, bool TRANSPOSED_B>
__device__ void wgmma(fragment<COLUMNS> &sum, const uint32_t *a, shared_operand<TRANSPOSED_B> b)
{
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor), "n"(+ADD), "n"(+TRANSPOSED_B)
    static_assert(COLUMNS == 64 || COLUMNS == 80 || COLUMNS == 128 || COLUMNS == 256);
    if constexpr (COLUMNS == 256)
        WGMMA(256, 128, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134;", INPUTS);
    if constexpr (COLUMNS == 64)
        WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;", INPUTS);
    if constexpr (COLUMNS == 80)
        WGMMA(80, 40, "{%40, %41, %42, %43}, %44, %45, 1, 1, %46;", INPUTS);
    if constexpr (COLUMNS == 128)
        WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;", INPUTS);
#undef INPUTS
}

/* Commits one series over an inner dimension of DEPTH. `a` and `b` give the operands at each 16 of it. */
template <bool ADD, int DEPTH, int COLUMNS, typename Left, typename Right>
__device__ void start_matmul(fragment<COLUMNS> &sum, const Left &a, const Right &b)
{
    wgmma<ADD>(sum, a.at(0), b.at(0));
#pragma unroll
    for (int depth = 16; depth < DEPTH; depth += 16)
        wgmma<true>(sum, a.at(depth), b.at(depth));
    commit_matmuls();
}

} // namespace hopper
