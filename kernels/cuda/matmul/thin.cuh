/* The two gradients of a layer with few inputs, from one reading of its output's gradient. */
#pragma once

#include "kernels/cuda/elements.cuh"

static inline bool vl_cuda_is_thin(const vl_matmul &p, vl_accumulator sum, vl_tensor x, int most_inputs)
{
    VL_ASSERT(x.rows == p.out.rows && sum.tensor.rows == vl_matmul_depth(&p) &&
              sum.tensor.columns == x.columns);
    return !p.transpose_a && !p.transpose_b && !p.bias.data && !p.addend.data && p.a.rows > 0 &&
           p.a.columns > 0 && p.out.columns <= most_inputs && x.columns <= most_inputs && sum.tensor.data &&
           all_fast(p.a, p.b, x);
}

/* matmul_and_gradient(), for up to 16 inputs and for up to 64. Each queues nothing and returns false if the
 * card or the tensors do not suit it; the second also in a deterministic run. */
bool vl_cuda_thin_gradients(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator sum, vl_tensor x);
bool vl_cuda_thin_gradients_sm90(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator sum,
                                 vl_tensor x);
