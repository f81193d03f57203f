/* Four taps per multiply, in 8-bit digits (VNNI). Each 32-bit lane makes one output byte. */
#include "prep/image/resample/passes.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vbmi,avx512vnni")))

enum { VECTOR_BYTES = 64, LANES = 16 };

typedef struct {
    __m512i low, middle, high;
} digits;

AVX512 static inline digits start_sums(void)
{
    return (digits){_mm512_set1_epi32(VL_WEIGHT_HALF), _mm512_setzero_si512(), _mm512_setzero_si512()};
}

AVX512 static inline digits add_quad(digits sum, __m512i inputs, digits weights)
{
    return (digits){_mm512_dpbusd_epi32(sum.low, inputs, weights.low),
                    _mm512_dpbusd_epi32(sum.middle, inputs, weights.middle),
                    _mm512_dpbusd_epi32(sum.high, inputs, weights.high)};
}

AVX512 static inline __m512i finish(digits sum)
{
    __m512i upper = _mm512_add_epi32(_mm512_slli_epi32(sum.middle, 8), _mm512_slli_epi32(sum.high, 16));
    return _mm512_srai_epi32(_mm512_add_epi32(sum.low, upper), VL_WEIGHT_BITS);
}

/* Each quarter of the result holds four bytes of each sum in turn. */
AVX512 static inline __m512i pack(digits a, digits b, digits c, digits d)
{
    return _mm512_packus_epi16(_mm512_packs_epi32(finish(a), finish(b)),
                               _mm512_packs_epi32(finish(c), finish(d)));
}

/* The plan has a step for every LANES output bytes. After its head come three vectors with the digits of each
 * four taps. */
typedef struct {
    uint8_t lanes[LANES][4];
} plan_vector;

typedef struct {
    plan_vector places;                   /* of each lane's four inputs, counted from `offset` */
    _Alignas(VECTOR_BYTES) size_t offset; /* of the first lane's pixel */
    int32_t count;                        /* no lane has more taps */
    _Alignas(VECTOR_BYTES) plan_vector weights[];
} plan_step;

static size_t step_bytes(const vl_taps *taps)
{
    return sizeof(plan_step) + 3 * (size_t)taps->stride / 4 * sizeof(plan_vector);
}

static plan_step *find_step(const vl_taps *taps, const void *plan, size_t number)
{
    return (plan_step *)((char *)plan + number * step_bytes(taps));
}

/* Gives NULL beyond a reduction of about 3.4 times, where a step's inputs no longer fit one vector. */
static void *plan_across(const vl_taps *taps)
{
    size_t size = (size_t)taps->outputs * 3, quads = (size_t)taps->stride / 4;
    void *plan = vl_allocate_aligned((size / LANES + 1) * step_bytes(taps));
    for (size_t i = 0; i < size; i++) {
        plan_step *step = find_step(taps, plan, i / LANES);
        size_t lane = i % LANES;
        step->offset = (size_t)taps->first[(i - lane) / 3] * 3;
        step->count = VL_MAX(step->count, taps->counts[i / 3]);
        size_t offset = (size_t)taps->first[i / 3] * 3 + i % 3 - step->offset;
        if (offset + 9 >= VECTOR_BYTES) {
            free(plan);
            return NULL;
        }
        for (size_t tap = 0; tap < 4; tap++)
            step->places.lanes[lane][tap] = (uint8_t)(offset + tap * 3);
        for (size_t quad = 0; quad < quads; quad++)
            for (size_t digit = 0; digit < 3; digit++)
                memcpy(step->weights[quad * 3 + digit].lanes[lane],
                       taps->quads[i / 3 * quads + quad].digits[digit], 4);
    }
    return plan;
}

AVX512 static inline __m512i pick(const uint8_t *bytes, __m512i places)
{
    return _mm512_permutexvar_epi8(places, _mm512_loadu_si512(bytes));
}

