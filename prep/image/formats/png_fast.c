/* Screenshots and scans: 8-bit RGB or RGBA without interlacing. libdeflate inflates the picture in one call,
 * and SSE2 undoes the row filters a pixel at a time. */
#include "prep/image/formats/png.h"

#ifdef __SSE2__

#include <emmintrin.h>
#include <libdeflate.h>
#include <stdlib.h>
#include <string.h>

enum { FILTER_NONE, FILTER_SUB, FILTER_UP, FILTER_AVERAGE, FILTER_PAETH };
enum { FORMAT_FIELDS = 24 };
enum { SLACK = 16 }; /* rows are read and written in vectors, which run past their end */

/* 0 for a format that is not handled here. The fields: depth, colour type, compression, filtering, interlace.
 */
static size_t count_channels(vl_bytes file)
{
    if (vl_bytes_have(file, FORMAT_FIELDS, "\x08\x02\0\0\0", 5))
        return 3;
    return vl_bytes_have(file, FORMAT_FIELDS, "\x08\x06\0\0\0", 5) ? 4 : 0;
}

static bool gather_compressed(vl_bytes file, vl_buffer *compressed)
{
    for (size_t at = VL_PNG_SIGNATURE_BYTES; at + VL_PNG_CHUNK_FRAME_BYTES <= file.size;) {
        size_t size = vl_big_endian(file.data + at, 4);
        if (at + VL_PNG_CHUNK_FRAME_BYTES + size > file.size || vl_bytes_have(file, at + 4, "tRNS", 4))
            return false;
        if (vl_bytes_have(file, at + 4, "IDAT", 4))
            vl_buffer_append(compressed, file.data + at + 8, size);
        else if (compressed->size > 0)
            break;
        at += VL_PNG_CHUNK_FRAME_BYTES + size;
    }
    return compressed->size > 0;
}

static bool inflate_exactly(const vl_buffer *compressed, uint8_t *out, size_t size)
{
    struct libdeflate_decompressor *inflater = libdeflate_alloc_decompressor();
    VL_ASSERT(inflater);
    bool done = libdeflate_zlib_decompress(inflater, compressed->data, compressed->size, out, size, NULL) ==
                LIBDEFLATE_SUCCESS;
    libdeflate_free_decompressor(inflater);
    return done;
}

static inline __m128i load_pixel(const uint8_t *bytes)
{
    int32_t pixel;
    memcpy(&pixel, bytes, sizeof pixel);
    return _mm_cvtsi32_si128(pixel);
}

static inline void store_pixel(uint8_t *bytes, __m128i vector)
{
    int32_t pixel = _mm_cvtsi128_si32(vector);
    memcpy(bytes, &pixel, sizeof pixel);
}

static void undo_sub(const uint8_t *from, uint8_t *row, size_t size, size_t channels)
{
    __m128i left = _mm_setzero_si128();
    for (size_t i = 0; i < size; i += channels) {
        left = _mm_add_epi8(left, load_pixel(from + i));
        store_pixel(row + i, left);
    }
}

static void undo_up(const uint8_t *from, const uint8_t *above, uint8_t *row, size_t size)
{
    for (size_t i = 0; i < size; i += sizeof(__m128i))
        _mm_storeu_si128((__m128i *)(row + i), _mm_add_epi8(_mm_loadu_si128((const __m128i *)(from + i)),
                                                            _mm_loadu_si128((const __m128i *)(above + i))));
}

static void undo_average(const uint8_t *from, const uint8_t *above, uint8_t *row, size_t size,
                         size_t channels)
{
    __m128i left = _mm_setzero_si128();
    for (size_t i = 0; i < size; i += channels) {
        __m128i up = load_pixel(above + i);
        __m128i rounded_up = _mm_and_si128(_mm_xor_si128(left, up), _mm_set1_epi8(1));
        left = _mm_add_epi8(_mm_sub_epi8(_mm_avg_epu8(left, up), rounded_up), load_pixel(from + i));
        store_pixel(row + i, left);
    }
}

static inline __m128i choose(__m128i mask, __m128i yes, __m128i no)
{
    return _mm_or_si128(_mm_and_si128(mask, yes), _mm_andnot_si128(mask, no));
}

/* Paeth's predictor without distances: where 3 corner - left - up lies beside left and up decides among them.
 */
static void undo_paeth(const uint8_t *from, const uint8_t *above, uint8_t *row, size_t size, size_t channels)
{
    __m128i zero = _mm_setzero_si128(), left = zero, corner = zero;
    for (size_t i = 0; i < size; i += channels) {
        __m128i up = _mm_unpacklo_epi8(load_pixel(above + i), zero);
        __m128i tripled = _mm_add_epi16(_mm_add_epi16(corner, corner), corner);
        __m128i threshold = _mm_sub_epi16(_mm_sub_epi16(tripled, up), left);
        __m128i low = _mm_min_epi16(left, up), high = _mm_max_epi16(left, up);
        __m128i guess = choose(_mm_cmpgt_epi16(threshold, low),
                               choose(_mm_cmpgt_epi16(high, threshold), corner, low), high);
        left = _mm_add_epi8(guess, _mm_unpacklo_epi8(load_pixel(from + i), zero));
        corner = up;
        store_pixel(row + i, _mm_packus_epi16(left, left));
    }
}

static bool undo_filters(const uint8_t *filtered, vl_extent extent, size_t channels, uint8_t *pixels)
{
    size_t size = (size_t)extent.width * channels;
    uint8_t *zeros = vl_allocate(size + SLACK, 1);
    const uint8_t *above = zeros;
    int32_t y = 0;
    for (; y < extent.height && filtered[0] <= FILTER_PAETH; y++) {
        const uint8_t *from = filtered + 1;
        if (filtered[0] == FILTER_NONE)
            memmove(pixels, from, size);
        else if (filtered[0] == FILTER_SUB)
            undo_sub(from, pixels, size, channels);
        else if (filtered[0] == FILTER_UP)
            undo_up(from, above, pixels, size);
        else if (filtered[0] == FILTER_AVERAGE)
            undo_average(from, above, pixels, size, channels);
        else
            undo_paeth(from, above, pixels, size, channels);
        above = pixels;
        pixels += size;
        filtered = from + size;
    }
    free(zeros);
    return y == extent.height;
}

bool vl_png_decode_fast(vl_bytes file, const vl_image_header *header, vl_raster *raster)
{
    size_t channels = count_channels(file);
    if (channels == 0)
        return false;
    size_t size = ((size_t)header->size.width * channels + 1) * (size_t)header->size.height;
    /* One buffer serves: filtered rows lie a vector behind their pixels, so none is overwritten unread. */
    uint8_t *pixels = vl_pixels_allocate(SLACK + size + SLACK), *filtered = pixels + SLACK;
    vl_buffer compressed = {0};
    bool done = gather_compressed(file, &compressed) && inflate_exactly(&compressed, filtered, size) &&
                undo_filters(filtered, header->size, channels, pixels);
    vl_buffer_free(&compressed);
    if (done)
        *raster = (vl_raster){.pixels = pixels, .has_alpha = channels == 4};
    else
        free(pixels);
    return done;
}

#else

bool vl_png_decode_fast(vl_bytes file, const vl_image_header *header, vl_raster *raster)
{
    (void)file;
    (void)header;
    (void)raster;
    return false;
}

#endif
