/* Two taps per multiply, in 16-bit digits. Along a row, each half of a vector holds one pixel of one row. */
#include "prep/image/resample/passes.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))

enum { STEP = 32 }; /* bytes of a row per turn, downwards */

typedef struct {
    __m256i low, high;
} sums;

AVX2 static inline sums start_sums(void)
{
    return (sums){_mm256_set1_epi32(VL_WEIGHT_HALF), _mm256_setzero_si256()};
}

AVX2 static inline __m256i spread(const int16_t *digits)
{
    int32_t both;
    memcpy(&both, digits, sizeof both);
    return _mm256_set1_epi32(both);
}

AVX2 static inline sums add_pair(sums sum, __m256i inputs, const vl_tap_pair *pair)
{
    return (sums){_mm256_add_epi32(sum.low, _mm256_madd_epi16(inputs, spread(pair->low))),
                  _mm256_add_epi32(sum.high, _mm256_madd_epi16(inputs, spread(pair->high)))};
}

AVX2 static inline __m256i finish(sums sum)
{
    return _mm256_srai_epi32(_mm256_add_epi32(sum.low, _mm256_slli_epi32(sum.high, 16)), VL_WEIGHT_BITS);
}

AVX2 static inline __m256i load_two_rows(const uint8_t *bytes, size_t stride)
{
    return _mm256_loadu2_m128i((const __m128i *)(bytes + stride), (const __m128i *)bytes);
}

/* `upper` holds a pixel of rows 0 and 1, and `lower` of rows 2 and 3. A fourth byte is written after each. */
AVX2 static inline void store_column(vl_band to, size_t x, __m256i upper, __m256i lower)
{
    __m256i words = _mm256_packs_epi32(upper, lower), bytes = _mm256_packus_epi16(words, words);
    uint64_t even = (uint64_t)_mm256_extract_epi64(bytes, 0), odd = (uint64_t)_mm256_extract_epi64(bytes, 2);
    uint8_t *pixel = to.rows + x * 3;
    memcpy(pixel, &(uint32_t){(uint32_t)even}, 4);
    memcpy(pixel + to.stride, &(uint32_t){(uint32_t)odd}, 4);
    memcpy(pixel + 2 * to.stride, &(uint32_t){(uint32_t)(even >> 32)}, 4);
    memcpy(pixel + 3 * to.stride, &(uint32_t){(uint32_t)(odd >> 32)}, 4);
}

AVX2 static void across(const vl_taps *taps, const void *plan, vl_band from, vl_band to)
{
    (void)plan;
    const vl_taps own = *taps; /* stores of bytes could alias the caller's */
    const __m256i by_channel =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    for (size_t x = 0; x < (size_t)own.outputs; x++) {
        const vl_tap_pair *pair = own.pairs + x * (size_t)own.stride / 2;
        const uint8_t *inputs = from.rows + (size_t)own.first[x] * 3;
        sums upper = start_sums(), lower = start_sums();
        for (int32_t tap = 0; tap < own.counts[x]; tap += 2, pair++, inputs += 6) {
            upper =
                add_pair(upper, _mm256_shuffle_epi8(load_two_rows(inputs, from.stride), by_channel), pair);
            lower = add_pair(
                lower, _mm256_shuffle_epi8(load_two_rows(inputs + 2 * from.stride, from.stride), by_channel),
                pair);
        }
        store_column(to, x, finish(upper), finish(lower));
    }
}

