/* The parsers that vltune has of its own for images: EXIF, XMP, signatures and the formats' headers. */
#include "prep/image/formats/format.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void read_header(const vl_image_format *format, vl_bytes file)
{
    vl_image_header header = {.orientation = VL_ORIENT_KEEP};
    vl_error err;
    if (format->read_header(file, &header, &err) == VL_OK)
        VL_ASSERT(header.data_offset <= file.size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    vl_bytes bytes = {data, size};
    vl_orientation orientation = vl_find_orientation(bytes, bytes);
    VL_ASSERT(orientation >= VL_ORIENT_KEEP && orientation <= VL_ORIENT_TURN_LEFT);
    const vl_image_format *format;
    vl_image_format_find(bytes, &format, &(vl_error){0});
    read_header(&vl_heif_format, bytes);
    read_header(&vl_pdf_format, bytes);
    read_header(&vl_jpeg_format, bytes);
    read_header(&vl_png_format, bytes);
    read_header(&vl_gif_format, bytes);
    read_header(&vl_bmp_format, bytes);
    return 0;
}
