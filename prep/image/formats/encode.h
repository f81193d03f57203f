/* Pictures as files. */
#pragma once

#include "prep/image/pixels/pixels.h"

/* These two replace the buffer's content. The JPEG keeps colour at full resolution; quality is 1 to 100. */
vl_status vl_image_encode_jpeg(const vl_image *image, int quality, vl_buffer *out, vl_error *err);
vl_status vl_image_encode_png(const vl_image *image, vl_buffer *out, vl_error *err);
