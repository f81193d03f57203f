/* Divides a matmul with few tiles and long sums evenly among a card's clusters.
 *
 * As long as every cluster gets one, tiles are taken whole. The sums of the other tiles are cut into slices,
 * and the slices that do not fill a round are cut again. Pieces that run together mostly cover the same
 * steps of their sums, so they share their operands in L2. */
#pragma once

#include "kernels/cuda/state.cuh"

struct piece {
    int tile, first_step, end_step;
};

struct division {
    int tiles, steps;
    int whole;      /* tiles */
    int slices = 1; /* of each other tile */
    int uncut = 0;  /* slices */
    int cuts = 1;   /* of each other slice */

    /* Takes the count of slices with which the clusters finish first. */
    division(int tiles, int steps, int clusters) : tiles(tiles), steps(steps), whole(tiles - tiles % clusters)
    {
        constexpr int MOST_SLICES = 16, FEWEST_STEPS = 4, STEPS_FOR_A_PIECE = 4;
        int least = INT32_MAX;
        for (int tried = 1; tried <= VL_MIN(VL_MAX(steps / FEWEST_STEPS, 1), MOST_SLICES); tried++) {
            int all = (tiles - whole) * tried, rest = all % clusters,
                length = int(vl_divide_up(steps, tried));
            int parts = rest ? VL_MAX(VL_MIN(clusters / rest, steps / tried / FEWEST_STEPS), 1) : 1;
            int time = all / clusters * (length + STEPS_FOR_A_PIECE) +
                       (rest ? int(vl_divide_up(length, parts)) + STEPS_FOR_A_PIECE : 0);
            if (time < least)
                least = time, slices = tried, uncut = all - rest, cuts = parts;
        }
        if (slices == 1 && cuts == 1)
            whole = tiles;
    }

    __host__ __device__ int cut_slices() const
    {
        return (tiles - whole) * slices - uncut;
    }

    __host__ __device__ int count() const
    {
        return whole + uncut + cut_slices() * cuts;
    }

    __device__ piece find(int index) const
    {
        if (index < whole)
            return {index, 0, steps};
        /* All tiles' first slices come before their second, and all first cuts before the second. */
        int later = index - whole - uncut, cut = later < 0 ? 0 : later / cut_slices();
        int slice = later < 0 ? index - whole : uncut + later % cut_slices();
        /* In parts of the sum, each as long as a cut. */
        int first = slice / (tiles - whole) * cuts + cut, end = first + (later < 0 ? cuts : 1),
            parts = slices * cuts;
        return {whole + slice % (tiles - whole), steps * first / parts, steps * end / parts};
    }
};
