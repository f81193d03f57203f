/* A picture in memory, as 8-bit RGB. */
#pragma once

#include "shared/base/memory.h"

enum { VL_IMAGE_MAX_PIXELS = 1 << 28 }; /* 16,384 x 16,384; larger ones are refused from their header */

typedef struct {
    int32_t height, width;
} vl_extent;

typedef struct {
    vl_extent size;
    uint8_t *pixels; /* height x width x RGB without padding; release with free() */
} vl_image;

static inline size_t vl_extent_bytes(vl_extent size)
{
    return (size_t)size.height * (size_t)size.width * 3;
}

static inline bool vl_extent_equal(vl_extent a, vl_extent b)
{
    return a.height == b.height && a.width == b.width;
}

/* Room for pixels, not zeroed; release with free(). One too large for malloc to reuse gets huge pages. */
uint8_t *vl_pixels_allocate(size_t size);
