/* What the CUDA table's operations share. Private to kernels/cuda. */
#pragma once

#include <cuda_runtime.h>
#include <math.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

extern "C" {
#include "kernels/common/shapes.h"
}

struct vl_cuda_matmuls;

struct vl_cuda {
    int device;
    int processors; /* streaming multiprocessors */
    int capability; /* 80, 89, 90, ...: the card's, unless the code is for an older one */
    bool deterministic;
    bool launches_early; /* see launch.cuh */
    bool records_graph;
    cudaStream_t streams[VL_STREAMS];
    void *scratch;   /* VL_CUDA_SCRATCH_BYTES, which any one operation may use while it runs */
    unsigned *draws; /* counts the items that a kernel's blocks have taken; each kernel leaves it at 0 */
    vl_cuda_matmuls *matmuls;
    bool warned_of_slow[2]; /* see vl_cuda_warn_if_slow() */
    int failure_state;      /* atomic; see vl_cuda_fail() */
    char failure[256];
};

/* The workspace is the scratch, then what the library's matmuls use, and ends with `draws`. */
enum { VL_CUDA_SCRATCH_BYTES = VL_CUDA_WORKSPACE_BYTES / 3 * 2 };

static inline vl_cuda *vl_cuda_state(const vl_kernels *k)
{
    return static_cast<vl_cuda *>(k->state);
}

static inline cudaStream_t vl_cuda_stream(const vl_kernels *k)
{
    return vl_cuda_state(k)->streams[VL_COMPUTE_STREAM];
}

/* Keeps the first failure, which every later wait returns. Safe from any thread. */
void vl_cuda_fail(const vl_kernels *k, const char *operation, const char *cause);

/* For the kernels without tensor cores, which take what the others decline. Warns of each kind's first large
 * call. */
enum vl_slow_kernel { VL_SLOW_MATMUL, VL_SLOW_ATTENTION };
void vl_cuda_warn_if_slow(const vl_kernels *k, vl_slow_kernel kind, double flops, const char *cause, ...)
    VL_PRINTF(4);

/* After a launch, pass cudaGetLastError(). */
static inline bool vl_cuda_check(const vl_kernels *k, const char *operation, cudaError_t result)
{
    if (result != cudaSuccess)
        vl_cuda_fail(k, operation, cudaGetErrorString(result));
    return result == cudaSuccess;
}

void vl_cuda_attention(const vl_kernels *k, const vl_attention *attention);
void vl_cuda_attention_backward(const vl_kernels *k, const vl_attention *attention,
                                const vl_attention_gradients *gradients);
