/* The gated delta rule in chunks of 64 tokens, on the tensor cores of every card. With g the running sum of
 * the log decays in a chunk, D[i][j] = exp(g[i] - g[j]) for j <= i, b the strengths, and S the state at its
 * start:
 *
 *     T = inverse(I + diag(b) (D * K K^T, below the diagonal))      P = scale D * Q K^T
 *     U = T diag(b) (V - diag(exp g) K S)                           what each token writes
 *     out = scale diag(exp g) Q S + P U
 *     next S = exp(g[last]) S + K^T diag(exp(g[last] - g)) U
 *
 * No exponent is positive, so a strong decay cannot overflow. Heads are padded with zeros to 128. */
#pragma once

#include "kernels/cuda/tensor_cores/padded_tile.cuh"

extern "C" {
#include "kernels/operations/delta_rule.h"
}

namespace delta
{

using namespace tensor_cores;

constexpr int ROWS = VL_DELTA_CHUNK, HEAD = VL_DELTA_HEAD, WARPS = ROWS / 16, THREADS = WARPS * WARP;

/* A state as right operands: for each 16 values and 16 keys, what each lane gives to two steps of mma(). */
struct stored_state {
    uint4 pieces[HEAD / 16][HEAD / 16][WARP];
};

/* Each tensor has a matrix of ROWS rows for each chunk of each value head, and each array an element. */
struct job {
    vl_delta_rule rule;
    vl_delta_rule_gradients g;
    vl_tensor inverses, weights; /* T and P */
    /* Only going backward: U, the gradient of what T multiplies, each chunk's S, and the next S's gradient.
     */
    vl_tensor written, of_errors;
    stored_state *states, *of_states;
};

void run_backward(const vl_kernels *k, const job &work);

__device__ inline int warp()
{
    return threadIdx.x / WARP;
}

/* Some rows and columns of a tensor. */
struct view {
    const vl_tensor &x;
    int row, rows, column, columns;

    __device__ place at(int own_row, int own_column) const
    {
        return {row + own_row, column + own_column, own_row < rows ? min(columns - own_column, CHUNK) : 0};
    }

    __device__ view from(int first_column) const
    {
        return {x, row, rows, column + first_column, columns - first_column};
    }

    /* In bf16, with zeros outside the view. */
    __device__ uint4 bits(int own_row, int own_column) const
    {
        place inside = at(own_row, own_column);
        chunk<false> v = inside.count > 0 ? load<false>(x, inside) : chunk<false>{};
        return {bf16_pair(v[0], v[1]), bf16_pair(v[2], v[3]), bf16_pair(v[4], v[5]), bf16_pair(v[6], v[7])};
    }
};

/* One chunk of one value head. A span owns a run of slots that follows from its own first row. */
struct chunk_place {
    const vl_delta_heads &heads;
    int head, row, rows, slot;

    __device__ chunk_place(const vl_delta_rule &rule, int span_index, int chunk, int head)
        : heads(rule.heads), head(head)
    {
        vl_recurrent_span span = rule.recurrence.spans[span_index];
        row = span.first + chunk * ROWS;
        rows = min(span.rows - chunk * ROWS, ROWS);
        slot = (span.first / ROWS + span_index + chunk) * heads.value_heads + head;
    }

    __device__ view keys(const vl_tensor &x) const
    {
        return {x, row, rows, head / (heads.value_heads / heads.key_heads) * heads.key_size, heads.key_size};
    }

    __device__ view values(const vl_tensor &x) const
    {
        return {x, row, rows, head * heads.value_size, heads.value_size};
    }

    __device__ view own(const vl_tensor &x) const
    {
        return {x, slot * ROWS, ROWS, 0, int(x.columns)};
    }
};

/* In units of log 2. */
struct chunk_rates {
    float sums[ROWS], strengths[ROWS];

    __device__ void load(const vl_delta_rule &rule, const chunk_place &at)
    {
        if (warp() > 0)
            return;
        float logs[2];
        for (int i = 0, row = 2 * lane(); i < 2; i++, row++) {
            logs[i] = row < at.rows
                          ? *address<float>(rule.log_decays, {at.row + row, at.head}) * float(M_LOG2E)
                          : 0;
            strengths[row] = row < at.rows ? *address<float>(rule.strengths, {at.row + row, at.head}) : 0;
        }
        float sum = running_sum(logs[0] + logs[1]), earlier = __shfl_up_sync(ALL_LANES, sum, 1);
        sums[2 * lane()] = (lane() > 0 ? earlier : 0) + logs[0];
        sums[2 * lane() + 1] = sum;
    }

