#include "prep/image/resample/passes.h"

#include <math.h>

static inline uint8_t to_byte(int32_t value)
{
    return (uint8_t)VL_MIN(VL_MAX(value, 0), 255);
}

static void across(const vl_taps *taps, const void *plan, vl_band from, vl_band to)
{
    (void)plan;
    for (size_t row = 0; row < VL_BAND_ROWS; row++)
        for (size_t i = 0; i < (size_t)taps->outputs * 3; i++) {
            const int32_t *weights = taps->weights + i / 3 * (size_t)taps->stride;
            const uint8_t *inputs = from.rows + row * from.stride + (size_t)taps->first[i / 3] * 3 + i % 3;
            int32_t sum = VL_WEIGHT_HALF;
            for (int32_t tap = 0; tap < taps->count; tap++)
                sum += inputs[tap * 3] * weights[tap];
            to.rows[row * to.stride + i] = to_byte(sum >> VL_WEIGHT_BITS);
        }
}

static void down(const vl_taps *taps, int32_t output, const uint8_t *const *rows, size_t size, uint8_t *to)
{
    const int32_t *weights = taps->weights + (size_t)output * (size_t)taps->stride;
    for (size_t i = 0; i < size; i++) {
        int32_t sum = VL_WEIGHT_HALF;
        for (int32_t tap = 0; tap < taps->count; tap++)
            sum += rows[tap][i] * weights[tap];
        to[i] = to_byte(sum >> VL_WEIGHT_BITS);
    }
}

static void across_float(const vl_taps *taps, const void *plan, vl_band from, vl_band to)
{
    (void)plan;
    for (size_t row = 0; row < VL_BAND_ROWS; row++)
        for (size_t i = 0; i < (size_t)taps->outputs * 3; i++) {
            const float *weights = taps->reals + i / 3 * (size_t)taps->stride;
            const float *inputs =
                (const float *)(from.rows + row * from.stride) + (size_t)taps->first[i / 3] * 3 + i % 3;
            float sum = 0;
            for (int32_t tap = 0; tap < taps->count; tap++)
                sum += inputs[tap * 3] * weights[tap];
            to.rows[row * to.stride + i] = to_byte((int32_t)rintf(sum));
        }
}

static void down_float(const vl_taps *taps, int32_t output, const uint8_t *const *rows, size_t size,
                       uint8_t *to)
{
    const float *weights = taps->reals + (size_t)output * (size_t)taps->stride;
    for (size_t i = 0; i < size; i++) {
        float sum = 0;
        for (int32_t tap = 0; tap < taps->count; tap++)
            sum += (float)rows[tap][i] * weights[tap];
        ((float *)to)[i] = sum;
    }
}

const vl_passes vl_plain_passes = {NULL, across, down, across_float, down_float};
