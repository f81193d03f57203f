/* GIF and BMP: the headers are read here, and the FFmpeg module decodes the first picture. */
#include "prep/image/formats/module.h"

#include <stdlib.h>

static vl_lazy_module ffmpeg = {
    "libvltune-video.so", "vl_picture_module_start", VL_PICTURE_MODULE_VERSION,
    "GIF and BMP need the FFmpeg module; install libavformat-dev, libavcodec-dev and libswscale-dev"};

static vl_status decode(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err)
{
    return vl_module_decode(&ffmpeg, file, header, raster, err);
}

static bool matches_gif(vl_bytes file)
{
    return vl_bytes_have(file, 0, "GIF87a", 6) || vl_bytes_have(file, 0, "GIF89a", 6);
}

/* Where a colour table that may follow `at` ends. */
static size_t skip_gif_colours(size_t at, uint8_t flags)
{
    return flags & 0x80 ? at + ((size_t)6 << (flags & 7)) : at;
}

/* FFmpeg fills in what a GIF lacks without a word. */
static bool has_whole_gif_picture(vl_bytes file)
{
    enum { SCREEN_BYTES = 13, DESCRIPTOR_BYTES = 10, PICTURE = ',' };
    if (file.size < SCREEN_BYTES)
        return false;
    for (size_t at = skip_gif_colours(SCREEN_BYTES, file.data[10]); at + DESCRIPTOR_BYTES < file.size; at++) {
        bool is_picture = file.data[at] == PICTURE;
        at = is_picture ? skip_gif_colours(at + DESCRIPTOR_BYTES, file.data[at + 9]) + 1 : at + 2;
        while (at < file.size && file.data[at] != 0)
            at += 1 + (size_t)file.data[at];
        if (is_picture)
            return at <= file.size;
    }
    return false;
}

static vl_status read_gif_header(vl_bytes file, vl_image_header *header, vl_error *err)
{
    if (!has_whole_gif_picture(file))
        return vl_fail(err, VL_BAD_DATA, "the GIF is cut off");
    header->size = vl_header_extent(vl_little_endian(file.data + 8, 2), vl_little_endian(file.data + 6, 2));
    return vl_module_read_header(&ffmpeg, file, header, err);
}

static bool matches_bmp(vl_bytes file)
{
    return vl_bytes_have(file, 0, "BM", 2) && vl_bytes_have(file, 15, "\0\0\0", 3);
}

static vl_status read_bmp_header(vl_bytes file, vl_image_header *header, vl_error *err)
{
    enum { LEAST_BYTES = 26, OS2_HEADER_BYTES = 12 };
    if (file.size < LEAST_BYTES || vl_little_endian(file.data + 2, 4) > file.size)
        return vl_fail(err, VL_BAD_DATA, "the BMP is cut off");
    int side_bytes = file.data[14] == OS2_HEADER_BYTES ? 2 : 4;
    int32_t height =
        (int32_t)vl_little_endian(file.data + 18 + side_bytes, side_bytes); /* negative: top first */
    header->size = vl_header_extent(llabs(height), vl_little_endian(file.data + 18, side_bytes));
    return vl_module_read_header(&ffmpeg, file, header, err);
}

static vl_status decode_bmp(vl_bytes file, const vl_image_header *header, vl_raster *raster, vl_error *err)
{
    enum { COMPRESSION_FIELD = 30 };
    VL_TRY(decode(file, header, raster, err));
    if (vl_bytes_have(file, COMPRESSION_FIELD, "\0\0\0\0",
                      4)) /* without bit masks, a fourth byte is padding */
        for (size_t i = 0; i < vl_extent_bytes(header->size) / 3; i++)
            raster->pixels[i * 4 + 3] = 255;
    return VL_OK;
}

const vl_image_format vl_gif_format = {matches_gif, read_gif_header, NULL, decode};
const vl_image_format vl_bmp_format = {matches_bmp, read_bmp_header, NULL, decode_bmp};
