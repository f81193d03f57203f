/* Element types, in files and in device memory, and their conversion on the host. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum { VL_F32, VL_BF16, VL_F16, VL_F8_E4M3, VL_F8_E5M2, VL_I64, VL_I32, VL_I8, VL_U8 } vl_dtype;

size_t vl_dtype_size(vl_dtype dtype);
const char *vl_dtype_name(vl_dtype dtype); /* as safetensors spells it */

/* Between VL_F32, VL_BF16 and VL_F16, rounding to nearest even, or between equal types. */
void vl_convert(void *to, vl_dtype to_dtype, const void *from, vl_dtype from_dtype, size_t count);
