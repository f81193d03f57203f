/* Our own matmuls for Hopper, which fuse what cuBLASLt does not. Each takes the arguments of the table's
 * operation, and queues nothing and returns false if the card or the tensors do not suit it. */
#pragma once

#include "kernels/cuda/operations.cuh"

bool vl_cuda_fused_activate(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind,
                            vl_tensor activated, bool keep);
bool vl_cuda_fused_activate_backward(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind,
                                     vl_tensor inner, vl_tensor activated);
/* For a bf16 sum. The matmul is rounded to nearest before it is added. Not for FP8, whose sums over tokens
 * must be promoted to float32 as they go. */
bool vl_cuda_fused_accumulate(const vl_kernels *k, vl_accumulator sum, const vl_matmul *matmul);
/* For a vl_gradient_matmul() into float32. The rows of its `a` are also added to `bias`, which is optional.
 */
bool vl_cuda_fused_gradients(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator bias);
bool vl_cuda_fused_rotary(const vl_kernels *k, const vl_matmul *matmul, vl_tensor angles, int64_t columns);