    __device__ float since_start(int row) const
    {
        return exp2f(sums[row]);
    }

    /* D, which is zero above the diagonal. */
    __device__ float between(int row, int earlier) const
    {
        return row >= earlier ? exp2f(sums[row] - sums[earlier]) : 0;
    }

    __device__ float until_end(int row) const
    {
        return exp2f(sums[ROWS - 1] - sums[row]);
    }
};

template <int WIDTH> struct tile : padded_tile<ROWS, WIDTH> {
    using padded_tile<ROWS, WIDTH>::values;

    /* Starts the block's copy. */
    __device__ void load(const view &from)
    {
        constexpr int ACROSS = WIDTH / CHUNK;
        int column = threadIdx.x % ACROSS * CHUNK;
        uintptr_t start = reinterpret_cast<uintptr_t>(address<uint16_t>(from.x, from.at(0, 0)));
        if ((start | 2 * (from.x.stride | from.columns)) % 16 == 0)
#pragma unroll
            for (int row = threadIdx.x / ACROSS, i = 0; i < ROWS * ACROSS / THREADS;
                 i++, row += THREADS / ACROSS)
                copy_or_clear(&values[row][column], address<uint16_t>(from.x, from.at(row, column)),
                              from.at(row, column).count > 0);
        else
#pragma unroll 1
            for (int row = threadIdx.x / ACROSS; row < ROWS; row += THREADS / ACROSS)
                *reinterpret_cast<uint4 *>(&values[row][column]) = from.bits(row, column);
    }

    __device__ uint32_t &pair(int row, int column)
    {
        return *reinterpret_cast<uint32_t *>(&values[row][column]);
    }

    /* The warp's 16 rows. */
    __device__ operand<WIDTH> own_rows() const
    {
        operand<WIDTH> x;
#pragma unroll
        for (int column = 0; column < WIDTH; column += 16)
            memcpy(&x.pairs[column / 4], this->template blocks<false>(16 * warp(), column).pairs, 16);
        return x;
    }

    /* The warp's 16 columns, as rows. */
    __device__ operand<ROWS> own_columns() const
    {
        operand<ROWS> x;
#pragma unroll
        for (int row = 0; row < ROWS; row += 16) {
            operand<16> y = this->template blocks<true>(row, 16 * warp());
            x.pairs[row / 4] = y.pairs[0], x.pairs[row / 4 + 1] = y.pairs[2];
            x.pairs[row / 4 + 2] = y.pairs[1], x.pairs[row / 4 + 3] = y.pairs[3];
        }
        return x;
    }

    template <int COLUMNS> __device__ void set_own_rows(const operand<COLUMNS> &x)
    {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; i++)
            pair(16 * warp() + lane_row(i % 2), i / 2 * 8 + lane_column()) = x.pairs[i];
        __syncwarp();
    }

    /* Copies chunks from (row, column) of the tile to that of the view, or adds them there. */
    __device__ void write_chunk(const view &to, int row, int column, bool adds = false) const
    {
        place at = to.at(row, column);
        if (at.count <= 0)
            return;
        chunk<true> own = {*reinterpret_cast<const uint4 *>(&values[row][column])};
        chunk<false> sums = adds ? ::load<false>(to.x, at) : chunk<false>{};
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            sums.values[i] += own[i];
        store<false>(to.x, at, sums.values);
    }

    /* These two pass through the warp's own part of the tile. */
    template <int COLUMNS>
    __device__ void write_rows(const view &to, const operand<COLUMNS> &x, bool adds = false)
    {
        set_own_rows(x);
#pragma unroll 1
        for (int i = lane(); i < 16 * COLUMNS / CHUNK; i += WARP)
            write_chunk(to, 16 * warp() + i / (COLUMNS / CHUNK), i % (COLUMNS / CHUNK) * CHUNK, adds);
    }

    __device__ void write_columns(const view &to, const operand<ROWS> &x)
    {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < ROWS / 4; i++)
            pair(i / 2 * 8 + lane_row(0), 16 * warp() + i % 2 * 8 + lane_column()) = transposed(x.pairs[i]);
        __syncwarp();
#pragma unroll 1
        for (int row = lane() / 2; row < ROWS; row += WARP / 2)
            write_chunk(to, row, 16 * warp() + lane() % 2 * CHUNK);
    }
};

enum class shape { full, lower }; /* a lower tile is zero above its diagonal */

