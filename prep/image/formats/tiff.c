/* TIFF through libtiff: the first picture of a file. */
#include "prep/image/formats/format.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <tiffio.h>

enum { MESSAGE_BYTES = 1024, TILE_MAX_BYTES = VL_GIB };

/* libtiff reads it as a file. */
typedef struct {
    vl_bytes file;
    uint64_t offset;
    TIFF *tiff;
    char fault[MESSAGE_BYTES]; /* the first */
} reader;

static tmsize_t read_bytes(thandle_t handle, void *bytes, tmsize_t size)
{
    reader *self = handle;
    if (self->offset >= self->file.size)
        return 0;
    size_t count = VL_MIN((size_t)size, self->file.size - self->offset);
    memcpy(bytes, self->file.data + self->offset, count);
    self->offset += count;
    return (tmsize_t)count;
}

static tmsize_t write_nothing(thandle_t handle, void *bytes, tmsize_t size)
{
    (void)handle, (void)bytes, (void)size;
    return -1;
}

static toff_t seek(thandle_t handle, toff_t offset, int whence)
{
    reader *self = handle;
    self->offset = offset + (whence == SEEK_SET ? 0 : whence == SEEK_CUR ? self->offset : self->file.size);
    return self->offset;
}

static int close_nothing(thandle_t handle)
{
    (void)handle;
    return 0;
}

static toff_t file_size(thandle_t handle)
{
    return ((reader *)handle)->file.size;
}

/* Without this, some releases refuse small uncompressed tiles. */
static int map_file(thandle_t handle, void **start, toff_t *size)
{
    *start = (void *)((reader *)handle)->file.data;
    *size = file_size(handle);
    return true;
}

__attribute__((format(printf, 3, 0))) static void on_error(thandle_t handle, const char *function,
                                                           const char *format, va_list arguments)
{
    (void)function;
    reader *self = handle;
    if (self && !self->fault[0])
        vsnprintf(self->fault, sizeof self->fault, format, arguments);
}

/* Before release 4.5, libtiff has handlers only for the whole process. */
static void set_handlers(void)
{
    TIFFSetWarningHandler(NULL);
    TIFFSetErrorHandler(NULL);
    TIFFSetErrorHandlerExt(on_error);
}

static vl_status fail_damaged(const reader *self, vl_error *err)
{
    return vl_fail(err, VL_BAD_DATA, "the TIFF is cut off or damaged (%s)", self->fault);
}

static vl_status open_reader(reader *self, vl_bytes file, vl_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_handlers);
    *self = (reader){file};
    self->tiff = TIFFClientOpen("TIFF", "r", self, read_bytes, write_nothing, seek, close_nothing, file_size,
                                map_file, NULL);
    if (!self->tiff)
        return fail_damaged(self, err);
    self->fault[0] = '\0'; /* about a tag that the pixels do not need */
    return VL_OK;
}

static uint16_t short_tag(TIFF *tiff, uint32_t tag)
{
    uint16_t value = 0;
    TIFFGetFieldDefaulted(tiff, tag, &value);
    return value;
}

static uint32_t long_tag(TIFF *tiff, uint32_t tag)
{
    uint32_t value = 0;
    TIFFGetFieldDefaulted(tiff, tag, &value);
    return value;
}

static bool matches(vl_bytes file)
{
    return vl_is_tiff(file) || vl_bytes_have(file, 0, "II+\0", 4) || vl_bytes_have(file, 0, "MM\0+", 4);
}

static vl_status check_pieces(const reader *self, vl_error *err)
{
    TIFF *tiff = self->tiff;
    if (TIFFIsTiled(tiff) && TIFFTileSize64(tiff) > TILE_MAX_BYTES)
        return vl_fail(err, VL_BAD_DATA, "the TIFF has tiles over the limit of %d bytes", TILE_MAX_BYTES);
    uint32_t count = TIFFIsTiled(tiff) ? TIFFNumberOfTiles(tiff) : TIFFNumberOfStrips(tiff);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t offset = TIFFGetStrileOffset(tiff, i), size = TIFFGetStrileByteCount(tiff, i);
        if (size == 0 || offset > self->file.size || size > self->file.size - offset)
            return vl_fail(err, VL_BAD_DATA, "the TIFF is cut off");
    }
    return VL_OK;
}

static vl_orientation find_orientation(TIFF *tiff)
{
    uint16_t tag;
    if (TIFFGetField(tiff, TIFFTAG_ORIENTATION, &tag))
        return (vl_orientation)tag; /* libtiff keeps it in range */
    uint32_t size = 0;
    const uint8_t *xmp = NULL;
    TIFFGetField(tiff, TIFFTAG_XMLPACKET, &size, &xmp);
    return vl_find_orientation((vl_bytes){0}, (vl_bytes){xmp, size});
}

