/* How some warps of pipeline.cuh pass half a tile from shared memory to the epilogue, with its inputs. */
#pragma once

#include "kernels/cuda/matmul/tiling.cuh"

namespace pipeline
{

/* An epilogue gets the chunks of two rows at once, each row's left before its right. */
constexpr int BATCH = 4, MOST_INPUTS = 3;

/* A chunk of the matmul, with those of the epilogue's inputs. Its count is 0 outside the result. */
struct result {
    place at;
    chunk<true> values, inputs[MOST_INPUTS];
};

using half_side = hopper::tile<TILE_ROWS, PANEL>;

/* A thread's part of a half that so many warps finish: eight lanes take a row of each side. */
template <int WARPS> struct share {
    static constexpr int LANES = PANEL / CHUNK, ROW_STEP = WARPS * WARP / LANES;
    int top, first_row, rows, piece, columns[2];
    bool has_right;

    __device__ share(const job &work, corner at, int half)
        : top(at.row), first_row(threadIdx.x / LANES % ROW_STEP), piece(threadIdx.x % LANES)
    {
        int column = at.column + half * PANEL + piece * CHUNK;
        columns[0] = work.in_result(column, 0);
        columns[1] = work.in_result(column, 1);
        rows = column < work.left_columns ? min(TILE_ROWS, int(work.matmul.out.rows) - top) : 0;
        has_right = columns[1] < int(work.matmul.out.columns);
    }

    /* Streamed, or the epilogue's tensors would push the operands out of L2. */
    __device__ place at(int row, int side) const
    {
        return {unsigned(top + row), unsigned(side ? columns[1] : columns[0]),
                row < rows && (side == 0 || has_right) ? CHUNK : 0, true};
    }
};

/* Two neighbouring lanes' chunks share a sector, so one asks for the left side and one for the right. */
template <typename Epilogue, typename Share>
__device__ void prefetch_inputs(const Epilogue &epilogue, const Share &mine)
{
#pragma unroll 1
    for (int row = mine.first_row; Epilogue::INPUTS > 0 && row < mine.rows; row += Share::ROW_STEP) {
        place at = epilogue.in_inputs(mine.at(row, mine.piece % 2));
#pragma unroll
        for (int i = 0; i < Epilogue::INPUTS; i++)
            prefetch(epilogue.inputs[i], at);
    }
}

/* What the epilogue reads for one batch. An input that is left out stays zero. */
struct batch_inputs {
    chunk<true> chunks[BATCH][MOST_INPUTS] = {};

    template <typename Epilogue, typename Share>
    __device__ void load(const Epilogue &epilogue, const Share &mine, int row)
    {
#pragma unroll
        for (int c = 0; c < BATCH; c++) {
            place at = epilogue.in_inputs(mine.at(row + c / 2 * Share::ROW_STEP, c % 2));
#pragma unroll
            for (int i = 0; i < Epilogue::INPUTS; i++)
                load_bits(epilogue.inputs[i], if_present(epilogue.inputs[i], at), chunks[c][i].bits);
        }
    }
};

template <typename Share>
__device__ void read_batch(result (&batch)[BATCH], const half_side (&sides)[2], const batch_inputs &inputs,
                           const Share &mine, int first_row)
{
#pragma unroll
    for (int c = 0; c < BATCH; c++) {
        int row = first_row + c / 2 * Share::ROW_STEP;
        unsigned line = unsigned(row) % TILE_ROWS;
        const uint4 *pieces = reinterpret_cast<const uint4 *>(&sides[c % 2]) + line * Share::LANES;
        batch[c] = {mine.at(row, c % 2),
                    {pieces[mine.piece ^ line % Share::LANES]},
                    {inputs.chunks[c][0], inputs.chunks[c][1], inputs.chunks[c][2]}};
    }
}

/* So few warps cannot hide memory's latency. The epilogue's inputs come into registers a batch ahead, the
 * first while `await_half()` runs. */
template <typename Epilogue, typename Share, typename Await>
__device__ void finish_half(const half_side (&sides)[2], const Epilogue &epilogue, const Share &mine,
                            peak *peaks, Await await_half)
{
    constexpr int BATCH_STEP = BATCH / 2 * Share::ROW_STEP;
    batch_inputs inputs;
    inputs.load(epilogue, mine, mine.first_row);
    await_half();
#pragma unroll 1
    for (int row = mine.first_row; row < mine.rows; row += BATCH_STEP) {
        result batch[BATCH];
        read_batch(batch, sides, inputs, mine, row);
        /* The branch also keeps ptxas from mixing these loads into the arithmetic, which would wait for them.
         */
        if (row + BATCH_STEP < mine.rows)
            inputs.load(epilogue, mine, row + BATCH_STEP);
        epilogue.finish(batch, peaks);
    }
    __syncwarp();
}

template <typename Epilogue> __device__ void report_peaks(const Epilogue &epilogue, const peak (&peaks)[2])
{
    peaks[0].report_by_warp(epilogue.largest[0]);
    peaks[1].report_by_warp(epilogue.largest[1]);
}

} // namespace pipeline
