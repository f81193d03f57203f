#include "shared/base/dtype.h"

#include "shared/base/memory.h"

#include <math.h>
#include <string.h>

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {
    [VL_F32] = {"F32", 4},         [VL_BF16] = {"BF16", 2},       [VL_F16] = {"F16", 2},
    [VL_F8_E4M3] = {"F8_E4M3", 1}, [VL_F8_E5M2] = {"F8_E5M2", 1}, [VL_I64] = {"I64", 8},
    [VL_I32] = {"I32", 4},         [VL_I8] = {"I8", 1},           [VL_U8] = {"U8", 1},
};

size_t vl_dtype_size(vl_dtype dtype)
{
    return dtypes[dtype].size;
}

const char *vl_dtype_name(vl_dtype dtype)
{
    return dtypes[dtype].name;
}

typedef union {
    float value;
    uint32_t bits;
} float_bits;

static float from_bf16(uint16_t half)
{
    return (float_bits){.bits = (uint32_t)half << 16}.value;
}

static uint16_t to_bf16(float value)
{
    uint32_t bits = (float_bits){value}.bits;
    return isnan(value) ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static float from_f16(uint16_t half)
{
    uint32_t magnitude = (uint32_t)(half & 0x7fff) << 13;
    float value = (half & 0x7c00) == 0x7c00 ? (float_bits){.bits = magnitude | 0x7f800000}.value
                                            : (float_bits){.bits = magnitude}.value * 0x1p112f;
    return half & 0x8000 ? -value : value;
}

static uint16_t to_f16(float value)
{
    uint32_t sign = signbit(value) ? 0x8000 : 0;
    float size = fabsf(value);
    if (isnan(value))
        return 0x7e00;
    if (size >= 65520.0f)
        return (uint16_t)(sign | 0x7c00);
    if (size < 0x1p-14f)
        return (uint16_t)(sign | (uint32_t)rintf(size * 0x1p24f));
    uint32_t bits = (float_bits){size}.bits - (112u << 23);
    return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

enum { CHUNK = 1024 };

/* Tensors in files need not be aligned, so both directions copy through aligned chunks. */
static void widen(float *to, const void *from, vl_dtype dtype, size_t count)
{
    uint16_t halves[CHUNK];
    memcpy(dtype == VL_F32 ? (void *)to : halves, from, count * vl_dtype_size(dtype));
    if (dtype == VL_BF16)
        for (size_t i = 0; i < count; i++)
            to[i] = from_bf16(halves[i]);
    else if (dtype == VL_F16)
        for (size_t i = 0; i < count; i++)
            to[i] = from_f16(halves[i]);
}

static void narrow(void *to, vl_dtype dtype, const float *from, size_t count)
{
    uint16_t halves[CHUNK];
    if (dtype == VL_BF16)
        for (size_t i = 0; i < count; i++)
            halves[i] = to_bf16(from[i]);
    else if (dtype == VL_F16)
        for (size_t i = 0; i < count; i++)
            halves[i] = to_f16(from[i]);
    memcpy(to, dtype == VL_F32 ? (const void *)from : halves, count * vl_dtype_size(dtype));
}

void vl_convert(void *to, vl_dtype to_dtype, const void *from, vl_dtype from_dtype, size_t count)
{
    if (to_dtype == from_dtype) {
        memcpy(to, from, count * vl_dtype_size(to_dtype));
        return;
    }
    VL_ASSERT(to_dtype <= VL_F16 && from_dtype <= VL_F16);
    for (size_t done = 0; done < count; done += CHUNK) {
        float values[CHUNK];
        size_t size = VL_MIN(CHUNK, count - done);
        widen(values, (const char *)from + done * vl_dtype_size(from_dtype), from_dtype, size);
        narrow((char *)to + done * vl_dtype_size(to_dtype), to_dtype, values, size);
    }
}
