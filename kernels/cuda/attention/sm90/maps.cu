#include "kernels/cuda/attention/sm90/tiles.cuh"

#include "kernels/cuda/tensor_cores/tensor_map.cuh"

namespace attention::sm90
{

CUtensorMap map_heads(const vl_kernels *k, const vl_tensor &x, int heads, int head_size, int rows,
                      int columns)
{
    auto encode = vl_cuda_map_encoder();
    const cuuint64_t row_bytes = x.stride * sizeof(bf16), unbounded = 0x7fff0000;
    const cuuint64_t backward_row_bytes = (1ull << 35) - row_bytes; /* FAR times this is -FAR rows */
    const cuuint64_t sizes[] = {(cuuint64_t)head_size, (cuuint64_t)heads, FAR, unbounded, unbounded};
    const cuuint64_t strides[] = {head_size * sizeof(bf16), row_bytes, row_bytes, backward_row_bytes};
    const cuuint32_t box[] = {(cuuint32_t)columns, 1, (cuuint32_t)rows, 1, 1}, steps[] = {1, 1, 1, 1, 1};
    CUtensorMapSwizzle swizzle = columns == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
    CUtensorMap map = {};
    if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 5, x.data, sizes, strides, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
        vl_cuda_fail(k, "attention", "the driver refused a tensor map; set VLTUNE_ATTENTION=sm80");
    return map;
}

} // namespace attention::sm90
