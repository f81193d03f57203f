/* Memory for pixels. Fresh pages cost a fault each, which can take as long as decoding into them. */
#include "prep/image/image.h"

#include <malloc.h>
#include <sys/mman.h>

enum { REUSED_MAX_BYTES = 32 * VL_MIB }; /* the highest threshold that glibc takes */
enum { HUGE_PAGE_BYTES = 2 * VL_MIB };

uint8_t *vl_pixels_allocate(size_t size)
{
    uint8_t *pixels = vl_allocate_raw(size, 1);
    if (size >= REUSED_MAX_BYTES) {
        size_t skipped = -(uintptr_t)pixels % HUGE_PAGE_BYTES;
        madvise(pixels + skipped, (size - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    }
    return pixels;
}

void vl_image_tune_allocator(void)
{
#ifdef __GLIBC__
    mallopt(M_MMAP_THRESHOLD, REUSED_MAX_BYTES);
    mallopt(M_TRIM_THRESHOLD, 128 * VL_MIB);
    mallopt(M_TOP_PAD, 16 * VL_MIB);
#endif
}
