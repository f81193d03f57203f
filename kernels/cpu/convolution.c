/* The causal convolution. An item of work is one head's channels, through all spans. */
#include "kernels/operations/convolution.h"
#include "kernels/cpu/operations.h"

typedef struct {
    const vl_kernels *k;
    const vl_convolution *c;
    const vl_convolution_gradients *gradients;
} convolution_pass;

/* The channels of one item, in one span. */
typedef struct {
    const vl_convolution *c;
    vl_recurrent_span span;
    int64_t first;
    int count, taps;
    float *history; /* taps - 1 rows of the initial state, then the span's rows of x */
} strip;

static strip strip_of(const vl_convolution *c, int64_t item)
{
    int64_t first = item * c->head_size;
    return (strip){c, .first = first, .count = (int)VL_MIN(c->head_size, c->x.columns - first),
                   .taps = (int)c->weight.columns};
}

static float *state_row(const strip *s, vl_tensor states, int64_t slot, int row)
{
    return vl_cpu_row(states, slot) + row * s->c->x.columns + s->first;
}

static void load_history(const strip *s)
{
    size_t bytes = (size_t)s->count * sizeof(float);
    for (int row = 0; row < s->taps - 1; row++)
        if (s->span.initial == VL_NO_SLOT)
            memset(s->history + (int64_t)row * s->count, 0, bytes);
        else
            memcpy(s->history + (int64_t)row * s->count,
                   state_row(s, s->c->recurrence.states, s->span.initial, row), bytes);
    for (int64_t row = 0; row < s->span.rows; row++)
        memcpy(s->history + (row + s->taps - 1) * s->count,
               vl_cpu_row(s->c->x, s->span.first + row) + s->first, bytes);
}

/* Fills y and the activation's slopes, and returns the factor that gives y unit length, or 1. */
static float activate_row(const strip *s, int64_t row, float *y, float *slopes)
{
    const float *weights = vl_cpu_row(s->c->weight, s->first);
    double squares = 0;
    for (int i = 0; i < s->count; i++) {
        float sum = 0;
        for (int tap = 0; tap < s->taps; tap++)
            sum += weights[i * s->c->weight.stride + tap] * s->history[(row + tap) * s->count + i];
        vl_activated silu = vl_activation_at(VL_SILU, sum);
        y[i] = silu.value;
        slopes[i] = silu.slope;
        squares += (double)y[i] * y[i];
    }
    return s->first < s->c->unit_columns ? (float)(1 / sqrt(squares + VL_UNIT_EPSILON)) : 1;
}

static void forward_item(void *context, int64_t item, int worker)
{
    const convolution_pass *pass = context;
    const vl_convolution *c = pass->c;
    strip s = strip_of(c, item);
    for (int span = 0; span < c->recurrence.count; span++) {
        s.span = c->recurrence.spans[span];
        s.history = vl_cpu_scratch(pass->k, worker, (int64_t)(s.span.rows + s.taps) * s.count);
        load_history(&s);
        for (int64_t row = 0; row < s.span.rows; row++) {
            float *out = vl_cpu_row(c->out, s.span.first + row) + s.first, slopes[VL_RUN];
            float factor = activate_row(&s, row, out, slopes);
            for (int i = 0; i < s.count; i++)
                out[i] *= factor;
        }
        for (int row = 0; s.span.final != VL_NO_SLOT && row < s.taps - 1; row++)
            memcpy(state_row(&s, c->recurrence.states, s.span.final, row),
                   s.history + (int64_t)(s.span.rows + row) * s.count, (size_t)s.count * sizeof(float));
    }
}

