/* Two taps per multiply. A weight's low 16 bits are summed in 32-bit lanes, and the few bits above them in
 * 16-bit lanes, which hold twice as many. */
#include "prep/image/resample/passes.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))
/* For loops over pairs of taps. Their callers name the usual counts, so that those become straight code. */
#define UNROLLED __attribute__((always_inline))

enum { STEP = 32 }; /* bytes of a row per turn, downwards */

/* Sixteen outputs' inputs, weights or sums. Each half of `left` has the first four of that half of `all`, and
 * each half of `right` the other four. */
typedef struct {
    __m256i left, right, all;
} sixteen;

AVX2 static inline sixteen multiply(sixteen inputs, sixteen weights)
{
    return (sixteen){_mm256_madd_epi16(inputs.left, weights.left),
                     _mm256_madd_epi16(inputs.right, weights.right),
                     _mm256_maddubs_epi16(inputs.all, weights.all)};
}

AVX2 static inline sixteen add(sixteen a, sixteen b)
{
    return (sixteen){_mm256_add_epi32(a.left, b.left), _mm256_add_epi32(a.right, b.right),
                     _mm256_add_epi16(a.all, b.all)};
}

/* Gives 16-bit results. Dropping the sums' low 16 bits first does not change how the rest is rounded. */
AVX2 static inline __m256i finish(sixteen sums)
{
    __m256i carried = _mm256_packs_epi32(_mm256_srai_epi32(sums.left, 16), _mm256_srai_epi32(sums.right, 16));
    return _mm256_mulhrs_epi16(_mm256_add_epi16(sums.all, carried),
                               _mm256_set1_epi16(1 << (15 + 16 - VL_WEIGHT_BITS)));
}

AVX2 static inline sixteen from_words(__m256i left, __m256i right)
{
    return (sixteen){left, right, _mm256_packus_epi16(left, right)};
}

AVX2 static inline sixteen from_bytes(__m256i all)
{
    const __m256i zero = _mm256_setzero_si256();
    return (sixteen){_mm256_unpacklo_epi8(all, zero), _mm256_unpackhi_epi8(all, zero), all};
}

AVX2 static inline sixteen spread(const vl_tap_pair *pair)
{
    int32_t low, high;
    memcpy(&low, pair->low, sizeof low);
    memcpy(&high, pair->high_twice, sizeof high);
    return (sixteen){_mm256_set1_epi32(low), _mm256_set1_epi32(low), _mm256_set1_epi32(high)};
}

AVX2 static inline __m256i load_halves(const uint8_t *first, const uint8_t *second)
{
    return _mm256_loadu2_m128i((const __m128i *)second, (const __m128i *)first);
}

/* Across with a plan, in which every lane makes a byte of the output. */

enum { LANES = 16, QUARTER = 4, HALF_BYTES = 16, PAIR_BYTES = 6 };
enum { NOTHING = INT8_MIN }; /* a place that gives 0, also after a pair's bytes are added to it */

typedef struct {
    int16_t low[2][2][QUARTER][2]; /* left and right, each in halves */
    int8_t high[LANES][2];
} plan_weights;

/* LANES output bytes. The inputs of each quarter of them come from one load. */
typedef struct {
    int8_t places[2][2][QUARTER][4]; /* in that load, as two words; ordered as `low` */
    int32_t offsets[LANES / QUARTER];
    bool is_wide;       /* or else a load also holds the next pair of taps */
    int32_t pair_count; /* no lane has more */
    _Alignas(STEP) plan_weights pairs[];
} plan_step;

static size_t step_bytes(const vl_taps *taps)
{
    return sizeof(plan_step) + (size_t)taps->stride / 2 * sizeof(plan_weights);
}

static int32_t first_input(const vl_taps *taps, size_t byte)
{
    byte = VL_MIN(byte, (size_t)taps->outputs * 3 - 1);
    return taps->first[byte / 3] * 3 + (int32_t)(byte % 3);
}

