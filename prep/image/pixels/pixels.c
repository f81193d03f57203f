/* Memory for pixels. Fresh pages cost a fault each, which can take as long as decoding into them. */
#include "prep/image/pixels/pixels.h"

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
