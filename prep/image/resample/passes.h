/* The inner loops of a resize, once for each instruction set. The plain ones define the result. */
#pragma once

#include "prep/image/resample/taps.h"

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