AVX2 static inline __m256i down_step(const vl_tap_pair *pair, int32_t count, const uint8_t *const *rows,
                                     size_t at)
{
    const __m256i zero = _mm256_setzero_si256();
    sums a = start_sums(), b = a, c = a, d = a;
    for (int32_t tap = 0; tap < count; tap += 2, pair++) {
        __m256i upper = _mm256_loadu_si256((const __m256i *)(rows[tap] + at));
        __m256i lower = _mm256_loadu_si256((const __m256i *)(rows[tap + 1] + at));
        __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
        a = add_pair(a, _mm256_unpacklo_epi8(left, zero), pair);
        b = add_pair(b, _mm256_unpackhi_epi8(left, zero), pair);
        c = add_pair(c, _mm256_unpacklo_epi8(right, zero), pair);
        d = add_pair(d, _mm256_unpackhi_epi8(right, zero), pair);
    }
    return _mm256_packus_epi16(_mm256_packs_epi32(finish(a), finish(b)),
                               _mm256_packs_epi32(finish(c), finish(d)));
}

/* The last step overlaps the one before it, so that nothing past a row is touched. */
AVX2 static void down(const vl_taps *taps, int32_t output, const uint8_t *const *rows, size_t size,
                      uint8_t *to)
{
    if (size < STEP) {
        vl_plain_passes.down(taps, output, rows, size, to);
        return;
    }
    const vl_tap_pair *pairs = taps->pairs + (size_t)output * (size_t)taps->stride / 2;
    int32_t count = taps->counts[output];
    for (size_t i = 0; i < size; i += STEP) {
        size_t at = VL_MIN(i, size - STEP);
        _mm256_storeu_si256((__m256i *)(to + at), down_step(pairs, count, rows, at));
    }
}

/* Not fused, since the plain passes round the product. */
AVX2 static inline __m256 add_product(__m256 sum, __m256 inputs, float weight)
{
    return _mm256_add_ps(sum, _mm256_mul_ps(inputs, _mm256_set1_ps(weight)));
}

AVX2 static void across_float(const vl_taps *taps, const void *plan, vl_band from, vl_band to)
{
    (void)plan;
    const vl_taps own = *taps;
    for (size_t x = 0; x < (size_t)own.outputs; x++) {
        const float *weights = own.reals + x * (size_t)own.stride;
        const uint8_t *inputs = from.rows + (size_t)own.first[x] * 3 * sizeof(float);
        __m256 upper = _mm256_setzero_ps(), lower = upper;
        for (int32_t tap = 0; tap < own.count; tap++, inputs += 3 * sizeof(float)) {
            upper = add_product(upper, _mm256_castsi256_ps(load_two_rows(inputs, from.stride)), weights[tap]);
            lower =
                add_product(lower, _mm256_castsi256_ps(load_two_rows(inputs + 2 * from.stride, from.stride)),
                            weights[tap]);
        }
        store_column(to, x, _mm256_cvtps_epi32(upper), _mm256_cvtps_epi32(lower));
    }
}

AVX2 static inline __m256 load_as_floats(const uint8_t *bytes)
{
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)bytes)));
}

AVX2 static void down_float(const vl_taps *taps, int32_t output, const uint8_t *const *rows, size_t size,
                            uint8_t *to)
{
    if (size < STEP) {
        vl_plain_passes.down_float(taps, output, rows, size, to);
        return;
    }
    const float *weights = taps->reals + (size_t)output * (size_t)taps->stride;
    for (size_t i = 0; i < size; i += STEP) {
        size_t at = VL_MIN(i, size - STEP);
        __m256 a = _mm256_setzero_ps(), b = a, c = a, d = a;
        for (int32_t tap = 0; tap < taps->count; tap++) {
            a = add_product(a, load_as_floats(rows[tap] + at), weights[tap]);
            b = add_product(b, load_as_floats(rows[tap] + at + 8), weights[tap]);
            c = add_product(c, load_as_floats(rows[tap] + at + 16), weights[tap]);
            d = add_product(d, load_as_floats(rows[tap] + at + 24), weights[tap]);
        }
        float *outputs = (float *)to + at;
        _mm256_storeu_ps(outputs, a);
        _mm256_storeu_ps(outputs + 8, b);
        _mm256_storeu_ps(outputs + 16, c);
        _mm256_storeu_ps(outputs + 24, d);
    }
}

const vl_passes vl_avx2_passes = {NULL, across, down, across_float, down_float};

#endif
