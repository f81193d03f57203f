/* The grouped matmuls' engine on Hopper: each four warps make 64 x 256, and a step runs while the next is
 * started. */
#include "kernels/cuda/matmul/grouped.cuh"
#include "kernels/cuda/matmul/steps.cuh"

namespace grouped
{

template <bool TRANSPOSED_A, bool TRANSPOSED_B> struct wgmma_engine {
    using stage_type = stage<TRANSPOSED_A, TRANSPOSED_B>;
    static constexpr int STAGES = 4, AHEAD = 2;
    int warp;
    fragment<TILE_COLUMNS> sum;

    template <int WIDTH, bool TRANSPOSED>
    static __device__ uint64_t descriptor(const lines<WIDTH, TRANSPOSED> &x, int first, int depth)
    {
        return pipeline::descriptor<TRANSPOSED>(
            reinterpret_cast<const pipeline::operand_tile<WIDTH, TRANSPOSED> &>(x), first, depth);
    }

    __device__ void start(const stage_type &from)
    {
        hopper::publish_shared_writes();
        __syncthreads();
        hopper::begin_matmuls(sum);
#pragma unroll
        for (int depth = 0; depth < PANEL; depth += 16)
            pipeline::multiply_add<pipeline::operands<VL_BF16, TRANSPOSED_A, TRANSPOSED_B>>(
                sum, descriptor(from.a, warp / 4 * PANEL, depth), descriptor(from.b, 0, depth), true);
        hopper::commit_matmuls();
    }

    __device__ void finish(const stage_type &)
    {
        hopper::await_matmuls<1>();
    }

    __device__ void end()
    {
        hopper::await_matmuls<0>(sum);
    }

    __device__ const float *sums(int i) const
    {
        return sum.values + i * PANEL / 2;
    }

    __device__ int row(int) const
    {
        return 16 * warp;
    }

    __device__ int column(int i) const
    {
        return i * PANEL;
    }
};

void run_on_hopper(const vl_kernels *k, const job &work)
{
    run<wgmma_engine>(k, work);
}

} // namespace grouped
