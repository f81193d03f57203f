/* Tiles that the copy engine fills with a span's rows of one head. */
#pragma once

#include "kernels/cuda/attention/heads.cuh"
#include "kernels/cuda/tensor_cores/tiles.cuh"

#include <cuda.h>

namespace attention::sm90
{

using namespace hopper;

/* Rows beyond a span may hold NaN, which a weight of zero would not cancel, so a copy must stop at the span's
 * end, and the engine knows only a dimension's end. A map therefore has three dimensions that each step by
 * rows: one of FAR rows, whose end is laid on the span's; one that moves it there; and one whose stride is
 * negative, modulo 2^64, and takes the FAR rows off again. The other two are the column and the head. */
constexpr int FAR = 1 << 30;

/* For copies of `rows` x `columns` values of one head. */
CUtensorMap map_heads(const vl_kernels *k, const vl_tensor &x, int heads, int head_size, int rows,
                      int columns);

template <int ROWS, int WIDTH> struct tile : hopper::tile<ROWS, WIDTH> {
    using plain_tile = hopper::tile<ROWS, WIDTH>;

    static CUtensorMap map(const vl_kernels *k, const vl_attention &a, const vl_tensor &x, int heads)
    {
        return map_heads(k, x, heads, a.head_size, ROWS, plain_tile::PANEL);
    }

    /* One thread starts the copy. What lies beyond the span or the head becomes zeros. */
    __device__ void load(const CUtensorMap &from, const vl_attention_span &span, side of, int head, int row,
                         barrier &done)
    {
        int rows = row_count(span, of);
#pragma unroll
        for (int panel = 0; panel < plain_tile::PANELS; panel++)
            asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes "
                         "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(this->panels[panel])),
                         "l"(&from), "r"(panel * plain_tile::PANEL), "r"(head), "r"(FAR - rows + row),
                         "r"(first_row(span, of) + rows), "r"(FAR), "r"(shared_address(&done))
                         : "memory");
    }
};

} // namespace attention::sm90
