/* How 8-bit AdamW codes its moments, for both back ends. Private to the back ends.
 *
 * The levels are bitsandbytes' dynamic ones: zero, one, and in each of seven decades the middles of equal
 * steps, twice as many as in the decade below. The first moment's are mirrored below zero. A code counts the
 * levels from zero's on, modulo 256. */
#pragma once

#include "kernels/common/formulas.h"

enum { VL_MOMENT_LEVELS = 256, VL_SIGNED_ZERO = VL_MOMENT_LEVELS / 2 - 1 };

typedef struct {
    float first[VL_MOMENT_LEVELS], second[VL_MOMENT_LEVELS]; /* rising */
} vl_moment_levels;

/* Writes the positive levels after `zero`, with `steps` of them in the lowest decade. */
static inline void vl_fill_decades(float *zero, int steps)
{
    double top = 1e-6;
    for (int decade = 0; decade < 7; decade++, steps *= 2, top *= 10)
        for (int i = 0; i < steps; i++)
            *++zero = (float)(top * (0.1 + 0.9 * (i + 0.5) / steps));
    zero[1] = 1;
}

static inline void vl_fill_signed_levels(float *levels)
{
    levels[VL_SIGNED_ZERO] = 0;
    vl_fill_decades(levels + VL_SIGNED_ZERO, 1);
    for (int i = 1; i <= VL_SIGNED_ZERO; i++)
        levels[VL_SIGNED_ZERO - i] = -levels[VL_SIGNED_ZERO + i];
}

static inline void vl_moment_levels_fill(vl_moment_levels *levels)
{
    vl_fill_signed_levels(levels->first);
    levels->second[0] = 0;
    vl_fill_decades(levels->second, 2);
}

VL_INLINE int vl_nearest_level(const float *levels, float unit)
{
    int below = 0;
    for (int step = VL_MOMENT_LEVELS / 2; step > 0; step /= 2)
        below += unit >= levels[below + step] ? step : 0;
    return below + (below < VL_MOMENT_LEVELS - 1 && 2 * unit > levels[below] + levels[below + 1]);
}

VL_INLINE float vl_first_moment_of(const vl_moment_levels *levels, uint8_t code, float scale)
{
    return levels->first[(code + VL_SIGNED_ZERO) % VL_MOMENT_LEVELS] * scale;
}

VL_INLINE uint8_t vl_first_moment_code(const vl_moment_levels *levels, float moment, float scale)
{
    return (uint8_t)(scale > 0 ? vl_nearest_level(levels->first, moment / scale) - VL_SIGNED_ZERO : 0);
}

/* Unlike in bitsandbytes, only zero becomes zero: the first moment may outlast it, and would then be divided
 * by epsilon alone. */
VL_INLINE uint8_t vl_second_moment_code(const vl_moment_levels *levels, float moment, float scale)
{
    int code = moment > 0 ? vl_nearest_level(levels->second, moment / scale) : 0;
    return (uint8_t)(moment > 0 && code == 0 ? 1 : code);
}
