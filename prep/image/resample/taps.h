/* The weights of a resize along one axis: output i is a weighted sum of `count` inputs from first[i] on.
 * Where fewer inputs count, or they would lie past the edge, the last weights are 0. */
#pragma once

#include "prep/image/resample/resize.h"

enum { VL_WEIGHT_BITS = 22, VL_WEIGHT_HALF = 1 << (VL_WEIGHT_BITS - 1) }; /* Pillow's fixed point */

/* No vector instruction multiplies by so many bits, so two of the forms below split each weight into signed
 * digits. The digits' sums are shifted and added, which gives the same integer. */
typedef struct {
    int16_t low[2];
    int8_t high_twice[4]; /* both, and both again */
} vl_tap_pair;

typedef struct {
    int8_t digits[3][4]; /* in base 256, the lowest first */
} vl_tap_quad;

typedef struct {
    int32_t outputs, count;
    int32_t stride; /* taps per output in the arrays below: `count`, rounded up to 4 */
    int32_t *first;
    int32_t *counts; /* by output: the weights after so many are 0 */
    float *reals;    /* VL_FILTER_BICUBIC_FLOAT has these, and the other filters have the three below */
    int32_t *weights;
    vl_tap_pair *pairs;
    vl_tap_quad *quads;
} vl_taps;

vl_taps vl_taps_create(int32_t inputs, int32_t outputs, vl_filter filter);
void vl_taps_free(vl_taps *taps);