static bool plan_lane(const vl_taps *taps, size_t byte, plan_step *step)
{
    size_t lane = byte % LANES, quarter = lane / QUARTER, side = quarter % 2, half = quarter / 2;
    if (lane % QUARTER == 0) {
        step->offsets[quarter] = first_input(taps, byte);
        for (size_t next = 1; next < QUARTER; next++)
            step->offsets[quarter] = VL_MIN(step->offsets[quarter], first_input(taps, byte + next));
    }
    int32_t place = first_input(taps, byte) - step->offsets[quarter];
    memcpy(step->places[side][half][lane % QUARTER],
           (int8_t[]){(int8_t)place, NOTHING, (int8_t)(place + 3), NOTHING}, 4);
    step->pair_count = VL_MAX(step->pair_count, (taps->counts[byte / 3] + 1) / 2);
    const vl_tap_pair *pairs = taps->pairs + byte / 3 * (size_t)taps->stride / 2;
    for (int32_t i = 0; i < taps->stride / 2; i++) {
        memcpy(step->pairs[i].low[side][half][lane % QUARTER], pairs[i].low, sizeof pairs[i].low);
        memcpy(step->pairs[i].high[lane], pairs[i].high_twice, 2);
    }
    step->is_wide |= place + 3 + PAIR_BYTES >= HALF_BYTES;
    return place + 3 < HALF_BYTES;
}

/* Gives NULL beyond a reduction of 4 times, where a quarter's inputs no longer fit one load. */
static void *plan_across(const vl_taps *taps)
{
    size_t size = (size_t)taps->outputs * 3;
    char *plan = vl_allocate_aligned((size / LANES + 1) * step_bytes(taps));
    for (size_t byte = 0; byte < size; byte++)
        if (!plan_lane(taps, byte, (plan_step *)(plan + byte / LANES * step_bytes(taps)))) {
            free(plan);
            return NULL;
        }
    return plan;
}

AVX2 static inline __m256i load(const void *bytes)
{
    return _mm256_loadu_si256(bytes);
}

AVX2 UNROLLED static inline sixteen weigh_step(const plan_step *step, int32_t pair, bool is_wide,
                                               const uint8_t *row, const int32_t *at)
{
    const plan_weights *weights = &step->pairs[pair];
    int32_t within = is_wide ? 0 : pair % 2;
    __m256i shift = _mm256_set1_epi8((char)(within * PAIR_BYTES));
    __m256i left = _mm256_add_epi8(load(step->places[0]), shift),
            right = _mm256_add_epi8(load(step->places[1]), shift);
    row += (ptrdiff_t)(pair - within) * PAIR_BYTES;
    sixteen inputs = from_words(_mm256_shuffle_epi8(load_halves(row + at[0], row + at[2]), left),
                                _mm256_shuffle_epi8(load_halves(row + at[1], row + at[3]), right));
    return multiply(inputs, (sixteen){load(weights->low[0]), load(weights->low[1]), load(weights->high)});
}

AVX2 UNROLLED static inline __m256i sum_step(const plan_step *step, int32_t pairs, bool is_wide,
                                             const uint8_t *row, const int32_t *at)
{
    sixteen sums = weigh_step(step, 0, is_wide, row, at);
#pragma GCC unroll 4
    for (int32_t pair = 1; pair < pairs; pair++)
        sums = add(sums, weigh_step(step, pair, is_wide, row, at));
    return finish(sums);
}

