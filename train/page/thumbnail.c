#include "train/page/thumbnail.h"

#include "shared/text/html.h"

#include <stdio.h>
#include <stdlib.h>

#include <jpeglib.h> /* after stdio.h, which it needs */

enum { LONGEST_SIDE = 768, QUALITY = 85 };

/* Each pixel is the mean of a square of `factor` by `factor`, or of what the picture has of one. */
static void shrink_row(const vl_medium *medium, const uint8_t *pixels, int64_t factor, int64_t top,
                       uint8_t *row)
{
    int64_t bottom = VL_MIN(top + factor, medium->height);
    for (int64_t left = 0; left < medium->width; left += factor) {
        int64_t right = VL_MIN(left + factor, medium->width), area = (bottom - top) * (right - left);
        for (int channel = 0; channel < 3; channel++) {
            int64_t sum = area / 2;
            for (int64_t y = top; y < bottom; y++)
                for (int64_t x = left; x < right; x++)
                    sum += pixels[(y * medium->width + x) * 3 + channel];
            *row++ = (uint8_t)(sum / area);
        }
    }
}

char *vl_thumbnail(const vl_medium *medium, int32_t frame)
{
    const uint8_t *pixels = medium->pixels + vl_medium_bytes(medium) / medium->frames * frame;
    int64_t factor = vl_divide_up(VL_MAX(medium->width, medium->height), LONGEST_SIDE);
    unsigned char *bytes = NULL;
    unsigned long size = 0;
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    jpeg_create_compress(&jpeg);
    jpeg_mem_dest(&jpeg, &bytes, &size);
    jpeg.image_width = (JDIMENSION)vl_divide_up(medium->width, factor);
    jpeg.image_height = (JDIMENSION)vl_divide_up(medium->height, factor);
    jpeg.input_components = 3;
    jpeg.in_color_space = JCS_RGB;
    jpeg_set_defaults(&jpeg);
    jpeg_set_quality(&jpeg, QUALITY, TRUE);
    jpeg_start_compress(&jpeg, TRUE);
    uint8_t row[3 * LONGEST_SIDE];
    for (int64_t top = 0; top < medium->height; top += factor) {
        shrink_row(medium, pixels, factor, top, row);
        jpeg_write_scanlines(&jpeg, (JSAMPROW[]){row}, 1);
    }
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    vl_buffer source = {0};
    vl_append_data_uri(&source, "image/jpeg", bytes, size);
    free(bytes);
    return source.data;
}
