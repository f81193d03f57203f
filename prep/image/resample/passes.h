/* The inner loops of a resize, once for each instruction set. The plain ones define the result. */
#pragma once

#include "prep/image/resample/resize.h"

/* The weights of a resize along one axis: output i is a weighted sum of `count` inputs from first[i] on.
 * Where fewer inputs count, or they would lie past the edge, the last weights are 0. */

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

enum { VL_BAND_ROWS = 4, VL_BAND_SLACK_BYTES = 64 };

/* VL_BAND_ROWS rows of scratch memory. After its pixels, a row has room for the taps' `stride` more and then
 * VL_BAND_SLACK_BYTES, which a pass may read and write. */
typedef struct {
    uint8_t *rows;
    size_t stride;
} vl_band;

typedef struct {
    /* Optional: the table that `across` takes, to be freed; NULL where these taps allow none. */
    void *(*plan_across)(const vl_taps *taps);
    void (*across)(const vl_taps *taps, const void *plan, vl_band from, vl_band to);
    /* Makes the `size` bytes of one output row from the `stride` rows that its taps cover. */
    void (*down)(const vl_taps *taps, int32_t output, const uint8_t *const *rows, size_t size, uint8_t *to);
    /* The same with float32 between the two: `down_float` writes it and `across_float` reads it. */
    void (*across_float)(const vl_taps *taps, const void *plan, vl_band from, vl_band to);
    void (*down_float)(const vl_taps *taps, int32_t output, const uint8_t *const *rows, size_t size,
                       uint8_t *to);
    bool needs_plan; /* without one, a lesser instruction set goes across */
} vl_passes;

extern const vl_passes vl_plain_passes;
#ifdef __x86_64__
extern const vl_passes vl_avx2_passes;
extern const vl_passes vl_avx512_passes; /* has no float passes */
#endif
