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

/* Turning and mirroring, by the numbers of EXIF's Orientation tag. */

/* What must be done to the stored picture. */
typedef enum {
    VL_ORIENT_KEEP = 1,
    VL_ORIENT_MIRROR,
    VL_ORIENT_TURN_HALF,
    VL_ORIENT_MIRROR_DOWN,
    VL_ORIENT_TRANSPOSE,
    VL_ORIENT_TURN_RIGHT,
    VL_ORIENT_TRANSVERSE,
    VL_ORIENT_TURN_LEFT,
} vl_orientation;

/* Each is up to three steps, in this order. */
static inline bool vl_orient_mirrors_across(vl_orientation orientation)
{
    return orientation == VL_ORIENT_MIRROR || orientation == VL_ORIENT_TURN_HALF ||
           orientation == VL_ORIENT_TRANSVERSE || orientation == VL_ORIENT_TURN_LEFT;
}

static inline bool vl_orient_mirrors_down(vl_orientation orientation)
{
    return orientation == VL_ORIENT_MIRROR_DOWN || orientation == VL_ORIENT_TURN_HALF ||
           orientation == VL_ORIENT_TRANSVERSE || orientation == VL_ORIENT_TURN_RIGHT;
}

static inline bool vl_orient_transposes(vl_orientation orientation)
{
    return orientation >= VL_ORIENT_TRANSPOSE;
}

vl_extent vl_orient_extent(vl_extent size, vl_orientation orientation);
/* `size` is that of `from`. */
void vl_orient_pixels(const uint8_t *from, size_t stride, vl_extent size, vl_orientation orientation,
                      uint8_t *to);
void vl_image_orient(vl_image *image, vl_orientation orientation);
