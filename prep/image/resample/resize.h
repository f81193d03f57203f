/* Resampling, with the same bytes on every CPU. */
#pragma once

#include "prep/image/pixels/pixels.h"

typedef enum {
    VL_FILTER_BICUBIC,       /* Pillow's, byte for byte */
    VL_FILTER_LANCZOS,       /* Pillow's, byte for byte */
    VL_FILTER_BICUBIC_FLOAT, /* torchvision's antialiased one, which rounds only once; for video frames */
} vl_filter;

typedef struct {
    int32_t top, left;
    vl_extent size;
} vl_box;

typedef enum { VL_SIMD_NONE, VL_SIMD_AVX2, VL_SIMD_AVX512 } vl_simd;

/* Replaces the image by its resized self. Costs nothing if it has that size. */
void vl_image_resize(vl_image *image, vl_extent size, vl_filter filter);
/* The same for a part of the image, as Pillow's crop() and then resize(). */
void vl_image_crop_resize(vl_image *image, vl_box box, vl_extent size, vl_filter filter);

/* A resize between two sizes, worked out once for many pictures. For one thread at a time. */
typedef struct vl_resizer vl_resizer;

vl_simd vl_simd_best(void); /* of this CPU */
vl_resizer *vl_resizer_create(vl_extent from, vl_extent to, vl_filter filter, vl_simd simd);
/* Rows of `from` lie `stride` bytes apart; those of `to` have no padding. */
void vl_resizer_run(vl_resizer *resizer, const uint8_t *from, size_t stride, uint8_t *to);
/* The same for a picture that is never whole in memory. After the start, write each of its rows in turn into
 * the room, and have it taken. */
void vl_resizer_start(vl_resizer *resizer, uint8_t *to);
uint8_t *vl_resizer_room(vl_resizer *resizer);
void vl_resizer_take(vl_resizer *resizer);
void vl_resizer_destroy(vl_resizer *resizer);
