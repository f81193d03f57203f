/* Matmuls through cuBLASLt, and the choice among its algorithms. */
#pragma once

#include "kernels/cuda/operations.cuh"

vl_cuda_matmuls *vl_cuda_create_matmuls(const vl_kernels *k);

/* Queues the matmul, unless the library has no algorithm for it. The operands are both bf16, both float32
 * or both FP8, no size is zero, and a bias has the dtype of `out`. */
bool vl_cuda_library_matmul(const vl_kernels *k, const vl_matmul *matmul);
