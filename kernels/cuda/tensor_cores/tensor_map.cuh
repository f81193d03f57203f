/* The driver's function that describes a tensor to Hopper's copy engine (TMA). */
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

/* Found through the runtime, so that the program starts on a host that has no driver to link against. */
inline PFN_cuTensorMapEncodeTiled_v12000 vl_cuda_map_encoder()
{
    static void *const function = [] {
        void *found = nullptr;
        cudaDriverEntryPointQueryResult result;
#if CUDART_VERSION >= 12050
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault, &result);
#else
        cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault, &result);
#endif
        return found;
    }();
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}
