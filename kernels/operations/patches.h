/* Normalising pixels and cutting them into patches. */
#pragma once

#include "kernels/profile.h"

/* One picture or clip, 8-bit RGB, to rows of channel x time x y x x values. Rows go by time, then by blocks
 * of merge x merge patches. A last frame repeats to fill its patch. */
typedef struct {
    const uint8_t *pixels;
    int frames, height, width;
    int patch_size, temporal_patch_size, merge_size;
    float mean[3], deviation[3]; /* of values in 0..1 */
} vl_patching;

typedef struct vl_patches_kernels {
    void (*cut)(const vl_kernels *k, vl_tensor out, const vl_patching *patching);
} vl_patches_kernels;

/* Zeroes the spare columns of `out`. */
static inline void vl_op_patches(const vl_kernels *k, vl_tensor out, const vl_patching *patching)
{
    double pixel_bytes = 3.0 * patching->frames * patching->height * patching->width;
    if (!vl_begin_pass(k, "patches", out, vl_bytes_of(out) + pixel_bytes))
        return;
    k->patches->cut(k, out, patching);
    vl_end(k);
}
