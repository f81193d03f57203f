/* FP8, emulated: the same codes as on a GPU, which matmuls widen to float32 again. */
#include "kernels/cpu/operations.h"

typedef struct {
    int mantissa_bits, bias, largest_code;
} format;

enum { SIGN = 0x80, NOT_A_NUMBER = 0x7f, MAGNITUDE_BITS = 0x7fffffff, INFINITE_BITS = 0x7f800000 };

static format format_of(vl_dtype dtype)
{
    VL_ASSERT(vl_is_fp8(dtype));
    return dtype == VL_F8_E4M3 ? (format){3, 7, 0x7e} : (format){2, 15, 0x7b};
}

static float power_of_two(int exponent)
{
    return vl_bits_float((uint32_t)(exponent + 127) << 23);
}

/* They sort as the magnitudes do, with NaN last. Compilers vectorise comparisons of integers more readily. */
static int32_t magnitude_bits(float value)
{
    return (int32_t)(vl_float_bits(value) & MAGNITUDE_BITS);
}

/* To nearest even, and to the largest code from beyond it. */
static inline uint8_t encode(format f, float value)
{
    int32_t bits = magnitude_bits(value), size = VL_MIN(bits, magnitude_bits(65536.0f));
    int exponent = VL_MAX((size >> 23) - 127, 1 - f.bias);
    /* The last place of this float is worth one step, so adding it rounds to whole steps. */
    float carrier = power_of_two(exponent - f.mantissa_bits + 23);
    int steps = magnitude_bits(vl_bits_float((uint32_t)size) + carrier) - magnitude_bits(carrier);
    int code = VL_MIN(((exponent + f.bias - 1) << f.mantissa_bits) + steps, f.largest_code);
    int not_a_number = -(bits > INFINITE_BITS), sign = (int)(vl_float_bits(value) >> 24) & SIGN;
    return (uint8_t)(((code | sign) & ~not_a_number) | (NOT_A_NUMBER & not_a_number));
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
    float values[VL_RUN];
    int32_t largest = magnitude_bits(*x.largest);
    for (vl_cpu_run run = {0}; run.row < x.rows; run.row++)
        for (run.column = 0; run.column < x.columns; run.column += VL_RUN) {
            run.count = (int)VL_MIN(VL_RUN, x.columns - run.column);
            vl_cpu_load(values, x, run);
            for (int i = 0; i < run.count; i++) {
                int32_t size = magnitude_bits(values[i]);
                size &= -(size <= INFINITE_BITS); /* leaves NaN out */
                largest = VL_MAX(size, largest);
            }
        }
    *x.largest = vl_bits_float((uint32_t)largest);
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

/* Square tiles, so that the transposed codes are written in whole cache lines too. */
static void round_strip(const void *context, vl_cpu_run strip)
{
    const rounding_pass *pass = context;
    vl_dtype dtype = pass->out.data ? pass->out.dtype : pass->transposed.dtype;
    format f = format_of(dtype);
    float values[VL_STRIP] = {0}, inverse = 1 / vl_fp8_scale(dtype, pass->largest);
    uint8_t codes[VL_STRIP][VL_STRIP];
    for (int64_t first = 0; first < pass->x.rows; first += VL_STRIP) {
        int rows = (int)VL_MIN(pass->x.rows - first, VL_STRIP);
        for (int row = 0; row < rows; row++) {
            vl_cpu_load(values, pass->x, (vl_cpu_run){first + row, strip.column, strip.count});
            for (int i = 0; i < VL_STRIP; i++)
                codes[row][i] = encode(f, values[i] * inverse);
            if (pass->out.data)
                memcpy(vl_cpu_at(pass->out, first + row, strip.column), codes[row], (size_t)strip.count);
        }
        for (int i = 0; pass->transposed.data && i < strip.count; i++) {
            uint8_t *transposed = vl_cpu_at(pass->transposed, strip.column + i, first);
            for (int row = 0; row < rows; row++)
                transposed[row] = codes[row][i];
        }
    }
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
    vl_cpu_each_strip(k, x.rows, x.columns, round_strip, &(rounding_pass){out, transposed, x, *largest});
    if (transposed.data)
        k->add->zero(k, vl_columns(transposed, x.rows, transposed.columns - x.rows));
}

void vl_cpu_add_fp8(vl_kernels *k)
{
    static const vl_fp8_kernels fp8_kernels = {.round = to_fp8};
    k->fp8 = &fp8_kernels;
    k->has_fp8 = true;
}
