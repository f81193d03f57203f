/* Stands in for the CUDA back end in a build without one. */
#include "kernels/kernels.h"

vl_status vl_cuda_kernels(const vl_kernel_settings *settings, vl_kernels **out, vl_error *err)
{
    (void)settings;
    *out = NULL;
    return vl_fail(err, VL_FAILED,
                   "this build has no CUDA back end; install the CUDA Toolkit and run make again, "
                   "or pass --device cpu");
}

bool vl_cuda_built(void)
{
    return false;
}

int vl_gpu_count(void)
{
    return 0;
}
