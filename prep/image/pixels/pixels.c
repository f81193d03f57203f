/* Memory for pixels. Fresh pages cost a fault each, which can take as long as decoding into them. */

#include "prep/image/pixels/pixels.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE_BYTES = 2 * VL_MIB };

uint8_t *vl_pixels_allocate(size_t size)
{
    uint8_t *pixels = vl_allocate_raw(size, 1);
    if (size >= VL_REUSED_MAX_BYTES) {
        size_t skipped = -(uintptr_t)pixels % HUGE_PAGE_BYTES;
        madvise(pixels + skipped, (size - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    }
    return pixels;
}

vl_extent vl_orient_extent(vl_extent size, vl_orientation orientation)
{
    return vl_orient_transposes(orientation) ? (vl_extent){size.width, size.height} : size;
}

void vl_orient_pixels(const uint8_t *from, size_t stride, vl_extent size, vl_orientation orientation,
                      uint8_t *to)
{
    enum { STRIP = 64 }; /* so few stored rows stay in the cache while a transposed strip is written */
    bool transposed = vl_orient_transposes(orientation);
    ptrdiff_t right = 3, down = (ptrdiff_t)stride;
    if (vl_orient_mirrors_across(orientation)) {
        from += (size.width - 1) * right;
        right = -right;
    }
    if (vl_orient_mirrors_down(orientation)) {
        from += (size.height - 1) * down;
        down = -down;
    }
    ptrdiff_t x_step = transposed ? down : right, y_step = transposed ? right : down;
    vl_extent upright = vl_orient_extent(size, orientation);
    ptrdiff_t strip = transposed ? STRIP : upright.width;
    for (ptrdiff_t left = 0; left < upright.width; left += strip)
        for (ptrdiff_t y = 0; y < upright.height; y++)
            for (ptrdiff_t x = left; x < VL_MIN(left + strip, upright.width); x++)
                memcpy(to + (y * upright.width + x) * 3, from + (y * y_step + x * x_step), 3);
}

void vl_image_orient(vl_image *image, vl_orientation orientation)
{
    if (orientation == VL_ORIENT_KEEP)
        return;
    uint8_t *pixels = vl_pixels_allocate(vl_extent_bytes(image->size));
    vl_orient_pixels(image->pixels, (size_t)image->size.width * 3, image->size, orientation, pixels);
    free(image->pixels);
    *image = (vl_image){vl_orient_extent(image->size, orientation), pixels};
}
