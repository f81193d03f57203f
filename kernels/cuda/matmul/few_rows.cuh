/* x * W^T for at most 16 rows of x, as in generating a few answers, where reading W is all the work. */
#pragma once

#include "kernels/cuda/operations.cuh"

/* matmul(), or with `gated` the SwiGLU of it alone, into that. Queues nothing and returns false if the
 * tensors do not suit it. */
bool vl_cuda_few_rows(const vl_kernels *k, const vl_matmul *matmul, vl_tensor gated);
