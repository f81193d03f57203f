/* The kernel that makes gradients of the float32 sums of Hopper's backward pass. */
#pragma once

#include "kernels/cuda/attention/sm90/sums.cuh"
#include "kernels/cuda/rotary.cuh"

namespace attention::sm90
{

/* Sums that become a gradient. */
template <int WIDTH> struct rounding {
    schedule tiles;
    tile_array<sum_tile<WIDTH>> sums;
    vl_tensor gradient, angles; /* the angles are optional */
    float scale;
};

/* Of the queries, the keys and the values. */
template <int WIDTH> struct roundings {
    rounding<WIDTH> parts[3];
    tile_array<query_tile_turns> query_turns;
};

/* What a quad added to one piece: eight columns of two rows. */
struct quad_sums {
    chunk<false> rows[2];

    __device__ quad_sums(const sum_piece &piece, int quad, float scale)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float4 values = piece.lanes[4 * quad + i];
            rows[0].values[2 * i] = values.x * scale, rows[0].values[2 * i + 1] = values.y * scale;
            rows[1].values[2 * i] = values.z * scale, rows[1].values[2 * i + 1] = values.w * scale;
        }
    }
};

/* A thread takes a quad's sums in two pieces, which with angles are those that rotate together. */
template <int WIDTH>
__device__ void round_tile(const vl_attention &a, const rounding<WIDTH> &r, const work &w, peak &written)
{
    constexpr int PAIRS = WIDTH / 16;
    int quad = threadIdx.x / PAIRS % 8, strip = threadIdx.x / (8 * PAIRS);
    int column = threadIdx.x % PAIRS * CHUNK, distance = (r.angles.data ? a.head_size : WIDTH) / 2;
    if (column >= distance)
        return;
    int top = w.row + 16 * strip + quad, rows = row_count(w.span, r.sums.of),
        first = first_row(w.span, r.sums.of);
    float4 angles[2][4]; /* of both rows: cosines, then sines. All loads start before any is used. */
    if (r.angles.data)
#pragma unroll
        for (int i = 0; i < 8; i++)
            angles[i / 4][i % 4] = reinterpret_cast<const float4 *>(address<float>(
                r.angles, {first + min(top + i / 4 * 8, rows - 1), column + i / 2 % 2 * distance}))[i % 2];
    const sum_piece *pieces = r.sums.at(w, w.head, w.row).strips[strip];
    quad_sums low(pieces[column / CHUNK], quad, r.scale),
        high(pieces[(column + distance) / CHUNK], quad, r.scale);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = first + top + 8 * half;
        if (top + 8 * half >= rows)
            return;
        auto write = [&](int in_head, const float(&values)[CHUNK]) {
            place at = {row, w.head * a.head_size + in_head, a.head_size - in_head};
            written.see<true>(values, at);
            store<true>(r.gradient, at, values);
        };
        if (r.angles.data) {
            rotated_chunks rotated(low.rows[half], high.rows[half], joined(angles[half][0], angles[half][1]),
                                   joined(angles[half][2], angles[half][3]), -1);
            write(column, rotated.low);
            write(column + distance, rotated.high);
        } else {
            write(column, low.rows[half].values);
            write(column + distance, high.rows[half].values);
        }
    }
}

/* A block for each item of each part. They start once every block of the backward kernel has, by which time
 * the turns are cleared. A block whose head is finished waits no longer, so most of the queries are rounded
 * by multiprocessors that have run out of items. The queries' last block always waits for the whole backward
 * kernel, since the next kernel waits for this one alone. */
template <int WIDTH>
__global__ void __launch_bounds__(2 * WIDTH)
    round_sums(const __grid_constant__ vl_attention a, const __grid_constant__ roundings<WIDTH> all)
{
    const rounding<WIDTH> *part = all.parts;
    int item = blockIdx.x;
    bool early = item < part->tiles.items - 1;
    for (; item >= part->tiles.items; part++)
        item -= part->tiles.items;
    if (!early)
        await_earlier_kernels();
    peak written;
    if (work w = part->tiles.find(item); w.row >= 0) {
        int adders = ADDERS * ((w.span.keys + SUM_KEYS - 1) / SUM_KEYS);
        if (early && !all.query_turns.at(w, w.head, 0).finished.has_come(adders))
            await_earlier_kernels();
        round_tile(a, *part, w, written);
    }
    written.report(part->gradient.largest);
}

} // namespace attention::sm90
