/* The causal convolution. A thread takes eight channels down a run of rows, with the last few rows in
 * registers, and a team of lanes takes a head. A filter is padded at its oldest end to a fixed number of
 * taps. */
#include "kernels/cuda/warp_rows.cuh"

extern "C" {
#include "kernels/operations/convolution.h"
}

namespace
{

constexpr int THREADS = 128, RUN = 32, AT_ONCE = 4, USUAL_TAPS = 4, MOST_WORKERS = 128;

struct job {
    vl_convolution c;
    vl_convolution_gradients g;
    vl_tensor sums; /* for the weight: a row of channels for each worker and tap */
    int team;
};

/* A thread's channels. */
template <bool FAST> struct filter {
    static constexpr int TAPS = FAST ? USUAL_TAPS : VL_MAX_TAPS;
    const job &work;
    int column, count, kept; /* `kept` is the rows of a state */
    float weights[TAPS][CHUNK], window[TAPS][CHUNK];

    __device__ explicit filter(const job &work) : work(work), kept(int(work.c.weight.columns) - 1)
    {
        const vl_convolution &c = work.c;
        int thread = blockIdx.x * THREADS + threadIdx.x, in_head = thread % work.team * CHUNK;
        column = thread / work.team * c.head_size + in_head;
        count = min(min(c.head_size - in_head, int(c.x.columns) - column), CHUNK);
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                weights[tap][i] = i < count && tap + kept >= TAPS - 1
                                      ? element(c.weight, column + i, tap + kept + 1 - TAPS)
                                      : 0;
    }

    /* `row` counts from the span's start; nothing lies beyond its end. */
    __device__ place at(const vl_recurrent_span &span, int row) const
    {
        return {span.first + row, column, row < span.rows ? count : 0};
    }

    /* `age` is -1 for the newest row. */
    __device__ place in_state(int slot, int age) const
    {
        return {slot, (kept + age) * work.c.x.columns + column,
                slot != VL_NO_SLOT && age >= -kept && age < 0 ? count : 0};
    }

    __device__ chunk<false> history(const vl_recurrent_span &span, int row) const
    {
        return load_if_any<false>(row < 0 ? work.c.recurrence.states : work.c.x,
                                  row < 0 ? in_state(span.initial, row) : at(span, row));
    }

    template <typename Chunk> __device__ void push(const Chunk &x)
    {
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
#pragma unroll
            for (int tap = 0; tap + 1 < TAPS; tap++)
                window[tap][i] = window[tap + 1][i];
            window[TAPS - 1][i] = x[i];
        }
    }

    __device__ void start(const vl_recurrent_span &span, int row)
    {
#pragma unroll
        for (int tap = 1; tap < TAPS; tap++) {
            chunk<false> x = history(span, row - TAPS + tap);
            memcpy(window[tap], x.values, sizeof x);
        }
    }

    __device__ bool is_unit() const
    {
        return column < work.c.unit_columns;
    }

    /* Fills y from the window, and returns the factor that gives its head unit length, or 1. */
    __device__ float activate(vl_activated (&y)[CHUNK]) const
    {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            float sum = 0;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++)
                sum += weights[tap][i] * window[tap][i];
            y[i] = vl_activation_at(VL_SILU, sum);
            squares += y[i].value * y[i].value;
        }
        squares = warp_reduce(squares, add_up(), work.team);
        return is_unit() ? rsqrtf(squares + VL_UNIT_EPSILON) : 1;
    }
};

