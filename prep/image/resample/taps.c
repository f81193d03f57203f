#include "prep/image/resample/passes.h"

#include <math.h>
#include <stdlib.h>

/* The order of operations in this file decides the last bit of a weight, and so a byte now and then. */

static double bicubic(double x)
{
    x = fabs(x);
    if (x < 1)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static double sinc(double x)
{
    return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI);
}

static double lanczos(double x)
{
    return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
}

typedef struct {
    vl_filter filter;
    int32_t inputs;
    double scale, stretch, reach;
} axis;

typedef struct {
    double centre;
    int32_t first, count;
} window;

/* torchvision holds the scale and the centres in float32, which moves them by a noticeable 1e-4. */
static double as_held(vl_filter filter, double value)
{
    return filter == VL_FILTER_BICUBIC_FLOAT ? (double)(float)value : value;
}

static inline window find_window(const axis *along, int32_t output)
{
    double centre = as_held(along->filter, (output + 0.5) * along->scale);
    int32_t first = (int32_t)VL_MAX(centre - along->reach + 0.5, 0);
    int32_t end = (int32_t)VL_MIN(centre + along->reach + 0.5, along->inputs);
    return (window){centre, first, end - first};
}

static void weigh(const axis *along, window span, double *weights)
{
    double total = 0, step = 1 / along->stretch;
    for (int32_t i = 0; i < span.count; i++) {
        double distance = (span.first + i - span.centre + 0.5) * step;
        weights[i] = along->filter == VL_FILTER_LANCZOS ? lanczos(distance) : bicubic(distance);
        total += weights[i];
    }
    for (int32_t i = 0; i < span.count && total != 0; i++)
        weights[i] /= total;
}

/* The taps come by value, since a store of a byte could alias their pointers. */
static inline void store_fixed(vl_taps taps, size_t at, double real)
{
    int32_t weight = (int32_t)(real * (1 << VL_WEIGHT_BITS) + copysign(0.5, real));
    taps.weights[at] = weight;
    taps.pairs[at / 2].low[at % 2] = (int16_t)weight;
    int8_t *high = taps.pairs[at / 2].high_twice + at % 2;
    high[0] = high[2] = (int8_t)((weight - (int16_t)weight) / 65536);
#pragma GCC unroll 3
    for (int digit = 0; digit < 3; digit++) {
        taps.quads[at / 4].digits[digit][at % 4] = (int8_t)weight;
        weight = (weight - (int8_t)weight) / 256;
    }
}

static void allocate_weights(vl_taps *taps, vl_filter filter)
{
    size_t count = (size_t)taps->outputs * (size_t)taps->stride;
    taps->counts = vl_allocate((size_t)taps->outputs, sizeof *taps->counts);
    taps->first = vl_allocate((size_t)taps->outputs, sizeof *taps->first);
    if (filter == VL_FILTER_BICUBIC_FLOAT) {
        taps->reals = vl_allocate(count, sizeof *taps->reals);
        return;
    }
    taps->weights = vl_allocate(count, sizeof *taps->weights);
    taps->pairs = vl_allocate(count / 2, sizeof *taps->pairs);
    taps->quads = vl_allocate(count / 4, sizeof *taps->quads);
}

vl_taps vl_taps_create(int32_t inputs, int32_t outputs, vl_filter filter)
{
    axis along = {filter, inputs, .scale = as_held(filter, (double)inputs / outputs)};
    along.stretch = fmax(along.scale, 1);
    along.reach = (filter == VL_FILTER_LANCZOS ? 3 : 2) * along.stretch;
    if (inputs == outputs)
        along.reach = 0.5; /* the other taps have no weight */

    vl_taps taps = {.outputs = outputs, .count = 1};
    for (int32_t output = 0; output < outputs; output++)
        taps.count = VL_MAX(taps.count, find_window(&along, output).count);
    taps.stride = (int32_t)vl_round_up(taps.count, 4);
    allocate_weights(&taps, filter);

    double *weights = vl_allocate((size_t)taps.count, sizeof *weights);
    for (int32_t output = 0; output < outputs; output++) {
        window span = find_window(&along, output);
        weigh(&along, span, weights);
        taps.first[output] = span.first;
        taps.counts[output] = span.count;
        for (int32_t i = 0; i < span.count; i++) {
            size_t at = (size_t)output * (size_t)taps.stride + (size_t)i;
            if (filter == VL_FILTER_BICUBIC_FLOAT)
                taps.reals[at] = (float)weights[i];
            else
                store_fixed(taps, at, weights[i]);
        }
    }
    free(weights);
    return taps;
}

void vl_taps_free(vl_taps *taps)
{
    free(taps->first);
    free(taps->counts);
    free(taps->reals);
    free(taps->weights);
    free(taps->pairs);
    free(taps->quads);
}
