/* FP8, emulated: the same codes as on a GPU, which matmuls widen to float32 again. */
#include "kernels/cpu/operations.h"

typedef struct {
    int mantissa_bits, bias, largest_code;
} format;

enum { SIGN = 0x80, NOT_A_NUMBER = 0x7f };

static format format_of(vl_dtype dtype)
{
    VL_ASSERT(vl_is_fp8(dtype));
    return dtype == VL_F8_E4M3 ? (format){3, 7, 0x7e} : (format){2, 15, 0x7b};
}

static float power_of_two(int exponent)
{
    return vl_bits_float((uint32_t)(exponent + 127) << 23);
}

/* To nearest even, and to the largest code from beyond it. */
static uint8_t encode(format f, float value)
{
    if (isnan(value))
        return NOT_A_NUMBER;
    float size = VL_MIN(fabsf(value), 65536.0f);
    int exponent = VL_MAX((int)(vl_float_bits(size) >> 23) - 127, 1 - f.bias);
    int steps = (int)rintf(size * power_of_two(f.mantissa_bits - exponent));
    int code = ((exponent + f.bias - 1) << f.mantissa_bits) + steps;
    return (uint8_t)(VL_MIN(code, f.largest_code) | (signbit(value) ? SIGN : 0));
}

static float decode(format f, uint8_t code)
{
    int size = code & ~SIGN, exponent = VL_MAX(size >> f.mantissa_bits, 1);
    if (size > f.largest_code)
        return NAN;
    int steps = size - ((exponent - 1) << f.mantissa_bits);
    return (float)(code & SIGN ? -steps : steps) * power_of_two(exponent - f.bias - f.mantissa_bits);
}

void vl_cpu_from_fp8(float *values, vl_tensor x, vl_cpu_run run)
{
    const uint8_t *codes = vl_cpu_at(x, run.row, run.column);
    format f = format_of(x.dtype);
    float scale = vl_fp8_scale(x.dtype, *x.largest);
    for (int i = 0; i < run.count; i++)
        values[i] = decode(f, codes[i]) * scale;
}

void vl_cpu_raise_largest(vl_tensor x)
{
    if (!x.largest)
        return;
    float values[VL_RUN], largest = *x.largest;
    for (vl_cpu_run run = {0}; run.row < x.rows; run.row++)
        for (run.column = 0; run.column < x.columns; run.column += VL_RUN) {
            run.count = (int)VL_MIN(VL_RUN, x.columns - run.column);
            vl_cpu_load(values, x, run);
            for (int i = 0; i < run.count; i++)
                largest = VL_MAX(fabsf(values[i]), largest);
        }
    *x.largest = largest;
}

void vl_cpu_note_largest(vl_tensor x)
{
    if (x.largest)
        *x.largest = 0;
    vl_cpu_raise_largest(x);
}

typedef struct {
    vl_tensor out, transposed, x;
    float largest;
} rounding_pass;

static void round_run(const void *context, vl_cpu_run run)
{
    const rounding_pass *pass = context;
    vl_dtype dtype = pass->out.data ? pass->out.dtype : pass->transposed.dtype;
    format f = format_of(dtype);
    float values[VL_RUN], inverse = 1 / vl_fp8_scale(dtype, pass->largest);
    uint8_t codes[VL_RUN], *transposed = pass->transposed.data;
    vl_cpu_load(values, pass->x, run);
    for (int i = 0; i < run.count; i++)
        codes[i] = encode(f, values[i] * inverse);
    if (pass->out.data)
        memcpy(vl_cpu_at(pass->out, run.row, run.column), codes, (size_t)run.count);
    for (int i = 0; transposed && i < run.count; i++)
        transposed[(run.column + i) * pass->transposed.stride + run.row] = codes[i];
}

static void to_fp8(const vl_kernels *k, vl_tensor out, vl_tensor transposed, vl_tensor x)
{
    float *largest = vl_fp8_target(out, transposed, x).largest;
    /* As the reference, this table checks what a GPU trusts: a stale scale would only blur the gradient. */
    float found = 0, *given = x.largest;
    x.largest = &found;
    vl_cpu_raise_largest(x);
    VL_ASSERT(!given || !(*given < 0.99f * found || *given > 1.01f * found));
    *largest = given ? *given : found;
    vl_cpu_each_run(k, x, round_run, &(rounding_pass){out, transposed, x, *largest});
    if (transposed.data)
        k->add->zero(k, vl_columns(transposed, x.rows, transposed.columns - x.rows));
}

void vl_cpu_add_fp8(vl_kernels *k)
{
    static const vl_fp8_kernels fp8_kernels = {.round = to_fp8};
    k->fp8 = &fp8_kernels;
    k->has_fp8 = true;
}
