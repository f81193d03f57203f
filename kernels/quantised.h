/* A frozen matrix in 4 or 8 bits, with the values that bitsandbytes gives it. Blocks and the mean of the
 * scales run over the whole matrix, so quantise each tensor of a model file alone, without padding. */
#pragma once

#include "kernels/tensor.h"

typedef enum { VL_NF4, VL_FP4, VL_INT8 } vl_quantisation;

typedef struct {
    vl_quantisation kind;
    bool nested; /* double quantisation: a 4-bit matrix's scales take 8 bits each */
    int64_t rows, columns;
    void *data; /* vl_quantised_bytes() on the device, from a multiple of 16 */
} vl_quantised;

int64_t vl_quantised_bytes(const vl_quantised *matrix); /* a multiple of 256; `data` is not looked at */
