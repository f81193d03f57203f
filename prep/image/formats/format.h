/* File formats: what image.c asks of each, and what they share. Messages here do not name the file. */
#pragma once

#include "prep/image/resample/resize.h"

#include <string.h>

typedef struct {
    const uint8_t *data;
    size_t size;
} vl_bytes;

typedef struct {
    int32_t page; /* these two are given to `read_header`; 0 if no page is named */
    double dots_per_inch;
    vl_extent size; /* as stored */
    vl_orientation orientation;
    size_t data_offset; /* where the compressed pixels start; JPEG and PNG only */
} vl_image_header;

typedef struct {
    uint8_t *pixels;    /* of the header's size; the caller frees them, also after a failure */
    bool has_alpha;     /* RGBA in place of RGB */
    bool is_multiplied; /* the colours, by their alpha */
    bool is_cut_off;    /* the data ended early, and the rest is filler */
    /* May be given to `decode`, started. A format that sends its rows there leaves `pixels` NULL. */
    vl_resizer *resizer;
} vl_raster;

typedef struct {
    bool (*matches)(vl_bytes file);
    vl_status (*read_header)(vl_bytes file, vl_image_header *header, vl_error *err);
    /* Whether `end`, some last bytes of the file after data_offset, shows it whole. A format without this is
     * read in full for its header. */
    bool (*shows_end)(vl_bytes end);
    vl_status (*decode)(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err);
    /* Whether a file's start gave all of its header, as nothing after the pixels adds to it. NULL for yes. */
    bool (*ends_plainly)(int fd, size_t size, const vl_image_header *header);
    bool feeds_resizer, has_pages;
    bool always_upright; /* Pillow applies this format's orientation unasked */
} vl_image_format;

extern const vl_image_format vl_jpeg_format, vl_png_format, vl_webp_format;
extern const vl_image_format vl_gif_format, vl_bmp_format, vl_tiff_format, vl_heif_format, vl_pdf_format;

/* Where there is none, the message says what else the file is. */
vl_status vl_image_format_find(vl_bytes file, const vl_image_format **format, vl_error *err);

/* Makes RGB, in place, of `count` 16-bit grey samples that lie at the start of room for it. */
void vl_grey16_to_rgb(uint8_t *pixels, size_t count);

static inline uint32_t vl_big_endian(const uint8_t *bytes, int count)
{
    uint32_t value = 0;
    for (int i = 0; i < count; i++)
        value = value << 8 | bytes[i];
    return value;
}

static inline uint32_t vl_little_endian(const uint8_t *bytes, int count)
{
    uint32_t value = 0;
    for (int i = count - 1; i >= 0; i--)
        value = value << 8 | bytes[i];
    return value;
}

static inline bool vl_bytes_have(vl_bytes bytes, size_t offset, const char *mark, size_t size)
{
    return bytes.size >= offset + size && memcmp(bytes.data + offset, mark, size) == 0;
}

/* Sides too large for their type stay too large for the pixel limit. */
static inline vl_extent vl_header_extent(int64_t height, int64_t width)
{
    return (vl_extent){(int32_t)VL_MIN(height, INT32_MAX), (int32_t)VL_MIN(width, INT32_MAX)};
}

bool vl_is_tiff(vl_bytes bytes);
/* The orientation in an EXIF block, which is a TIFF structure with or without "Exif\0\0" before it. As in
 * Pillow, the XMP counts only if the block has none. Any bytes are safe, and damage gives VL_ORIENT_KEEP. */
vl_orientation vl_find_orientation(vl_bytes exif, vl_bytes xmp);

/* Pictures as files. These two replace the buffer's content. The JPEG keeps colour at full resolution;
 * quality is 1 to 100. */
vl_status vl_image_encode_jpeg(const vl_image *image, int quality, vl_buffer *out, vl_error *err);
vl_status vl_image_encode_png(const vl_image *image, vl_buffer *out, vl_error *err);