/* The thread that reads the initial state also writes the final one, which may be the same. */
template <bool FAST>
__global__ void __launch_bounds__(THREADS) forward_kernel(const __grid_constant__ job work)
{
    const vl_convolution &c = work.c;
    await_earlier_kernels();
    vl_recurrent_span span = c.recurrence.spans[blockIdx.z];
    int first = blockIdx.y * RUN, end = min(first + RUN, span.rows);
    if (first >= end)
        return;
    filter<FAST> own(work);
    own.start(span, first);
    constexpr int STEP = FAST ? AT_ONCE : 1;
#pragma unroll 1
    for (int row = first; row < end; row += STEP) {
        chunk<FAST> x[STEP];
#pragma unroll
        for (int r = 0; r < STEP; r++)
            x[r] = load_if_any<FAST>(c.x, own.at(span, row + r));
#pragma unroll
        for (int r = 0; r < STEP; r++) {
            vl_activated y[CHUNK];
            own.push(x[r]);
            float factor = own.activate(y), values[CHUNK];
#pragma unroll
            for (int i = 0; i < CHUNK; i++)
                values[i] = y[i].value * factor;
            store<FAST>(c.out, own.at(span, row + r), values);
        }
    }
#pragma unroll 1
    for (int age = -own.kept; first == 0 && span.final != VL_NO_SLOT && age < 0; age++)
        store<false>(c.recurrence.states, own.in_state(span.final, age),
                     own.history(span, span.rows + age).values);
}

template <bool FAST> struct filter_gradients : filter<FAST> {
    using filter<FAST>::filter, filter<FAST>::TAPS, filter<FAST>::work;
    float of_weights[TAPS][CHUNK] = {}, of_window[TAPS][CHUNK];

    /* Adds the newest row's share to the window's gradient, and if it `counts`, to the weights'. */
    __device__ void add_row(const chunk<FAST> &given, bool counts)
    {
        vl_activated y[CHUNK];
        float factor = this->activate(y), along = 0;
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            along += given[i] * y[i].value;
        along = warp_reduce(along, add_up(), work.team) * (this->is_unit() ? factor * factor : 0);
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            float of_sum = factor * (given[i] - y[i].value * along) * y[i].slope,
                  counted = counts ? of_sum : 0;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) {
                of_window[tap][i] =
                    (tap + 1 < TAPS ? of_window[(tap + 1) % TAPS][i] : 0) + of_sum * this->weights[tap][i];
                of_weights[tap][i] += counted * this->window[tap][i];
            }
        }
    }

    /* The oldest row of the window has all its gradient. It is row `row` of the span, or of the initial
     * state. */
    __device__ void finish_row(const vl_recurrent_span &span, int index, int row) const
    {
        const vl_state_gradients &states = work.g.states;
        chunk<false> last = load_if_any<false>(
            states.final, if_present(states.final, this->in_state(span.final, row - span.rows)));
        float values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = row < 0 && span.initial == VL_NO_SLOT ? 0 : of_window[0][i] + last[i];
        if (row >= 0)
            store<FAST>(work.g.x, this->at(span, row), values);
        else if (states.initial.data)
            store<false>(states.initial, this->in_state(index, row), values);
    }

    /* A row's gradient also needs the rows after it, so a run goes on beyond its end. */
    __device__ void run(const vl_recurrent_span &span, int index, int first)
    {
        int end = min(first + RUN, span.rows);
        this->start(span, first);
        memset(of_window, 0, sizeof of_window);
        chunk<FAST> x = load_if_any<FAST>(work.c.x, this->at(span, first)),
                    given = load_if_any<FAST>(work.g.out, this->at(span, first));
#pragma unroll 1
        for (int row = first; row < end + TAPS - 1; row++) {
            chunk<FAST> own = given;
            this->push(x);
            x = load_if_any<FAST>(work.c.x, this->at(span, row + 1));
            given = load_if_any<FAST>(work.g.out, this->at(span, row + 1));
            add_row(own, row < end);
            if (row - (TAPS - 1) >= first || first == 0)
                finish_row(span, index, row - (TAPS - 1));
        }
    }
};

