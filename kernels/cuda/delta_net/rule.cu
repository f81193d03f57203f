/* The delta rule's forward pass, which the backward pass repeats to get each chunk's state; and its rates. */
#include "kernels/cuda/delta_net/chunk.cuh"

namespace delta
{
namespace
{

struct prepare_storage {
    tile<HEAD> queries, keys;
    float system[ROWS][ROWS + 4];
    chunk_rates rates;
};

/* By forward substitution in float32, with a thread for each column. */
__device__ void invert(const prepare_storage &shared, const view &to)
{
    float column[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        float sums[2] = {float(row == threadIdx.x), 0};
#pragma unroll
        for (int earlier = 0; earlier < row; earlier++)
            sums[earlier % 2] -= shared.system[row][earlier] * column[earlier];
        column[row] = sums[0] + sums[1];
        *address<uint16_t>(to.x, {to.row + row, threadIdx.x}) = uint16_t(bf16_pair(column[row], 0));
    }
}

/* Makes P, and T unless that was kept. Neither depends on the state, so all chunks run at once. */
__global__ void __launch_bounds__(THREADS, 3) prepare(const __grid_constant__ job work, bool inverts)
{
    auto &shared = shared_storage<prepare_storage>();
    const chunk_rates &rates = shared.rates;
    await_earlier_kernels();
    chunk_place at(work.rule, blockIdx.z, blockIdx.x, blockIdx.y);
    if (at.rows <= 0)
        return;
    shared.queries.load(at.keys(work.rule.queries));
    shared.keys.load(at.keys(work.rule.keys));
    shared.rates.load(work.rule, at);
    finish_loads();

    fragment<ROWS> dots = {};
    add_dots(dots, shared.queries.own_rows(), shared.keys);
    dots = scaled(dots, [&](int i, int j) { return work.rule.scale * rates.between(i, j); });
    shared.queries.write_rows(at.own(work.weights), dots.rounded());
    if (!inverts)
        return;
    dots = {};
    add_dots(dots, shared.keys.own_rows(), shared.keys);
    dots = scaled(dots, [&](int i, int j) { return rates.strengths[i] * rates.between(i, j); });
#pragma unroll
    for (int i = 0; i < dots.SIZE; i++)
        shared.system[16 * warp() + lane_row(half_of(i))][element_column(i) + lane_column()] = dots.values[i];
    __syncthreads();
    if (threadIdx.x < ROWS)
        invert(shared, at.own(work.inverses));
}

/* All is transposed here, so that a token is a column. For the backward pass, it keeps S and U, and writes
 * neither the output nor the final state. */
template <bool FOR_BACKWARD>
__global__ void __launch_bounds__(THREADS, 2) scan(const __grid_constant__ job work)
{
    auto &shared = shared_storage<scan_storage>();
    const chunk_rates &rates = shared.rates;
    const vl_delta_rule &rule = work.rule;
    await_earlier_kernels();
    vl_recurrent_span span = rule.recurrence.spans[blockIdx.z];
    warp_state state = {};
    state.with_slot(rule.heads, rule.recurrence.states, span.initial,
                    [](float &own, float kept) { own = kept; });
#pragma unroll 1
    for (int chunk = 0; chunk * ROWS < span.rows; chunk++) {
        chunk_place at(rule, blockIdx.z, chunk, blockIdx.y);
        shared.load(work, at, rule.values, !FOR_BACKWARD);
        operand<HEAD> start = state.rounded();
        fragment<ROWS> recalled = {}, out = {}, written = {}, errors = widened(shared.values.own_columns());
        add_dots(recalled, start, shared.keys);
        if (FOR_BACKWARD)
            state.keep(work.states[at.slot], start);
        else
            add_dots(out, start, shared.queries);
        recalled = scaled(recalled, [&](int, int token) { return rates.since_start(token); });
#pragma unroll
        for (int i = 0; i < errors.SIZE; i++)
            errors.values[i] -= recalled.values[i];
        errors = scaled(errors, [&](int, int token) { return rates.strengths[token]; });
        add_dots<shape::lower>(written, errors.rounded(), shared.inverses);

        if (FOR_BACKWARD) {
            shared.values.write_columns(at.own(work.written).from(blockIdx.x * ROWS), written.rounded());
        } else {
            out = scaled(out, [&](int, int token) { return rule.scale * rates.since_start(token); });
            add_dots<shape::lower>(out, written.rounded(), shared.weights);
            shared.values.write_columns(at.values(rule.out).from(blockIdx.x * ROWS), out.rounded());
        }
        float decay = rates.since_start(ROWS - 1);
        state.scale_rows({decay, decay});
        add_matmul(state, scaled(written, [&](int, int token) { return rates.until_end(token); }).rounded(),
                   shared.keys);
    }
    if (!FOR_BACKWARD)
        state.with_slot(rule.heads, rule.recurrence.states, span.final,
                        [](float own, float &kept) { kept = own; });
}

/* For spans of one token, as in decoding, where moving the state is all the work. A thread takes a column of
 * it, and finds it in the cache the second time. */
__global__ void __launch_bounds__(HEAD, 4) one_token(const __grid_constant__ vl_delta_rule rule)
{
    __shared__ float2 of_key[HEAD]; /* the key and the query */
    await_earlier_kernels();
    vl_recurrent_span span = rule.recurrence.spans[blockIdx.y];
    chunk_place at(rule, blockIdx.y, 0, blockIdx.x);
    int own = threadIdx.x, keys = rule.heads.key_size, values = rule.heads.value_size;
    int key_column = at.keys(rule.keys).column + own, value_column = at.head * values + own;
    of_key[own] =
        own < keys ? float2{element(rule.keys, at.row, key_column), element(rule.queries, at.row, key_column)}
                   : float2{};
    __syncthreads();
    if (own >= values)
        return;
    const float *from = address<float>(rule.recurrence.states, {span.initial, at.head * keys * values + own});
    float *to = address<float>(rule.recurrence.states, {span.final, at.head * keys * values + own});
    constexpr int AT_ONCE = 32;
    float part[AT_ONCE], decay = expf(element(rule.log_decays, at.row, at.head)), recalled = 0, out = 0;
    auto read = [&](int first) {
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            part[i] = first + i < keys && span.initial != VL_NO_SLOT ? from[(first + i) * values] : 0;
    };
#pragma unroll 1
    for (int first = 0; first < keys; first += AT_ONCE) {
        read(first);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            recalled += part[i] * of_key[first + i].x;
    }
    float written = element(rule.strengths, at.row, at.head) *
                    (element(rule.values, at.row, value_column) - decay * recalled);
#pragma unroll 1
    for (int first = 0; first < keys; first += AT_ONCE) {
        read(first);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            float next = decay * part[i] + of_key[first + i].x * written;
            out += next * of_key[first + i].y;
            if (first + i < keys && span.final != VL_NO_SLOT)
                to[(first + i) * values] = next;
        }
    }
    *address<uint16_t>(rule.out, {at.row, value_column}) = uint16_t(bf16_pair(out * rule.scale, 0));
}

bool is_possible(const vl_kernels *k, const vl_delta_rule *rule)
{
    const vl_recurrence &recurrence = rule->recurrence;
    for (int i = 1; i < recurrence.count; i++)
        VL_ASSERT(recurrence.host_spans[i].first > recurrence.host_spans[i - 1].first);
    VL_ASSERT(rule->keys.dtype == VL_BF16 && rule->heads.value_heads % rule->heads.key_heads == 0);
    bool fits = rule->heads.key_size <= HEAD && rule->heads.value_size <= HEAD;
    if (!fits)
        vl_cuda_fail(k, "delta_rule", "its heads are wider than 128");
    return fits && recurrence.count > 0;
}

/* Lays out the scratch as vl_delta_rule_scratch_bytes() counts it. */
job job_of(const vl_delta_rule &rule, const vl_delta_rule_gradients *gradients)
{
    int64_t slots = vl_delta_slots(rule.heads, rule.keys.rows, rule.recurrence.count);
    uint16_t *next = static_cast<uint16_t *>(rule.scratch);
    auto take = [&](int columns) {
        next += slots * ROWS * columns;
        return vl_matrix(next - slots * ROWS * columns, VL_BF16, slots * ROWS, columns);
    };
    job work = {rule, gradients ? *gradients : vl_delta_rule_gradients{}, {}, take(ROWS)};
    work.inverses = rule.kept ? vl_matrix(rule.kept, VL_BF16, slots * ROWS, ROWS) : take(ROWS);
    if (gradients) {
        work.written = take(HEAD);
        work.of_errors = take(HEAD);
        work.states = reinterpret_cast<stored_state *>(next);
        work.of_states = work.states + slots;
    }
    return work;
}

template <bool FOR_BACKWARD> void run_chunks(const vl_kernels *k, const job &work)
{
    launch_early(k, "delta_rule", prepare,
                 {chunk_grid(work.rule, work.rule.heads.value_heads), THREADS, sizeof(prepare_storage)}, work,
                 !FOR_BACKWARD);
    launch_early(k, "delta_rule", scan<FOR_BACKWARD>, {scan_grid(work.rule), THREADS, sizeof(scan_storage)},
                 work);
}

void forward(const vl_kernels *k, const vl_delta_rule *rule)
{
    if (!is_possible(k, rule))
        return;
    if (!rule->kept && vl_longest_recurrence(&rule->recurrence) == 1)
        launch_early(k, "delta_rule", one_token,
                     {dim3(rule->heads.value_heads, rule->recurrence.count), HEAD}, *rule);
    else
        run_chunks<false>(k, job_of(*rule, NULL));
}

void backward(const vl_kernels *k, const vl_delta_rule *rule, const vl_delta_rule_gradients *gradients)
{
    if (!is_possible(k, rule))
        return;
    VL_ASSERT(rule->kept);
    job work = job_of(*rule, gradients);
    run_chunks<true>(k, work);
    run_backward(k, work);
}

struct make_rates {
    vl_delta_rates r;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        place top = {0, at.column, at.count};
        chunk<FAST> a = load<FAST>(r.a, at), b = load<FAST>(r.b, at), bias = load<FAST>(r.bias, top),
                    log_rate = load<FAST>(r.log_rate, top);
        float strengths[CHUNK], logs[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            float x = a[i] + bias[i];
            strengths[i] = vl_sigmoid(1, b[i]);
            logs[i] = -expf(log_rate[i]) * (x > 20 ? x : log1pf(expf(x)));
        }
        store<FAST>(r.strengths, at, strengths);
        store<FAST>(r.log_decays, at, logs);
    }
};

