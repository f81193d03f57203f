/* The parts of the CUDA table. Private to kernels/cuda. */
#pragma once

#include "kernels/cuda/state.cuh"

/* Each fills in its part of the table. */
void vl_cuda_add_matmuls(vl_kernels *k);
void vl_cuda_add_dropped_matmuls(vl_kernels *k);
void vl_cuda_add_prefix_attention(vl_kernels *k);
void vl_cuda_add_norms(vl_kernels *k);
void vl_cuda_add_layers(vl_kernels *k);
void vl_cuda_add_rows(vl_kernels *k);
void vl_cuda_add_training(vl_kernels *k);
void vl_cuda_add_fp8(vl_kernels *k);
void vl_cuda_add_quantisation(vl_kernels *k);
void vl_cuda_add_kv_cache(vl_kernels *k);
void vl_cuda_add_sampling(vl_kernels *k);
void vl_cuda_add_routing(vl_kernels *k);
void vl_cuda_add_gates(vl_kernels *k);
void vl_cuda_add_convolution(vl_kernels *k);
void vl_cuda_add_delta_rule(vl_kernels *k);
void vl_cuda_add_grouped_matmuls(vl_kernels *k);

/* What the code that this card runs was compiled for, which may be older than the card: 80, 86, 90, ... */
int vl_cuda_code_capability(const vl_kernels *k);

void vl_cuda_destroy_matmuls(vl_cuda_matmuls *matmuls);

/* Adds x to the rows of `sum` from `first_row` on, rounding each element by its place in the whole. */
void vl_cuda_add_to_rows(const vl_kernels *k, vl_accumulator sum, int64_t first_row, vl_tensor x,
                         float scale);

/* Uses only the lower half of the scratch, so x may lie in the upper. */
void vl_cuda_sum_rows(const vl_kernels *k, vl_accumulator sum, vl_tensor x);

static inline void *vl_cuda_upper_scratch(const vl_kernels *k)
{
    return static_cast<char *>(vl_cuda_state(k)->scratch) + VL_CUDA_SCRATCH_BYTES / 2;
}
