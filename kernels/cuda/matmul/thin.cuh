/* The two gradients of a layer with at most 16 inputs, from one reading of its output's gradient. */
#pragma once

#include "kernels/cuda/operations.cuh"

/* matmul_and_gradient(). Queues nothing and returns false if the tensors do not suit it. */
bool vl_cuda_thin_gradients(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator sum, vl_tensor x);
