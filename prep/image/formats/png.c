/* PNG through libpng. As in Pillow, gamma and colour profiles are ignored. */
#include "prep/image/formats/png.h"

#include <png.h>
#include <string.h>

enum { IHDR_BYTES = 13 };

static bool matches(vl_bytes file)
{
    return vl_bytes_have(file, 0, "\x89PNG\r\n\x1a\n", VL_PNG_SIGNATURE_BYTES);
}

static vl_status read_header(vl_bytes file, vl_image_header *header, vl_error *err)
{
    for (size_t at = VL_PNG_SIGNATURE_BYTES; at + 8 <= file.size;) {
        if (vl_bytes_have(file, at + 4, "IDAT", 4)) {
            header->data_offset = at;
            header->orientation = vl_png_orientation(file);
            return VL_OK;
        }
        vl_bytes chunk = {file.data + at + 8, vl_big_endian(file.data + at, 4)};
        if (at + VL_PNG_CHUNK_FRAME_BYTES + chunk.size > file.size)
            break;
        if (at == VL_PNG_SIGNATURE_BYTES && vl_bytes_have(file, at + 4, "IHDR", 4) &&
            chunk.size == IHDR_BYTES)
            header->size = vl_header_extent(vl_big_endian(chunk.data + 4, 4), vl_big_endian(chunk.data, 4));
        at += VL_PNG_CHUNK_FRAME_BYTES + chunk.size;
    }
    return vl_fail(err, VL_BAD_DATA, "the PNG is cut off in its header");
}

static bool shows_end(vl_bytes end)
{
    return memmem(end.data, end.size, "IEND\xae\x42\x60\x82", 8) != NULL;
}

typedef struct {
    vl_bytes rest;
    bool file_ended, is_grey16;
    vl_error *err;
} reading;

static void on_error(png_structp png, png_const_charp message)
{
    reading *self = png_get_error_ptr(png);
    vl_error_set(self->err, VL_BAD_DATA, "the PNG is unreadable (%s)", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, png_const_charp message)
{
    (void)png;
    (void)message;
}

static void give_bytes(png_structp png, png_bytep bytes, size_t size)
{
    reading *self = png_get_io_ptr(png);
    self->file_ended = size > self->rest.size;
    if (self->file_ended)
        png_error(png, "cut off");
    memcpy(bytes, self->rest.data, size);
    self->rest = (vl_bytes){self->rest.data + size, self->rest.size - size};
}

static void read_pixels(png_structp png, png_infop info, vl_raster *raster)
{
    png_set_user_limits(png, VL_IMAGE_MAX_PIXELS, VL_IMAGE_MAX_PIXELS);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL,
                                -1); /* skips all that pixels do not need */
    png_read_info(png, info);
    reading *self = png_get_io_ptr(png);
    self->is_grey16 = png_get_color_type(png, info) == PNG_COLOR_TYPE_GRAY &&
                      png_get_bit_depth(png, info) == 16 && !png_get_valid(png, info, PNG_INFO_tRNS);
    if (self->is_grey16) {
        png_set_swap(png);
    } else {
        png_set_expand(png);
        png_set_strip_16(png);
        png_set_gray_to_rgb(png);
    }
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);

    size_t height = png_get_image_height(png, info), stride = png_get_rowbytes(png, info);
    raster->has_alpha = png_get_channels(png, info) == 4;
    raster->pixels = vl_allocate(height, self->is_grey16 ? stride / 2 * 3 : stride);
    for (int pass = 0; pass < passes; pass++)
        for (size_t y = 0; y < height; y++)
            png_read_row(png, raster->pixels + y * stride, NULL);
}

static bool try_reading(png_structp png, png_infop info, vl_raster *raster)
{
    if (setjmp(png_jmpbuf(png)))
        return false;
    read_pixels(png, info, raster);
    return true;
}

static vl_status decode(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err)
{
    if (vl_png_decode_fast(file, header, raster))
        return VL_OK;
    reading self = {.rest = file, .err = err};
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &self, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    VL_ASSERT(png && info);
    png_set_read_fn(png, &self, give_bytes);
    bool whole = try_reading(png, info, raster);
    png_destroy_read_struct(&png, &info, NULL);
    if (self.is_grey16 && raster->pixels)
        vl_grey16_to_rgb(raster->pixels, vl_extent_bytes(header->size) / 3);
    raster->is_cut_off = self.file_ended && raster->pixels;
    return whole || raster->is_cut_off ? VL_OK : VL_BAD_DATA;
}

const vl_image_format vl_png_format = {matches, read_header, shows_end, decode, vl_png_ends_plainly};

vl_status vl_image_encode_png(const vl_image *image, vl_buffer *out, vl_error *err)
{
    png_image png = {.version = PNG_IMAGE_VERSION,
                     .width = (png_uint_32)image->size.width,
                     .height = (png_uint_32)image->size.height,
                     .format = PNG_FORMAT_RGB};
    png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
    vl_buffer_truncate(out, 0);
    if (!png_image_write_to_memory(&png, vl_buffer_extend(out, size), &size, 0, image->pixels, 0, NULL))
        return vl_fail(err, VL_BAD_DATA, "cannot encode a PNG: %s", png.message);
    vl_buffer_truncate(out, size);
    return VL_OK;
}