void rates(const vl_kernels *k, const vl_delta_rates *r)
{
    VL_ASSERT(vl_same_shape(r->a, r->b) && vl_same_shape(r->a, r->strengths));
    each_chunk<false>(k, "delta_rates", {r->a.rows, r->a.columns}, make_rates{*r});
}

/* Each row's shares of the two vectors' gradients go to the scratch in float32. */
struct rate_gradients {
    vl_delta_rates r;
    vl_delta_rates_gradients g;
    vl_tensor for_bias, for_log_rate;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        place top = {0, at.column, at.count};
        chunk<FAST> a = load<FAST>(r.a, at), bias = load<FAST>(r.bias, top),
                    log_rate = load<FAST>(r.log_rate, top);
        chunk<FAST> strengths = load<FAST>(r.strengths, at), logs = load<FAST>(r.log_decays, at);
        chunk<FAST> of_strengths = load<FAST>(g.strengths, at), of_logs = load<FAST>(g.log_decays, at);
        float of_a[CHUNK], of_b[CHUNK], of_log_rate[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            of_a[i] = -of_logs[i] * expf(log_rate[i]) * vl_sigmoid(1, a[i] + bias[i]);
            of_b[i] = of_strengths[i] * strengths[i] * (1 - strengths[i]);
            of_log_rate[i] = of_logs[i] * logs[i];
        }
        store<FAST>(g.a, at, of_a);
        store<FAST>(g.b, at, of_b);
        store<FAST>(for_bias, at, of_a);
        store<FAST>(for_log_rate, at, of_log_rate);
    }
};

void rates_backward(const vl_kernels *k, const vl_delta_rates *r, const vl_delta_rates_gradients *g)
{
    vl_tensor both = vl_matrix(vl_cuda_upper_scratch(k), VL_F32, 2 * r->a.rows, r->a.columns);
    VL_ASSERT(vl_bytes_of(both) <= VL_CUDA_SCRATCH_BYTES / 2);
    rate_gradients work = {*r, *g, vl_rows(both, 0, r->a.rows), vl_rows(both, r->a.rows, r->a.rows)};
    each_chunk<false>(k, "delta_rates_backward", {r->a.rows, r->a.columns}, work);
    if (g->bias.tensor.data)
        vl_cuda_sum_rows(k, g->bias, work.for_bias);
    if (g->log_rate.tensor.data)
        vl_cuda_sum_rows(k, g->log_rate, work.for_log_rate);
}

} // namespace
} // namespace delta

void vl_cuda_add_delta_rule(vl_kernels *k)
{
    static const vl_delta_rule_kernels delta_rule_kernels = {.forward = delta::forward,
                                                             .backward = delta::backward,
                                                             .rates = delta::rates,
                                                             .rates_backward = delta::rates_backward};
    k->delta_rule = &delta_rule_kernels;
}
