/* Routing tokens to experts and back, and the balance loss. Most kernels give each token a warp. */
#include "kernels/cuda/activations.cuh"
#include "kernels/cuda/warp_rows.cuh"

extern "C" {
#include "kernels/operations/routing.h"
}

namespace
{

constexpr int WIDE_THREADS = WARP * WARP;
static_assert(VL_MAX_EXPERTS <= WARP * WARP && VL_MAX_CHOSEN <= WARP);

__device__ int lane()
{
    return threadIdx.x % WARP;
}

/* Lane i ends with choice i. The weights stay in the order of the choices. */
struct choose {
    vl_routing r;
    vl_tensor logits;
    float *weights;

    __device__ void run(int token) const
    {
        unsigned taken = 0; /* a bit for each of this lane's experts */
        float own_logit = -INFINITY;
        for (int choice = 0; choice < r.chosen; choice++) {
            float best = -INFINITY;
            int candidate = INT32_MAX;
            for (int expert = lane(); expert < r.experts; expert += WARP) {
                float logit = fmaxf(element(logits, token, expert), -INFINITY); /* NaN comes last */
                if (!(taken >> expert / WARP & 1) && (candidate == INT32_MAX || logit > best))
                    best = logit, candidate = expert;
            }
            float highest = warp_reduce(best, take_larger());
            int winner = __reduce_min_sync(ALL_LANES, best == highest ? candidate : INT32_MAX);
            taken |= unsigned(winner == candidate) << winner / WARP;
            if (lane() == choice) {
                own_logit = element(logits, token, winner);
                r.choices[token * r.chosen + choice] = winner;
            }
        }
        float share = expf(own_logit - __shfl_sync(ALL_LANES, own_logit, 0)),
              total = warp_reduce(share, add_up());
        if (lane() < r.chosen)
            weights[token * r.chosen + lane()] = share / total;
    }
};

/* A block reads all choices twice: to find where its expert's rows start, and to fill them in order. */
__global__ void __launch_bounds__(WIDE_THREADS)
    sort_kernel(const vl_routing r, const float *weights, int routed)
{
    __shared__ int of_warp[WARP];
    int expert = blockIdx.x, warp = threadIdx.x / WARP,
        share = (routed + WIDE_THREADS - 1) / WIDE_THREADS * WARP;
    int first = warp * share, end = min(first + share, routed), earlier = 0, own = 0;
    await_earlier_kernels();
#pragma unroll 8
    for (int i = first + lane(); i < end; i += WARP) {
        earlier += r.choices[i] < expert;
        own += r.choices[i] == expert;
    }
    of_warp[warp] = warp_reduce(own, add_up());
    int next = block_reduce(earlier, add_up());
    if (threadIdx.x == 0) {
        r.offsets[expert] = next;
        if (expert == 0)
            r.offsets[r.experts] = routed;
    }
    next += warp_reduce(lane() < warp ? of_warp[lane()] : 0, add_up());

    constexpr int AT_ONCE = 8;
    for (int top = first; top < end; top += AT_ONCE * WARP) {
        bool matches[AT_ONCE];
#pragma unroll
        for (int turn = 0, i = top + lane(); turn < AT_ONCE; turn++, i += WARP)
            matches[turn] = i < end && r.choices[i] == expert;
#pragma unroll
        for (int turn = 0, i = top + lane(); turn < AT_ONCE; turn++, i += WARP) {
            unsigned lanes = __ballot_sync(ALL_LANES, matches[turn]);
            int row = next + __popc(lanes & ((1u << lane()) - 1));
            next += __popc(lanes);
            if (matches[turn])
                r.places[i] = row, r.tokens[row] = i / r.chosen, r.weights[row] = weights[i];
        }
    }
}

float *scratch_floats(const vl_kernels *k, int64_t count)
{
    VL_ASSERT(count * int64_t(sizeof(float)) <= VL_CUDA_SCRATCH_BYTES);
    return static_cast<float *>(vl_cuda_state(k)->scratch);
}

void route(const vl_kernels *k, const vl_routing *r, vl_tensor logits)
{
    VL_ASSERT(logits.columns == r->experts && r->experts <= VL_MAX_EXPERTS && r->chosen <= VL_MAX_CHOSEN);
    float *weights = scratch_floats(k, logits.rows * r->chosen);
    each_row(k, "route", logits.rows, choose{*r, logits, weights});
    launch_early(k, "route", sort_kernel, {unsigned(r->experts), WIDE_THREADS}, *r, weights,
                 int(logits.rows * r->chosen));
}

/* The logarithm of the softmax's denominator over all experts. */
__device__ float log_sum(const vl_tensor &logits, int token)
{
    float highest = -INFINITY, total = 0;
    for (int expert = lane(); expert < logits.columns; expert += WARP)
        highest = fmaxf(highest, element(logits, token, expert));
    highest = warp_reduce(highest, take_larger());
    for (int expert = lane(); expert < logits.columns; expert += WARP)
        total += expf(element(logits, token, expert) - highest);
    return highest + logf(warp_reduce(total, add_up()));
}

__device__ float *tallies_of(const vl_balance &balance, int span)
{
    return address<float>(balance.tallies, {span, 0});
}

/* What the product of a span's two tallies is multiplied by. */
__device__ float balance_factor(const vl_balance &balance, int span)
{
    float rows = float(balance.layers) * float(balance.spans[span].queries);
    return float(balance.tallies.columns / 2) / (rows * rows);
}

/* -1 if the token is in none. */
__device__ int span_of(const vl_balance &balance, int token)
{
    int found = -1;
    for (int span = lane(); span < balance.span_count; span += WARP)
        if (unsigned(token - balance.spans[span].first_query) < unsigned(balance.spans[span].queries))
            found = span;
    return __reduce_max_sync(ALL_LANES, found);
}

struct choose_backward {
    vl_routing r;
    vl_tensor logits, gradient;
    const float *weight_gradients;
    vl_balance balance;