/* The blocks along y are workers, which take the runs of all spans in turn. */
template <bool FAST>
__global__ void __launch_bounds__(THREADS) backward_kernel(const __grid_constant__ job work)
{
    await_earlier_kernels();
    filter_gradients<FAST> own(work);
    int next = blockIdx.y;
#pragma unroll 1
    for (int index = 0; index < work.c.recurrence.count; index++) {
        vl_recurrent_span span = work.c.recurrence.spans[index];
        int runs = (span.rows + RUN - 1) / RUN;
#pragma unroll 1
        for (; next < runs; next += gridDim.y)
            own.run(span, index, next * RUN);
        next -= runs;
    }
#pragma unroll
    for (int tap = 0; tap < own.TAPS; tap++)
        if (int real = tap + own.kept + 1 - own.TAPS; work.sums.data && real >= 0)
            store<false>(work.sums, {blockIdx.y * (own.kept + 1) + real, own.column, own.count},
                         own.of_weights[tap]);
}

/* The totals are taps x channels. */
struct add_transposed {
    vl_accumulator weight;
    const float *totals;

    template <bool FAST> __device__ void run(place at, peak *) const
    {
        float values[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; i++)
            values[i] = i < at.count ? totals[i * weight.tensor.rows + at.row] : 0;
        accumulate(weight, at, load_sum<FAST>(weight, at), values);
    }
};

unsigned blocks_across(const job &work)
{
    return unsigned(vl_divide_up(vl_divide_up(work.c.x.columns, work.c.head_size) * work.team, THREADS));
}

bool is_usual(const job &work)
{
    return work.c.weight.columns <= USUAL_TAPS && work.c.head_size % CHUNK == 0 &&
           all_fast(work.c.x, work.c.out, work.g.out, work.g.x);
}

void forward(const vl_kernels *k, const vl_convolution *c)
{
    VL_ASSERT(vl_same_shape(c->out, c->x) && c->weight.columns <= VL_MAX_TAPS &&
              c->unit_columns % c->head_size == 0);
    job work = {*c, {}, {}, team_for(k, "convolution", c->head_size)};
    dim3 grid(blocks_across(work), unsigned(vl_divide_up(vl_longest_recurrence(&c->recurrence), RUN)),
              c->recurrence.count);
    launch_early(k, "convolution", is_usual(work) ? forward_kernel<true> : forward_kernel<false>,
                 {grid, THREADS}, work);
}

void backward(const vl_kernels *k, const vl_convolution *c, const vl_convolution_gradients *g)
{
    VL_ASSERT(vl_same_shape(g->out, c->x) && vl_same_shape(g->x, c->x));
    job work = {*c, *g, {}, team_for(k, "convolution", c->head_size)};
    int64_t taps = c->weight.columns, elements = taps * c->x.columns;
    int64_t room = VL_CUDA_SCRATCH_BYTES / 2 / int64_t(sizeof(float)) / elements - 1;
    int64_t workers = VL_MIN(VL_MIN(c->x.rows / RUN + 1, room), MOST_WORKERS);
    float *sums = static_cast<float *>(vl_cuda_upper_scratch(k)), *totals = sums + workers * elements;
    if (g->weight.tensor.data)
        work.sums = vl_matrix(sums, VL_F32, workers * taps, c->x.columns);
    launch_early(k, "convolution_backward", is_usual(work) ? backward_kernel<true> : backward_kernel<false>,
                 {dim3(blocks_across(work), unsigned(workers)), THREADS}, work);
    if (!work.sums.data)
        return;
    vl_cuda_sum_rows(k, {vl_matrix(totals, VL_F32, 1, elements), true},
                     vl_matrix(sums, VL_F32, workers, elements));
    each_chunk<false>(k, "convolution_backward", {c->x.columns, taps}, add_transposed{g->weight, totals});
}

} // namespace

void vl_cuda_add_convolution(vl_kernels *k)
{
    static const vl_convolution_kernels convolution_kernels = {.forward = forward, .backward = backward};
    k->convolution = &convolution_kernels;
}
