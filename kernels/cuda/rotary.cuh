/* Rotary positions, a chunk at a time: for a kernel of their own, and for those that they follow. */
#pragma once

#include "kernels/cuda/elements.cuh"

/* The chunks at one place in the two halves of a head. A `direction` of -1 is the inverse. fmaf() fixes which
 * product is fused, so that every copy of this code rounds alike. */
struct rotated_chunks {
    float low[CHUNK], high[CHUNK];

    template <typename Chunk>
    __device__ rotated_chunks(const Chunk &x, const Chunk &y, const chunk<false> &cosines,
                              const chunk<false> &sines, float direction)
    {
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            low[i] = fmaf(x[i], cosines[i], -y[i] * (direction * sines[i]));
            high[i] = fmaf(y[i], cosines[i], x[i] * (direction * sines[i]));
        }
    }
};

/* Whether each half of a row of angles is made of whole, aligned chunks. */
static inline bool angles_fast(vl_tensor angles)
{
    return angles.columns % (2 * CHUNK) == 0 && rows_aligned(angles);
}
