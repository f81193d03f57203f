/* Rotary position embeddings (RoPE), with positions on one axis or several. */
#pragma once

#include "kernels/profile.h"

typedef struct vl_rotary_kernels {
    void (*angles)(const vl_kernels *k, vl_tensor angles, vl_tensor positions, const int32_t *axes,
                   const float *frequencies);
    void (*rotate)(const vl_kernels *k, vl_tensor x, int head_size, vl_tensor angles, bool inverse);
} vl_rotary_kernels;

/* `angles` is float32, rows x head_size: the cosines, then the sines, of
 * positions[axes[i]][row] * frequencies[i]. `positions` is float32, axes x rows. */
static inline void vl_op_rotary_angles(const vl_kernels *k, vl_tensor angles, vl_tensor positions,
                                       const int32_t *axes, const float *frequencies)
{
    if (!vl_begin_pass(k, "rotary_angles", angles, vl_bytes_of(angles)))
        return;
    k->rotary->angles(k, angles, positions, axes, frequencies);
    vl_end(k);
}

/* Rotates the start of every head of x in place: as many columns as `angles` has, as two halves. The inverse
 * is the backward pass. If that leaves a rest, x has no `largest`. */
static inline void vl_op_rotary(const vl_kernels *k, vl_tensor x, int head_size, vl_tensor angles,
                                bool inverse)
{
    if (!vl_begin_pass(k, "rotary", x,
                       2 * vl_bytes_of(x) * (double)angles.columns / head_size + vl_bytes_of(angles)))
        return;
    k->rotary->rotate(k, x, head_size, angles, inverse);
    vl_end(k);
}