    __device__ void run(int token) const
    {
        bool chooses = lane() < r.chosen;
        int row = chooses ? r.places[token * r.chosen + lane()] : 0;
        int choice = chooses ? r.choices[token * r.chosen + lane()] : -1;
        float weight = chooses ? r.weights[row] : 0, given = chooses ? weight_gradients[row] : 0;
        float own = weight * (given - warp_reduce(weight * given, add_up()));

        int span = span_of(balance, token);
        const float *counts = tallies_of(balance, max(span, 0));
        float factor = 0, sum = 0, mean = 0;
        if (span >= 0) {
            factor = balance.weights[span] * balance_factor(balance, span);
            sum = log_sum(logits, token);
            for (int expert = lane(); expert < r.experts; expert += WARP)
                mean += expf(element(logits, token, expert) - sum) * counts[expert];
            mean = warp_reduce(mean, add_up());
        }
        for (int first = 0; first < r.experts; first += WARP) {
            int expert = first + lane();
            float value = 0;
            for (int i = 0; i < r.chosen; i++) {
                float theirs = __shfl_sync(ALL_LANES, own, i);
                value += __shfl_sync(ALL_LANES, choice, i) == expert ? theirs : 0;
            }
            if (expert < r.experts && span >= 0)
                value += factor * expf(element(logits, token, expert) - sum) * (counts[expert] - mean);
            if (expert < r.experts)
                *address<uint16_t>(gradient, {token, expert}) = uint16_t(bf16_pair(value, 0));
        }
    }
};

void route_backward(const vl_kernels *k, const vl_routing *routing, vl_tensor logits,
                    const float *weight_gradients, const vl_balance *balance, vl_tensor gradient)
{
    VL_ASSERT(vl_same_shape(gradient, logits) && gradient.dtype == VL_BF16);
    each_row(
        k, "route_backward", logits.rows,
        choose_backward{*routing, logits, gradient, weight_gradients, balance ? *balance : vl_balance{}});
}

struct note_log_sum {
    vl_tensor logits;
    float *sums;

    __device__ void run(int token) const
    {
        sums[token] = log_sum(logits, token);
    }
};

/* A block takes 32 experts of one span, and its warps take the tokens in turn. */
__global__ void __launch_bounds__(WIDE_THREADS)
    tally_kernel(const vl_routing r, const vl_tensor logits, const float *log_sums, const vl_balance balance)
{
    __shared__ float2 of_warp[WARP][WARP];
    int expert = blockIdx.y * WARP + lane(), warp = threadIdx.x / WARP;
    await_earlier_kernels();
    vl_attention_span span = balance.spans[blockIdx.x];
    float2 own = {};
    for (int token = span.first_query + warp; expert < r.experts && token < span.first_query + span.queries;
         token += WARP) {
        for (int i = 0; i < r.chosen; i++)
            own.x += r.choices[token * r.chosen + i] == expert;
        own.y += expf(element(logits, token, expert) - log_sums[token]);
    }
    of_warp[warp][lane()] = own;
    __syncthreads();
    if (warp > 0 || expert >= r.experts)
        return;
    for (int other = 1; other < WARP; other++)
        own.x += of_warp[other][lane()].x, own.y += of_warp[other][lane()].y;
    tallies_of(balance, blockIdx.x)[expert] += own.x;
    tallies_of(balance, blockIdx.x)[r.experts + expert] += own.y;
}

void tally(const vl_kernels *k, const vl_routing *routing, vl_tensor logits, const vl_balance *balance)
{
    VL_ASSERT(balance->tallies.columns == 2 * logits.columns && balance->tallies.rows >= balance->span_count);
    float *log_sums = scratch_floats(k, logits.rows);
    each_row(k, "tally_routes", logits.rows, note_log_sum{logits, log_sums});
    dim3 grid(unsigned(balance->span_count), unsigned(vl_divide_up(routing->experts, WARP)));
    launch_early(k, "tally_routes", tally_kernel, {grid, WIDE_THREADS}, *routing, logits, log_sums, *balance);
}

struct span_loss {
    vl_balance balance;
    float *losses;

