/* The parsers that vltune has of its own for images: EXIF and TIFF tags, and the JPEG and PNG headers. */
#include "prep/image/formats/exif.h"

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
    vl_orientation orientation = vl_exif_orientation(bytes);
    VL_ASSERT(orientation >= VL_ORIENT_KEEP && orientation <= VL_ORIENT_TURN_LEFT);
    VL_ASSERT(vl_tiff_tag(bytes, VL_TAG_WIDTH) >= -1);
    uint8_t *copy = vl_duplicate(data, size);
    vl_tiff_keep_tags(copy, size, &(uint16_t){VL_TAG_WIDTH}, 1);
    free(copy);
    read_header(&vl_jpeg_format, bytes);
    read_header(&vl_png_format, bytes);
    read_header(&vl_gif_format, bytes);
    read_header(&vl_bmp_format, bytes);
    read_header(&vl_tiff_format, bytes);
    return 0;
}
