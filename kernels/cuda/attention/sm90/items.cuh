/* Blocks that stay on their multiprocessors and draw a schedule's items from a counter, so that one item's
 * tiles load while the item before it is finished. */
#pragma once

#include "kernels/cuda/attention/sm90/tiles.cuh"

namespace attention::sm90
{

struct item_source {
    schedule tiles;
    unsigned *drawn;
    int blocks;
    int dealt; /* so many items go to the blocks of their numbers, and are not drawn */

    /* An item that `waits` for earlier ones is never dealt, since a block may start only once others end. */
    item_source(const vl_kernels *k, const schedule &tiles, bool waits = false)
        : tiles(tiles), drawn(vl_cuda_state(k)->draws),
          blocks(VL_MIN(tiles.items, vl_cuda_state(k)->processors)), dealt(waits ? 0 : blocks)
    {
    }

    __device__ int first() const
    {
        return dealt ? int(blockIdx.x) : next();
    }

    /* Each block draws once in vain, and the last of those draws brings the counter round to 0. */
    __device__ int next() const
    {
        return dealt + int(atomicInc(drawn, unsigned(tiles.items - dealt + blocks - 1)));
    }
};

/* Hands items from the loading thread to the other warps. Each comes with the tiles that stay in shared
 * memory for the whole of it. */
struct item_queue {
    ring<1> own_tiles;
    work items[2]; /* an item is still read after its tiles are released */

    /* For the loading thread. Calls `load(item, announce)`, which calls `announce(bytes)` once, for the
     * barrier on which to load the item's own tiles. */
    template <typename Load> __device__ void draw(const item_source &source, Load load)
    {
        uint32_t count = 0;
        auto announce = [&](const work &w, int bytes) -> barrier & {
            barrier &full = own_tiles.await_empty(count);
            items[count++ % 2] = w;
            full.arrive_expecting(bytes);
            return full;
        };
        for (int item = source.first(); item < source.tiles.items; item = source.next())
            if (work w = source.tiles.find(item); w.row >= 0)
                load(w, [&](int bytes) -> barrier & { return announce(w, bytes); });
        announce(work{{}, 0, 0, -1}, 0);
    }

    /* For the other warps. Calls `process(item)`, which calls release() once. */
    template <typename Process> __device__ void each(Process process)
    {
#pragma unroll 1
        for (uint32_t count = 0;; count++) {
            own_tiles.await_full(count);
            const work &w = items[count % 2];
            if (uniform(w.row) < 0)
                return;
            process(w);
        }
    }

    __device__ void release()
    {
        own_tiles.release(0);
    }
};

} // namespace attention::sm90
