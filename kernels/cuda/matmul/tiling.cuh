/* How pipeline.cuh cuts a result into tiles, and in which order its clusters take them. */
#pragma once

#include "kernels/cuda/matmul/steps.cuh"

namespace pipeline
{

constexpr int SIDE = TILE_COLUMNS / 2;

/* A tile has a left and a right side. They are neighbours, unless the result's columns are paired: then runs
 * of left and right columns alternate, and a tile's own columns count the left ones alone. */
struct job {
    CUtensorMap a, b;
    CUtensorMap b_parts[PANEL / CHUNK]; /* copies of 8, 16, ... lines, for runs that end inside panels */
    vl_matmul matmul;
    unsigned *draws;
    int steps, down, across; /* steps in a sum; clusters' tiles in the result */
    int band;                /* clusters go down a band of so many tiles before across */
    int tile_spacing, side_spacing, left_columns;
    int depth; /* of a sum, in which two FP8 codes count as one */
    bool by_parts;
    uint32_t inverse_of_run; /* times 2^32, rounded up; 0 if there is one run */

    __device__ int in_result(int column, int side) const
    {
        return column + (int(__umulhi(column, inverse_of_run)) + side) * side_spacing;
    }
};

struct corner {
    int row, column;

    __device__ corner(const job &work, int tile)
    {
        int band = tile / (work.band * work.across), within = tile % (work.band * work.across);
        int height = min(work.band, work.down - band * work.band);
        row = ((band * work.band + within % height) * CLUSTER + cluster_rank()) * TILE_ROWS;
        column = within / height * work.tile_spacing;
    }
};

/* Calls `body(tile, the number of tiles before it)`, for a whole warp or for the loading thread alone. A
 * cluster's first tile is its own number. */
template <bool WHOLE_WARP, typename Body>
__device__ void each_tile(tile_queue &queue, const job &work, Body body)
{
    uint32_t draw = 0;
    int tile = blockIdx.x / CLUSTER;
    do {
        body(tile, draw);
        tile = WHOLE_WARP ? hopper::uniform(queue.await(draw++)) : queue.await(draw++);
    } while (tile < work.down * work.across);
}

/* Returns false if the runs are too short for the copy engine, or the result too wide to count them in. */
inline bool pair_columns(job &work, int run)
{
    int columns = int(work.matmul.out.columns);
    work.tile_spacing = run ? SIDE : TILE_COLUMNS;
    work.side_spacing = run ? run : SIDE;
    work.left_columns = run ? columns / 2 : columns;
    if (run == 0 || 2 * run == columns)
        return true;
    work.inverse_of_run = UINT32_MAX / uint32_t(run) + 1;
    work.by_parts = run % PANEL != 0;
    bool suits = run % CHUNK == 0 && int64_t(columns) * run <= INT32_MAX && work.matmul.transpose_b;
    for (int lines = CHUNK; suits && work.by_parts && lines <= VL_MIN(run, PANEL); lines += CHUNK)
        suits = map_operand(&work.b_parts[lines / CHUNK - 1], work.matmul.b, lines);
    return suits;
}

/* A small B stays in L2 beside a low band's A. A large one is read again for each band, so those are as high
 * as L2 allows. */
inline int band_height(const job &work)
{
    constexpr int CACHED_BYTES = 13 * VL_MIB, LOW = 4, HIGH = 8;
    if (vl_bytes_of(work.matmul.b) <= CACHED_BYTES)
        return LOW;
    int64_t fitting = CACHED_BYTES / (CLUSTER * TILE_ROWS * LINE_BYTES) / work.steps;
    return int(vl_divide_up(work.down, vl_divide_up(work.down, VL_MAX(fitting, HIGH))));
}

/* The share of the clusters' turns in which they have a tile. */
inline double busy_share(const vl_kernels *k, const vl_tensor &out)
{
    int64_t tiles = vl_divide_up(out.rows, CLUSTER * TILE_ROWS) * vl_divide_up(out.columns, TILE_COLUMNS);
    int64_t clusters = VL_MIN(tiles, vl_cuda_state(k)->processors / CLUSTER);
    return tiles ? double(tiles) / double(vl_round_up(tiles, clusters)) : 1;
}

} // namespace pipeline