/* sum += a * transpose(b) */
template <shape SHAPE = shape::full, int WIDTH>
__device__ void add_dots(fragment<ROWS> &sum, const operand<WIDTH> &a, const tile<WIDTH> &b)
{
#pragma unroll
    for (int column = 0; column < WIDTH; column += 16)
#pragma unroll
        for (int row = SHAPE == shape::lower ? column : 0; row < ROWS; row += 16) {
            operand<16> right = b.template blocks<false>(row, column);
            mma(&sum.values[row / 2], a.at(column), right.pairs[0], right.pairs[2]);
            mma(&sum.values[row / 2 + 4], a.at(column), right.pairs[1], right.pairs[3]);
        }
}

/* sum += a * b */
template <shape SHAPE = shape::full, int WIDTH>
__device__ void add_matmul(fragment<WIDTH> &sum, const operand<ROWS> &a, const tile<WIDTH> &b)
{
#pragma unroll
    for (int row = 0; row < ROWS; row += 16)
#pragma unroll
        for (int column = 0; column < (SHAPE == shape::lower ? row + 16 : WIDTH); column += 16) {
            operand<16> right = b.template blocks<true>(row, column);
            mma(&sum.values[column / 2], a.at(row), right.pairs[0], right.pairs[1]);
            mma(&sum.values[column / 2 + 4], a.at(row), right.pairs[2], right.pairs[3]);
        }
}

/* Each element times `factor(its row among the block's, its column)`. */
template <int COLUMNS, typename Factor>
__device__ fragment<COLUMNS> scaled(fragment<COLUMNS> x, Factor factor)
{
#pragma unroll
    for (int i = 0; i < x.SIZE; i++)
        x.values[i] *= factor(16 * warp() + lane_row(half_of(i)), element_column(i) + lane_column());
    return x;
}

/* What a block needs to take 64 of a head's values through a span, in either direction. A warp holds 16 of
 * them, as rows of the transposed state, and so needs nothing from the others. */
struct scan_storage {
    tile<HEAD> queries, keys;
    tile<ROWS> inverses, weights, values;
    chunk_rates rates;

    /* `given` is the values, or the output's gradient. */
    __device__ void load(const job &work, const chunk_place &at, const vl_tensor &given, bool reads)
    {
        __syncthreads();
        keys.load(at.keys(work.rule.keys));
        inverses.load(at.own(work.inverses));
        values.load(at.values(given).from(blockIdx.x * ROWS));
        if (reads) {
            queries.load(at.keys(work.rule.queries));
            weights.load(at.own(work.weights));
        }
        rates.load(work.rule, at);
        finish_loads();
    }
};

/* A warp's part of a state, or of its gradient. Blocks go by half of the values, by head, and by span. */
struct warp_state : fragment<HEAD> {
    /* Calls `visit(own element, that in the slot)`, unless there is no such slot. */
    template <typename Visit>
    __device__ void with_slot(const vl_delta_heads &heads, const vl_tensor &states, int slot, Visit visit)
    {
        if (!states.data || slot == VL_NO_SLOT)
            return;
        float *head = address<float>(states, {slot, blockIdx.y * heads.key_size * heads.value_size});
#pragma unroll
        for (int i = 0; i < SIZE; i++) {
            int key = element_column(i) + lane_column(),
                value = blockIdx.x * ROWS + 16 * warp() + lane_row(half_of(i));
            if (key < heads.key_size && value < heads.value_size)
                visit(values[i], head[key * heads.value_size + value]);
        }
    }

    static __device__ void keep(stored_state &to, const operand<HEAD> &x)
    {
#pragma unroll
        for (int key = 0; key < HEAD; key += 16) {
            const uint32_t *pairs = x.at(key);
            to.pieces[blockIdx.x * WARPS + warp()][key / 16][lane()] = {
                transposed(pairs[0]), transposed(pairs[1]), transposed(pairs[2]), transposed(pairs[3])};
        }
    }
};

inline dim3 scan_grid(const vl_delta_rule &rule)
{
    return dim3(HEAD / ROWS, rule.heads.value_heads, rule.recurrence.count);
}

/* By chunk, by head and by span. Chunks beyond a span's end have no rows. */
inline dim3 chunk_grid(const vl_delta_rule &rule, int heads)
{
    return dim3(unsigned(vl_divide_up(vl_longest_recurrence(&rule.recurrence), ROWS)), heads,
                rule.recurrence.count);
}

} // namespace delta