AVX2 UNROLLED static inline void take_step(const plan_step *step, int32_t pairs, bool is_wide, vl_band from,
                                           vl_band to)
{
    const int32_t at[] = {step->offsets[0], step->offsets[1], step->offsets[2], step->offsets[3]};
#pragma GCC unroll 1
    for (int y = 0; y < VL_BAND_ROWS; y++, from.rows += from.stride, to.rows += to.stride) {
        __m256i words = sum_step(step, pairs, is_wide, from.rows, at);
        _mm_storeu_si128((__m128i *)to.rows,
                         _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
    }
}

AVX2 static void across_by_plan(const vl_taps *taps, const char *plan, vl_band from, vl_band to)
{
    size_t plan_stride = step_bytes(taps);
    for (const uint8_t *end = to.rows + (size_t)taps->outputs * 3; to.rows < end; to.rows += LANES) {
        const plan_step *step = (const plan_step *)plan;
        if (step->pair_count == 2 && !step->is_wide)
            take_step(step, 2, false, from, to);
        else if (step->pair_count == 3 && !step->is_wide)
            take_step(step, 3, false, from, to);
        else
            take_step(step, step->pair_count, true, from, to);
        plan += plan_stride;
    }
}

/* Across without one, where each half of a vector holds one pixel of one row. */

AVX2 static inline __m256i load_two_rows(const uint8_t *bytes, size_t stride)
{
    return load_halves(bytes, bytes + stride);
}

/* `words` holds a pixel of rows 0 and 2, and then of rows 1 and 3. A fourth byte is written after each. */
AVX2 static inline void store_column(vl_band to, size_t x, __m256i words)
{
    __m256i bytes = _mm256_packus_epi16(words, words);
    uint64_t even = (uint64_t)_mm256_extract_epi64(bytes, 0), odd = (uint64_t)_mm256_extract_epi64(bytes, 2);
    uint8_t *pixel = to.rows + x * 3;
    memcpy(pixel, &(uint32_t){(uint32_t)even}, 4);
    memcpy(pixel + to.stride, &(uint32_t){(uint32_t)odd}, 4);
    memcpy(pixel + 2 * to.stride, &(uint32_t){(uint32_t)(even >> 32)}, 4);
    memcpy(pixel + 3 * to.stride, &(uint32_t){(uint32_t)(odd >> 32)}, 4);
}

AVX2 static void across_by_pixel(const vl_taps *taps, vl_band from, vl_band to)
{
    const vl_taps own = *taps; /* stores of bytes could alias the caller's */
    const __m256i by_channel =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    for (size_t x = 0; x < (size_t)own.outputs; x++) {
        const vl_tap_pair *pair = own.pairs + x * (size_t)own.stride / 2;
        const uint8_t *inputs = from.rows + (size_t)own.first[x] * 3;
        sixteen sums = {0};
        for (int32_t tap = 0; tap < own.counts[x]; tap += 2, pair++, inputs += PAIR_BYTES) {
            __m256i upper = _mm256_shuffle_epi8(load_two_rows(inputs, from.stride), by_channel);
            __m256i lower =
                _mm256_shuffle_epi8(load_two_rows(inputs + 2 * from.stride, from.stride), by_channel);
            sums = add(sums, multiply(from_words(upper, lower), spread(pair)));
        }
        store_column(to, x, finish(sums));
    }
}

static void across(const vl_taps *taps, const void *plan, vl_band from, vl_band to)
{
    if (plan)
        across_by_plan(taps, plan, from, to);
    else
        across_by_pixel(taps, from, to);
}

/* Down */

AVX2 UNROLLED static inline __m256i down_step(const vl_tap_pair *weights, int32_t pairs,
                                              const uint8_t *const *rows, size_t at)
{
    sixteen a = {0}, b = {0};
#pragma GCC unroll 4
    for (int32_t pair = 0; pair < pairs; pair++, rows += 2) {
        __m256i upper = load(rows[0] + at), lower = load(rows[1] + at);
        a = add(a, multiply(from_bytes(_mm256_unpacklo_epi8(upper, lower)), spread(&weights[pair])));
        b = add(b, multiply(from_bytes(_mm256_unpackhi_epi8(upper, lower)), spread(&weights[pair])));
    }
    return _mm256_packus_epi16(finish(a), finish(b));
}

/* The last step overlaps the one before it, so that nothing past a row is touched. */
AVX2 UNROLLED static inline void down_row(const vl_tap_pair *restrict weights, int32_t pairs,
                                          const uint8_t *const *restrict rows, size_t size,
                                          uint8_t *restrict to)
{
    size_t last = size - STEP;
    for (size_t at = 0; at < last; at += STEP)
        _mm256_storeu_si256((__m256i *)(to + at), down_step(weights, pairs, rows, at));
    _mm256_storeu_si256((__m256i *)(to + last), down_step(weights, pairs, rows, last));
}

AVX2 static void down(const vl_taps *taps, int32_t output, const uint8_t *const *rows, size_t size,
                      uint8_t *to)
{
    const vl_tap_pair *weights = taps->pairs + (size_t)output * (size_t)taps->stride / 2;
    int32_t pairs = (taps->counts[output] + 1) / 2;
    if (size < STEP)
        vl_plain_passes.down(taps, output, rows, size, to);
    else if (pairs == 2)
        down_row(weights, 2, rows, size, to);
    else if (pairs == 3)
        down_row(weights, 3, rows, size, to);
    else
        down_row(weights, pairs, rows, size, to);
}

/* Float32 */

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
        store_column(to, x, _mm256_packs_epi32(_mm256_cvtps_epi32(upper), _mm256_cvtps_epi32(lower)));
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

const vl_passes vl_avx2_passes = {plan_across, across, down, across_float, down_float};

#endif