/* Adds to `d_history`, which is shaped as the history, and to `d_weights`, which is count x taps. */
static void backward_row(const strip *s, int64_t row, const float *d_out, float *d_history, float *d_weights)
{
    const float *weights = vl_cpu_row(s->c->weight, s->first);
    float y[VL_RUN], slopes[VL_RUN], factor = activate_row(s, row, y, slopes);
    double along = 0;
    for (int i = 0; s->first < s->c->unit_columns && i < s->count; i++)
        along += (double)d_out[i] * y[i];
    for (int i = 0; i < s->count; i++) {
        float d_sum = factor * (d_out[i] - y[i] * factor * factor * (float)along) * slopes[i];
        for (int tap = 0; tap < s->taps; tap++) {
            int64_t at = (row + tap) * s->count + i;
            d_history[at] += d_sum * weights[i * s->c->weight.stride + tap];
            d_weights[i * s->taps + tap] += d_sum * s->history[at];
        }
    }
}

static void backward_span(const strip *s, int span, const vl_convolution_gradients *g, float *d_history,
                          float *d_weights)
{
    size_t bytes = (size_t)s->count * sizeof(float);
    memset(d_history, 0, (size_t)(s->span.rows + s->taps) * bytes);
    for (int row = 0; g->states.final.data && s->span.final != VL_NO_SLOT && row < s->taps - 1; row++)
        memcpy(d_history + (int64_t)(s->span.rows + row) * s->count,
               state_row(s, g->states.final, s->span.final, row), bytes);
    for (int64_t row = 0; row < s->span.rows; row++)
        backward_row(s, row, vl_cpu_row(g->out, s->span.first + row) + s->first, d_history, d_weights);

    for (int64_t row = 0; row < s->span.rows; row++)
        memcpy(vl_cpu_row(g->x, s->span.first + row) + s->first, d_history + (row + s->taps - 1) * s->count,
               bytes);
    if (s->span.initial == VL_NO_SLOT)
        memset(d_history, 0, (size_t)(s->taps - 1) * bytes);
    for (int row = 0; g->states.initial.data && row < s->taps - 1; row++)
        memcpy(state_row(s, g->states.initial, span, row), d_history + (int64_t)row * s->count, bytes);
}

static void backward_item(void *context, int64_t item, int worker)
{
    const convolution_pass *pass = context;
    strip s = strip_of(pass->c, item);
    float d_weights[VL_RUN * VL_MAX_TAPS] = {0};
    for (int span = 0; span < pass->c->recurrence.count; span++) {
        s.span = pass->c->recurrence.spans[span];
        int64_t elements = (int64_t)(s.span.rows + s.taps) * s.count;
        s.history = vl_cpu_scratch(pass->k, worker, 2 * elements);
        load_history(&s);
        backward_span(&s, span, pass->gradients, s.history + elements, d_weights);
    }
    for (int64_t i = 0; pass->gradients->weight.tensor.data && i < s.count; i++)
        vl_cpu_accumulate(&pass->gradients->weight, (vl_cpu_run){s.first + i, 0, s.taps},
                          d_weights + i * s.taps);
}

static int64_t count_items(const vl_convolution *c)
{
    VL_ASSERT(c->weight.rows == c->x.columns && c->weight.columns <= VL_MAX_TAPS);
    VL_ASSERT(c->head_size <= VL_RUN && c->unit_columns % c->head_size == 0);
    return vl_divide_up(c->x.columns, c->head_size);
}

static void forward(const vl_kernels *k, const vl_convolution *c)
{
    VL_ASSERT(vl_same_shape(c->out, c->x));
    vl_pool_run(vl_cpu_pool(k), count_items(c), forward_item, &(convolution_pass){k, c});
}

static void backward(const vl_kernels *k, const vl_convolution *c, const vl_convolution_gradients *gradients)
{
    VL_ASSERT(vl_same_shape(gradients->out, c->x) && vl_same_shape(gradients->x, c->x));
    vl_pool_run(vl_cpu_pool(k), count_items(c), backward_item, &(convolution_pass){k, c, gradients});
}

void vl_cpu_add_convolution(vl_kernels *k)
{
    static const vl_convolution_kernels convolution_kernels = {.forward = forward, .backward = backward};
    k->convolution = &convolution_kernels;
}