AVX512 static void across(const vl_taps *taps, const void *plan, vl_band from, vl_band to)
{
    const vl_taps own = *taps; /* stores of bytes could alias the caller's */
    const __m512i by_row = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    for (size_t i = 0; i < (size_t)own.outputs * 3; i += LANES) {
        const plan_step *step = find_step(&own, plan, i / LANES);
        const plan_vector *next = step->weights;
        const uint8_t *inputs = from.rows + step->offset;
        __m512i places = _mm512_loadu_si512(&step->places);
        digits a = start_sums(), b = a, c = a, d = a;
        for (int32_t tap = 0; tap < step->count; tap += 4, next += 3, inputs += 12) {
            digits weights = {_mm512_loadu_si512(next), _mm512_loadu_si512(next + 1),
                              _mm512_loadu_si512(next + 2)};
            a = add_quad(a, pick(inputs, places), weights);
            b = add_quad(b, pick(inputs + from.stride, places), weights);
            c = add_quad(c, pick(inputs + 2 * from.stride, places), weights);
            d = add_quad(d, pick(inputs + 3 * from.stride, places), weights);
        }
        __m512i rows = _mm512_permutexvar_epi32(by_row, pack(a, b, c, d));
        _mm_storeu_si128((__m128i *)(to.rows + i), _mm512_castsi512_si128(rows));
        _mm_storeu_si128((__m128i *)(to.rows + to.stride + i), _mm512_extracti32x4_epi32(rows, 1));
        _mm_storeu_si128((__m128i *)(to.rows + 2 * to.stride + i), _mm512_extracti32x4_epi32(rows, 2));
        _mm_storeu_si128((__m128i *)(to.rows + 3 * to.stride + i), _mm512_extracti32x4_epi32(rows, 3));
    }
}

AVX512 static inline __m512i spread(const int8_t *four)
{
    int32_t all;
    memcpy(&all, four, sizeof all);
    return _mm512_set1_epi32(all);
}

AVX512 __attribute__((always_inline)) static inline __m512i down_step(const vl_tap_quad *quad, int32_t count,
                                                                      const uint8_t *const *rows, size_t at)
{
    digits a = start_sums(), b = a, c = a, d = a;
    for (int32_t tap = 0; tap < count; tap += 4, quad++) {
        digits weights = {spread(quad->digits[0]), spread(quad->digits[1]), spread(quad->digits[2])};
        __m512i row0 = _mm512_loadu_si512(rows[tap] + at), row1 = _mm512_loadu_si512(rows[tap + 1] + at);
        __m512i row2 = _mm512_loadu_si512(rows[tap + 2] + at), row3 = _mm512_loadu_si512(rows[tap + 3] + at);
        __m512i upper_left = _mm512_unpacklo_epi8(row0, row1), upper_right = _mm512_unpackhi_epi8(row0, row1);
        __m512i lower_left = _mm512_unpacklo_epi8(row2, row3), lower_right = _mm512_unpackhi_epi8(row2, row3);
        a = add_quad(a, _mm512_unpacklo_epi16(upper_left, lower_left), weights);
        b = add_quad(b, _mm512_unpackhi_epi16(upper_left, lower_left), weights);
        c = add_quad(c, _mm512_unpacklo_epi16(upper_right, lower_right), weights);
        d = add_quad(d, _mm512_unpackhi_epi16(upper_right, lower_right), weights);
    }
    return pack(a, b, c, d);
}

/* The last step overlaps the one before it, so that nothing past a row is touched. */
AVX512 static void down(const vl_taps *taps, int32_t output, const uint8_t *const *rows, size_t size,
                        uint8_t *to)
{
    if (size < VECTOR_BYTES) {
        vl_avx2_passes.down(taps, output, rows, size, to);
        return;
    }
    const vl_tap_quad *quads = taps->quads + (size_t)output * (size_t)taps->stride / 4;
    int32_t count = taps->counts[output];
    for (size_t i = 0; i < size; i += VECTOR_BYTES) {
        size_t at = VL_MIN(i, size - VECTOR_BYTES);
        _mm512_storeu_si512(to + at, down_step(quads, count, rows, at));
    }
}

const vl_passes vl_avx512_passes = {plan_across, across, down, .needs_plan = true};

#endif
