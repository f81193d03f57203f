/* How a quantised matrix is laid out, coded and decoded, for both back ends. Private to the back ends.
 *
 * Each block has a scale, its largest magnitude: a block is 64 elements for 4 bits, and a row for 8. Nested
 * scales are coded in their turn: less their mean, in groups of 256, in a byte each. */
#pragma once

#include "kernels/common/formulas.h"
#include "kernels/operations/quantise.h"

enum { VL_FOUR_BIT_BLOCK = 64, VL_SCALE_GROUP = 256, VL_LEVELS = 16, VL_SCALE_LEVELS = 256 };

typedef struct {
    vl_quantisation kind;
    int64_t elements, block_size, blocks, groups; /* no groups unless nested */
    uint8_t *codes;                               /* for 4 bits, the earlier element is the high half */
    float *scales;                                /* of the groups if there are any, or else of the blocks */
    uint8_t *scale_codes;
    float *mean_scale;
    float levels[VL_LEVELS];
    float edges[VL_LEVELS - 1]; /* between the levels in order of size; for FP4, between the magnitudes */
    float scale_levels[VL_SCALE_LEVELS];
} vl_codebook;

void vl_codebook_of(const vl_quantised *matrix, vl_codebook *book);

/* Codes elements `first` and, if there is one, `first + 1` of a block that has this scale. */
VL_INLINE void vl_code_pair(const vl_codebook *book, int64_t first, const float *values, int count,
                            float scale)
{
    int pair = 0;
    for (int i = 0; i < count; i++) {
        if (book->kind == VL_INT8) {
            book->codes[first + i] = (uint8_t)(int)(scale > 0 ? rintf(values[i] * (127 / scale)) : 0);
            continue;
        }
        float unit = scale > 0 ? values[i] * (1 / scale) : 0;
        int rank = 0;
        for (int edge = 0; edge < VL_LEVELS - 1; edge++)
            rank += (book->kind == VL_FP4 ? fabsf(unit) : unit) > book->edges[edge];
        /* FP4's magnitudes, from the least, have the codes 0, 1, 6, 7, 4, 5, 2, 3. */
        int code = book->kind == VL_NF4 ? rank : (rank & 2 ? rank ^ 4 : rank) | (unit < 0 ? 8 : 0);
        pair |= code << (i == 0 ? 4 : 0);
    }
    if (book->kind != VL_INT8)
        book->codes[first / 2] = (uint8_t)pair;
}

/* Codes one group of the blocks' scales, once their mean is known. */
VL_INLINE void vl_code_scales(const vl_codebook *book, int64_t group, const float *block_scales)
{
    int64_t first = group * VL_SCALE_GROUP;
    int64_t end = first + VL_SCALE_GROUP < book->blocks ? first + VL_SCALE_GROUP : book->blocks;
    float mean = *book->mean_scale, largest = 0;
    for (int64_t block = first; block < end; block++)
        largest = fmaxf(largest, fabsf(block_scales[block] - mean));
    book->scales[group] = largest;
    for (int64_t block = first; block < end; block++) {
        float unit = largest > 0 ? (block_scales[block] - mean) * (1 / largest) : 0;
        int code = 0;
        for (int step = VL_SCALE_LEVELS / 2; step > 0; step /= 2)
            if (unit > (book->scale_levels[code + step - 1] + book->scale_levels[code + step]) * 0.5f)
                code += step;
        book->scale_codes[block] = (uint8_t)code;
    }
}

VL_INLINE float vl_block_scale(const vl_codebook *book, int64_t block)
{
    if (book->groups == 0)
        return book->scales[block];
    float level = book->scale_levels[book->scale_codes[block]], scale = book->scales[block / VL_SCALE_GROUP];
#ifdef __CUDA_ARCH__
    return __fmul_rn(level, scale) + *book->mean_scale; /* rounded twice, as on the host */
#else
    return level * scale + *book->mean_scale;
#endif
}

VL_INLINE float vl_decode_byte(uint8_t code, float scale)
{
    return (float)(int8_t)code * scale * (1.0f / 127);
}

VL_INLINE float vl_decode(const vl_codebook *book, int64_t element)
{
    if (book->kind == VL_INT8)
        return vl_decode_byte(book->codes[element], book->scales[element / book->block_size]);
    int code = book->codes[element / 2] >> (element % 2 ? 0 : 4) & 15;
    return book->levels[code] * vl_block_scale(book, element / VL_FOUR_BIT_BLOCK);
}

static inline bool vl_submatrix_fits(const vl_codebook *book, vl_submatrix part, vl_tensor out)
{
    return out.columns <= part.stride &&
           part.first + (out.rows - 1) * part.stride + out.columns <= book->elements;
}
