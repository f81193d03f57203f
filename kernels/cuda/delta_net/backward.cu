/* The delta rule's backward pass, in the words of chunk.cuh. With Z the next state's gradient, a scan from
 * the last chunk to the first makes
 *
 *     R = T^T (P^T d_out + diag(exp(g[last] - g)) K Z)              dV = diag(b) R
 *     dS = exp(g[last]) Z + scale Q^T diag(exp g) d_out - K^T diag(exp g) dV
 *
 * Then all chunks at once make the rest, from G = scale D * d_out U^T and H = -diag(b) D * R U^T, below the
 * diagonal:
 *
 *     dQ = scale diag(exp g) d_out S^T + G K
 *     dK = (-diag(b exp g) R S^T + H K) + (diag(exp(g[last] - g)) U Z^T + G^T Q + H^T K)
 *
 * A token's dQ and the first bracket grow with exp(g), and the second shrinks with it. So their dot products
 * with its query and key give the gradient of g. Every sum has a fixed order. */
#include "kernels/cuda/delta_net/chunk.cuh"

namespace delta
{
namespace
{

__global__ void __launch_bounds__(THREADS, 2) scan_back(const __grid_constant__ job work)
{
    auto &shared = shared_storage<scan_storage>();
    const chunk_rates &rates = shared.rates;
    const vl_delta_rule &rule = work.rule;
    await_earlier_kernels();
    vl_recurrent_span span = rule.recurrence.spans[blockIdx.z];
    warp_state state = {};
    state.with_slot(rule.heads, work.g.states.final, span.final,
                    [](float &own, float given) { own = given; });
#pragma unroll 1
    for (int chunk = (span.rows - 1) / ROWS; chunk >= 0; chunk--) {
        chunk_place at(rule, blockIdx.z, chunk, blockIdx.y);
        shared.load(work, at, work.g.out, true);
        operand<HEAD> next = state.rounded();
        state.keep(work.of_states[at.slot], next);
        fragment<ROWS> of_written = {}, of_errors = {};
        add_dots(of_written, next, shared.keys);
        of_written = scaled(of_written, [&](int, int token) { return rates.until_end(token); });
        operand<ROWS> given = shared.values.own_columns();
        add_matmul<shape::lower>(of_written, given, shared.weights);
        add_matmul<shape::lower>(of_errors, of_written.rounded(), shared.inverses);
        shared.values.write_columns(at.own(work.of_errors).from(blockIdx.x * ROWS), of_errors.rounded());
        fragment<ROWS> of_values = scaled(of_errors, [&](int, int token) { return rates.strengths[token]; });
        shared.values.write_columns(at.values(work.g.values).from(blockIdx.x * ROWS), of_values.rounded());

        float decay = rates.since_start(ROWS - 1);
        state.scale_rows({decay, decay});
        add_matmul(state,
                   scaled(of_values, [&](int, int token) { return -rates.since_start(token); }).rounded(),
                   shared.keys);
        add_matmul(
            state,
            scaled(widened(given), [&](int, int token) { return rule.scale * rates.since_start(token); })
                .rounded(),
            shared.queries);
    }
    state.with_slot(rule.heads, work.g.states.initial, blockIdx.z,
                    [&](float own, float &result) { result = span.initial == VL_NO_SLOT ? 0 : own; });
}

/* A warp reads only its own rows of `given` and `of_errors`, and leaves those of G and H there. */
struct chunk_storage {
    tile<HEAD> queries, keys, written, given, of_errors;
    chunk_rates rates;
    float of_sums[ROWS];
};

/* sum += a * transpose(state) */
__device__ void add_state(fragment<HEAD> &sum, const operand<HEAD> &a, const stored_state &state)
{
#pragma unroll
    for (int value = 0; value < HEAD; value += 16)
#pragma unroll
        for (int key = 0; key < HEAD; key += 16) {
            uint4 right = state.pieces[value / 16][key / 16][lane()];
            mma(&sum.values[key / 2], a.at(value), right.x, right.y);
            mma(&sum.values[key / 2 + 4], a.at(value), right.z, right.w);
        }
}

/* For a lane's two rows. */
__device__ float2 row_dots(const fragment<HEAD> &x, const tile<HEAD> &other)
{
    fragment<HEAD> y = widened(other.own_rows());
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < x.SIZE; i++)
        sums[half_of(i)] += x.values[i] * y.values[i];
    return {quad_sum(sums[0]), quad_sum(sums[1])};
}

__device__ float dot(uint4 x, uint4 y)
{
    chunk<true> left = {x}, right = {y};
    float sum = 0;
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
        sum += left[i] * right[i];
    return sum;
}

/* Of the state and the next one's gradient: this thread's share. */
__device__ float state_dot(const stored_state &state, const stored_state &gradient)
{
    const uint4 *left = &state.pieces[0][0][0], *right = &gradient.pieces[0][0][0];
    float sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < sizeof state / sizeof(uint4); i += THREADS)
        sum += dot(left[i], right[i]);
    return sum;
}

/* Of R and the values, in the rows of a quad. */
__device__ float value_dot(const tile<HEAD> &of_errors, const view &values, int row)
{
    float sum = 0;
#pragma unroll 1
    for (int column = lane() % 4 * CHUNK; column < HEAD; column += 4 * CHUNK)
        sum +=
            dot(*reinterpret_cast<const uint4 *>(&of_errors.values[row][column]), values.bits(row, column));
    return quad_sum(sum);
}