    __device__ void run(int span) const
    {
        int experts = int(balance.tallies.columns / 2);
        float sum = 0;
        for (int expert = lane(); expert < experts; expert += WARP)
            sum += tallies_of(balance, span)[expert] * tallies_of(balance, span)[experts + expert];
        losses[span] = warp_reduce(sum, add_up()) * balance_factor(balance, span);
    }
};

void balance_loss(const vl_kernels *k, const vl_balance *balance, float *losses)
{
    each_row(k, "balance_loss", balance->span_count, span_loss{*balance, losses});
}

struct weighted_swiglu {
    vl_tensor out, gate_up;
    const float *weights;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        chunk<FAST> gate = load<FAST>(gate_up, at), up = load<FAST>(gate_up, up_place(gate_up, at));
        float values[CHUNK], weight = weights[at.row];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = vl_activation_at(VL_SILU, gate[i]).value * up[i] * weight;
        store<FAST>(out, at, values);
    }
};

void swiglu(const vl_kernels *k, vl_tensor out, vl_tensor gate_up, const float *weights)
{
    VL_ASSERT(out.rows == gate_up.rows && 2 * out.columns == gate_up.columns);
    each_chunk(k, "weighted_swiglu", all_fast(out, gate_up), {out.rows, out.columns},
               weighted_swiglu{out, gate_up, weights});
}

template <bool FAST> struct weighted_swiglu_backward {
    vl_tensor gate_up, out_gradient;
    const float *weights;
    float *weight_gradients;

    __device__ void run(int row) const
    {
        float weight = weights[row], of_weight = 0;
        for (int column = lane() * CHUNK; column < out_gradient.columns; column += WARP * CHUNK) {
            place at = {row, column, FAST ? CHUNK : min(int(out_gradient.columns) - column, CHUNK)};
            chunk<FAST> gate = load<FAST>(gate_up, at), up = load<FAST>(gate_up, up_place(gate_up, at)),
                        given = load<FAST>(out_gradient, at);
            float of_gate[CHUNK], of_up[CHUNK];
#pragma unroll
            for (int i = 0; i < CHUNK; i++) {
                vl_activated silu = vl_activation_at(VL_SILU, gate[i]);
                of_weight += given[i] * silu.value * up[i];
                of_gate[i] = given[i] * weight * up[i] * silu.slope;
                of_up[i] = given[i] * weight * silu.value;
            }
            store<FAST>(gate_up, at, of_gate);
            store<FAST>(gate_up, up_place(gate_up, at), of_up);
        }
        weight_gradients[row] = warp_reduce(of_weight, add_up());
    }
};

void swiglu_backward(const vl_kernels *k, vl_tensor gate_up, const float *weights, vl_tensor out_gradient,
                     float *weight_gradients)
{
    VL_ASSERT(out_gradient.rows == gate_up.rows && 2 * out_gradient.columns == gate_up.columns);
    const char *name = "weighted_swiglu_backward";
    if (all_fast(gate_up, out_gradient))
        each_row(k, name, gate_up.rows,
                 weighted_swiglu_backward<true>{gate_up, out_gradient, weights, weight_gradients});
    else
        each_row(k, name, gate_up.rows,
                 weighted_swiglu_backward<false>{gate_up, out_gradient, weights, weight_gradients});
}

struct add_routed {
    vl_routing r;
    vl_accumulator out;
    vl_tensor routed;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        chunk<FAST> before = load_sum<FAST>(out, at);
        float sums[CHUNK] = {};
#pragma unroll 4
        for (int choice = 0; choice < r.chosen; choice++) {
            chunk<FAST> values =
                load<FAST>(routed, {r.places[at.row * r.chosen + choice], at.column, at.count});
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                sums[i] += values[i];
        }
        accumulate(out, at, before, sums);
    }
};

void combine(const vl_kernels *k, const vl_routing *routing, vl_accumulator out, vl_tensor routed)
{
    VL_ASSERT(routed.rows == out.tensor.rows * routing->chosen && routed.columns == out.tensor.columns);
    each_chunk(k, "combine", all_fast(out.tensor, routed), {out.tensor.rows, out.tensor.columns},
               add_routed{*routing, out, routed});
}

} // namespace

void vl_cuda_add_routing(vl_kernels *k)
{
    static const vl_routing_kernels routing_kernels = {.route = route,
                                                       .route_backward = route_backward,
                                                       .swiglu = swiglu,
                                                       .swiglu_backward = swiglu_backward,
                                                       .combine = combine,
                                                       .tally = tally,
                                                       .balance_loss = balance_loss};
    k->routing = &routing_kernels;
}