static vl_status describe(const reader *self, vl_image_header *header, vl_error *err)
{
    TIFF *tiff = self->tiff;
    char cause[MESSAGE_BYTES] = "its samples are signed, floating-point or 32-bit";
    if (short_tag(tiff, TIFFTAG_SAMPLEFORMAT) != SAMPLEFORMAT_UINT || !TIFFRGBAImageOK(tiff, cause))
        return vl_fail(err, VL_BAD_DATA, "this TIFF cannot be read (%s); convert it to PNG", cause);
    header->size = vl_header_extent(long_tag(tiff, TIFFTAG_IMAGELENGTH), long_tag(tiff, TIFFTAG_IMAGEWIDTH));
    header->orientation = find_orientation(tiff);
    return check_pieces(self, err);
}

static vl_status read_header(vl_bytes file, vl_image_header *header, vl_error *err)
{
    reader self;
    VL_TRY(open_reader(&self, file, err));
    vl_status status = describe(&self, header, err);
    TIFFClose(self.tiff);
    return status;
}

/* libtiff multiplies colours by their alpha unless it is told that they are so already. Returns what the
 * file says. */
static uint16_t keep_alpha_as_stored(TIFF *tiff)
{
    uint16_t count = 0, *kinds = NULL;
    TIFFGetFieldDefaulted(tiff, TIFFTAG_EXTRASAMPLES, &count, &kinds);
    uint16_t kind = count ? kinds[0] : EXTRASAMPLE_UNSPECIFIED;
    if (kind == EXTRASAMPLE_UNASSALPHA) {
        uint16_t *changed = vl_duplicate(kinds, count * sizeof *kinds);
        changed[0] = EXTRASAMPLE_ASSOCALPHA;
        TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, count, changed);
        free(changed);
    }
    return kind;
}

/* In place of libtiff's own, which keeps the high byte. */
static void put_grey16(TIFFRGBAImage *image, uint32_t *to, uint32_t x, uint32_t y, uint32_t width,
                       uint32_t height, int32_t from_skew, int32_t to_skew, unsigned char *samples)
{
    (void)image, (void)x, (void)y;
    for (const uint16_t *from = (uint16_t *)samples; height > 0; height--, from += from_skew, to += to_skew)
        for (uint32_t i = 0; i < width; i++)
            *to++ = *from++;
}

/* Gives RGBA words, or says that they are grey samples. */
static bool read_words(TIFF *tiff, uint32_t *words, bool *is_grey16)
{
    TIFFRGBAImage image;
    char cause[MESSAGE_BYTES];
    if (!TIFFRGBAImageBegin(&image, tiff, true, cause))
        return false;
    image.req_orientation = image.orientation; /* libtiff can flip a picture but not turn it */
    *is_grey16 = image.isContig && image.samplesperpixel == 1 && image.bitspersample == 16 &&
                 image.photometric == PHOTOMETRIC_MINISBLACK;
    if (*is_grey16)
        image.put.contig = put_grey16;
    bool is_read = TIFFRGBAImageGet(&image, words, image.width, image.height);
    TIFFRGBAImageEnd(&image);
    return is_read;
}

static vl_status decode(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err)
{
    reader self;
    VL_TRY(open_reader(&self, file, err));
    size_t count = vl_extent_bytes(header->size) / 3;
    uint16_t alpha = keep_alpha_as_stored(self.tiff);
    uint32_t *words = vl_allocate(count, sizeof *words);
    raster->pixels = (uint8_t *)words;
    bool is_grey16 = false, is_read = read_words(self.tiff, words, &is_grey16);
    TIFFClose(self.tiff);
    if (!is_read || self.fault[0])
        return fail_damaged(&self, err);
    if (is_grey16) {
        for (size_t i = 0; i < count; i++)
            memcpy(raster->pixels + i * sizeof(uint16_t), &(uint16_t){(uint16_t)words[i]}, sizeof(uint16_t));
        vl_grey16_to_rgb(raster->pixels, count);
        return VL_OK;
    }
    raster->has_alpha = true;
    raster->is_multiplied = alpha == EXTRASAMPLE_ASSOCALPHA;
    for (size_t i = 0; i < count && alpha == EXTRASAMPLE_UNSPECIFIED; i++)
        raster->pixels[i * 4 + 3] = 255;
    return VL_OK;
}

const vl_image_format vl_tiff_format = {matches, read_header, NULL, decode, .always_upright = true};
