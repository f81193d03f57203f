/* Launches that overlap the kernel before. From Hopper on, a kernel's blocks may take their places while that
 * one's last blocks still run, which hides the microseconds between the two. */
#pragma once

#include "kernels/cuda/state.cuh"

/* Every thread of such a kernel calls this before it touches device memory, or returns. Attention's
 * round_sums() alone may not, and relies on the order here: the next kernel starts only after the wait. */
static inline __device__ void await_earlier_kernels()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct launch_shape {
    dim3 grid, block;
    int shared_bytes;
};

/* Only for a kernel that calls await_earlier_kernels(). An empty grid queues nothing. */
template <typename... Parameters, typename... Arguments>
static void launch_early(const vl_kernels *k, const char *name, void (*kernel)(Parameters...),
                         launch_shape shape, const Arguments &...arguments)
{
    if (shape.grid.x == 0 || shape.grid.y == 0)
        return;
    if (shape.shared_bytes > 0)
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes);
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {shape.grid,        shape.block, size_t(shape.shared_bytes),
                                 vl_cuda_stream(k), &early,      vl_cuda_state(k)->launches_early ? 1u : 0u};
    cudaLaunchKernelEx(&config, kernel, arguments...);
    vl_cuda_check(k, name, cudaGetLastError());
}