/* A log decay is in every g from its token on, and `of_last` is what g[last] gets beside of_sums. */
__device__ void write_decay_gradients(const job &work, const chunk_place &at, const float (&of_sums)[ROWS],
                                      float of_last)
{
    int row = ROWS - 1 - 2 * lane();
    float sum = running_sum(of_sums[row] + of_sums[row - 1]) + of_last;
    if (row < at.rows)
        *address<float>(work.g.log_decays, {at.row + row, at.head}) = sum - of_sums[row - 1];
    if (row - 1 < at.rows)
        *address<float>(work.g.log_decays, {at.row + row - 1, at.head}) = sum;
}

/* `adds` if an earlier value head has written the same queries' and keys' gradients. */
__device__ void head_gradients(chunk_storage &shared, const job &work, const chunk_place &at, bool adds)
{
    const chunk_rates &rates = shared.rates;
    const stored_state &state = work.states[at.slot], &of_next = work.of_states[at.slot];
    /* A strength's gradient is found by dividing by it again. */
    auto strength = [&](int row) { return fmaxf(rates.strengths[row], 1e-20f); };

    fragment<ROWS> dots = {};
    add_dots(dots, shared.given.own_rows(), shared.written);
    operand<ROWS> g =
        scaled(dots, [&](int i, int j) { return work.rule.scale * rates.between(i, j); }).rounded();
    fragment<HEAD> sum = {};
    add_state(sum, shared.given.own_rows(), state);
    sum = scaled(sum, [&](int row, int) { return work.rule.scale * rates.since_start(row); });
    add_matmul(sum, g, shared.keys);
    float2 by_query = row_dots(sum, shared.queries);
    shared.given.write_rows(at.keys(work.g.queries), sum.rounded(), adds);
    shared.given.set_own_rows(g);

    dots = {};
    add_dots(dots, shared.of_errors.own_rows(), shared.written);
    operand<ROWS> h =
        scaled(dots, [&](int i, int j) { return j < i ? -strength(i) * rates.between(i, j) : 0; }).rounded();
    sum = {};
    add_state(sum, shared.of_errors.own_rows(), state);
    sum = scaled(sum, [&](int row, int) { return -strength(row) * rates.since_start(row); });
    add_matmul(sum, h, shared.keys);
    float2 growing = row_dots(sum, shared.keys);
#pragma unroll 1
    for (int half = 0; half < 2; half++) {
        int row = 16 * warp() + lane_row(half);
        float of_strength = value_dot(shared.of_errors, at.values(work.rule.values), row) +
                            (half ? growing.y : growing.x) / strength(row);
        if (row < at.rows && lane_column() == 0)
            *address<float>(work.g.strengths, {at.row + row, at.head}) = of_strength;
    }
    shared.of_errors.set_own_rows(h);

    add_state(sum,
              scaled(widened(shared.written.own_rows()), [&](int row, int) { return rates.until_end(row); })
                  .rounded(),
              of_next);
    float2 to_last = row_dots(sum, shared.keys);
    float of_last = rates.since_start(ROWS - 1) * state_dot(state, of_next) +
                    (lane_column() == 0 ? (to_last.x - growing.x) + (to_last.y - growing.y) : 0);
    of_last = block_reduce(of_last, add_up()); /* whose barrier also shows G and H to all warps */
    add_matmul(sum, shared.given.own_columns(), shared.queries);
    add_matmul(sum, shared.of_errors.own_columns(), shared.keys);
    float2 all = row_dots(sum, shared.keys);
    shared.written.write_rows(at.keys(work.g.keys), sum.rounded(), adds);
    shared.of_sums[16 * warp() + lane_row(0)] = by_query.x + 2 * growing.x - all.x;
    shared.of_sums[16 * warp() + lane_row(1)] = by_query.y + 2 * growing.y - all.y;
    __syncthreads();
    if (warp() == 0)
        write_decay_gradients(work, at, shared.of_sums, of_last);
}

/* A block takes one chunk of a key head, and its value heads in turn. */
__global__ void __launch_bounds__(THREADS, 2) chunk_gradients(const __grid_constant__ job work)
{
    auto &shared = shared_storage<chunk_storage>();
    int members = work.rule.heads.value_heads / work.rule.heads.key_heads;
    await_earlier_kernels();
#pragma unroll 1
    for (int member = 0; member < members; member++) {
        chunk_place at(work.rule, blockIdx.z, blockIdx.x, blockIdx.y * members + member);
        if (at.rows <= 0)
            return;
        if (member == 0) {
            shared.queries.load(at.keys(work.rule.queries));
            shared.keys.load(at.keys(work.rule.keys));
        }
        shared.written.load(at.own(work.written));
        shared.given.load(at.values(work.g.out));
        shared.of_errors.load(at.own(work.of_errors));
        shared.rates.load(work.rule, at);
        finish_loads();
        head_gradients(shared, work, at, member > 0);
    }
}

} // namespace

void run_backward(const vl_kernels *k, const job &work)
{
    launch_early(k, "delta_rule_backward", scan_back, {scan_grid(work.rule), THREADS, sizeof(scan_storage)},
                 work);
    launch_early(k, "delta_rule_backward", chunk_gradients,
                 {chunk_grid(work.rule, work.rule.heads.key_heads), THREADS, sizeof(chunk_storage)}, work);
}

} // namespace delta
