#include "kernels/profile.h"

#include "kernels/shapes.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { LABEL_SIZE = 64 };

/* Calls of one operation that differ at most in their rows. */
typedef struct {
    char label[LABEL_SIZE];
    int64_t calls;
    double flops, bytes, seconds;
} line;

typedef struct {
    vl_event *start, *end;
    size_t line;
} timing;

typedef struct {
    vl_kernels table; /* first, so that an operation finds the rest; it shares the inner table's state */
    vl_kernels *inner;
    struct {
        line *items;
        size_t count, capacity;
    } lines;
    struct {
        timing *items;
        size_t count, capacity;
    } timings;
    size_t timed; /* the timings after these are spare */
} profile;

/* Starts timing an operation, and returns the table to run it on. */
VL_PRINTF(4)
static const vl_kernels *begin(const vl_kernels *k, double flops, double bytes, const char *format, ...)
{
    profile *p = (profile *)k;
    line fresh = {0};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.label, sizeof fresh.label, format, arguments);
    va_end(arguments);
    size_t at = 0;
    while (at < p->lines.count && strcmp(p->lines.items[at].label, fresh.label) != 0)
        at++;
    if (at == p->lines.count)
        VL_PUSH(&p->lines, fresh);
    p->lines.items[at].calls++;
    p->lines.items[at].flops += flops;
    p->lines.items[at].bytes += bytes;

    if (p->timed == p->timings.count)
        VL_PUSH(&p->timings, (timing){k->event_create(k), k->event_create(k)});
    p->timings.items[p->timed].line = at;
    k->range(k, fresh.label);
    k->event_record(k, p->timings.items[p->timed].start, VL_COMPUTE_STREAM);
    return p->inner;
}

static void end(const vl_kernels *k)
{
    profile *p = (profile *)k;
    k->event_record(k, p->timings.items[p->timed++].end, VL_COMPUTE_STREAM);
    k->range(k, NULL);
}

static double size_of(vl_tensor x)
{
    return x.data ? (double)(x.rows * x.columns) * (double)vl_dtype_size(x.dtype) : 0;
}

static double traffic_of(vl_accumulator sum)
{
    return size_of(sum.tensor) * (sum.empty ? 1 : 2);
}

/* For an operation that memory bounds. A flat range's length is left out of its label, as rows are. */
static const vl_kernels *begin_pass(const vl_kernels *k, const char *name, vl_tensor x, double bytes)
{
    return x.rows == 1 ? begin(k, 0, bytes, "%s", name) : begin(k, 0, bytes, "%s %" PRId64, name, x.columns);
}

static const vl_kernels *begin_product(const vl_kernels *k, const char *name, const vl_product *p,
                                       bool gradient)
{
    int64_t depth = vl_product_depth(p);
    return begin(k, 2 * (double)(p->out.rows * p->out.columns) * (double)depth, 0,
                 "%s %" PRId64 " %s %" PRId64 "%s%s%s", name, gradient ? p->out.rows : depth,
                 gradient ? "x" : "->", p->out.columns, p->transpose_b || gradient ? "" : " back",
                 p->addend.data && !gradient ? " +" : "", vl_is_fp8(p->a.dtype) ? " fp8" : "");
}

static void product(const vl_kernels *k, const vl_product *p)
{
    const vl_kernels *inner = begin_product(k, "product", p, p->transpose_a);
    inner->product(inner, p);
    end(k);
}

static void accumulate_product(const vl_kernels *k, vl_accumulator sum, vl_tensor a, vl_tensor b, float scale)
{
    vl_product p = vl_gradient_product(sum, a, b, scale);
    const vl_kernels *inner = begin_product(k, "accumulate_product", &p, true);
    inner->accumulate_product(inner, sum, a, b, scale);
    end(k);
}

static void product_activate(const vl_kernels *k, const vl_product *p, vl_activation kind,
                             vl_tensor activated, bool keep)
{
    const vl_kernels *inner = begin_product(k, "product_activate", p, false);
    inner->product_activate(inner, p, kind, activated, keep);
    end(k);
}

static void product_activate_backward(const vl_kernels *k, const vl_product *p, vl_activation kind,
                                      vl_tensor x, vl_tensor activated)
{
    const vl_kernels *inner = begin_product(k, "product_activate_backward", p, false);
    inner->product_activate_backward(inner, p, kind, x, activated);
    end(k);
}

static void product_rotary(const vl_kernels *k, const vl_product *p, vl_tensor angles, int64_t columns)
{
    const vl_kernels *inner = begin_product(k, "product_rotary", p, false);
    inner->product_rotary(inner, p, angles, columns);
    end(k);
}

static void product_and_gradient(const vl_kernels *k, const vl_product *p, vl_accumulator sum, vl_tensor x)
{
    double flops = 2 * (double)(p->a.rows * p->a.columns) * (double)(p->out.columns + x.columns);
    const vl_kernels *inner =
        begin(k, flops, 0, "product_and_gradient %" PRId64 " -> %" PRId64, p->a.columns, p->out.columns);
    inner->product_and_gradient(inner, p, sum, x);
    end(k);
}

/* The backward pass counts as 2.5 forward ones, as is the custom for attention. */
static const vl_kernels *begin_attention(const vl_kernels *k, const vl_attention *a, bool backward)
{
    double pairs = 0, longest = 0;
    for (int i = 0; i < a->span_count; i++) {
        double queries = a->host_spans[i].queries, keys = a->host_spans[i].keys;
        pairs += queries * keys - (a->causal ? queries * (queries - 1) / 2 : 0);
        longest = VL_MAX(longest, keys);
    }
    return begin(k, (backward ? 10 : 4) * pairs * a->heads * a->head_size, 0, "attention%s %d x %d%s%s",
                 backward ? "_backward" : "", a->heads, a->head_size, a->causal ? " causal" : "",
                 longest <= 64 ? " short" : "");
}

static void attention(const vl_kernels *k, const vl_attention *a)
{
    const vl_kernels *inner = begin_attention(k, a, false);
    inner->attention(inner, a);
    end(k);
}

static void attention_backward(const vl_kernels *k, const vl_attention *a,
                               const vl_attention_gradients *gradients)
{
    const vl_kernels *inner = begin_attention(k, a, true);
    inner->attention_backward(inner, a, gradients);
    end(k);
}

static void norm(const vl_kernels *k, const vl_norm *n, vl_tensor out, vl_tensor x, vl_tensor branch,
                 vl_tensor sum)
{
    const vl_kernels *inner = begin_pass(k, "norm", x, size_of(out) + size_of(x) + 2 * size_of(branch));
    inner->norm(inner, n, out, x, branch, sum);
    end(k);
}

static void norm_backward(const vl_kernels *k, const vl_norm *n, vl_tensor x,
                          const vl_norm_gradients *gradients)
{
    const vl_kernels *inner =
        begin_pass(k, "norm_backward", x, 2 * size_of(x) + size_of(gradients->skip) + size_of(gradients->x));
    inner->norm_backward(inner, n, x, gradients);
    end(k);
}

static void rotary_angles(const vl_kernels *k, vl_tensor angles, vl_tensor positions, const int32_t *axes,
                          const float *frequencies)
{
    const vl_kernels *inner = begin_pass(k, "rotary_angles", angles, size_of(angles));
    inner->rotary_angles(inner, angles, positions, axes, frequencies);
    end(k);
}

static void rotary(const vl_kernels *k, vl_tensor x, vl_tensor angles, bool inverse)
{
    const vl_kernels *inner = begin_pass(k, "rotary", x, 2 * size_of(x) + size_of(angles));
    inner->rotary(inner, x, angles, inverse);
    end(k);
}

static void activate(const vl_kernels *k, vl_activation kind, vl_tensor out, vl_tensor x)
{
    const vl_kernels *inner = begin_pass(k, "activate", x, size_of(out) + size_of(x));
    inner->activate(inner, kind, out, x);
    end(k);
}

static void activate_backward(const vl_kernels *k, vl_activation kind, vl_tensor gradient, vl_tensor x)
{
    const vl_kernels *inner = begin_pass(k, "activate_backward", x, 2 * size_of(gradient) + size_of(x));
    inner->activate_backward(inner, kind, gradient, x);
    end(k);
}

static void swiglu(const vl_kernels *k, vl_tensor out, vl_tensor gate_up)
{
    const vl_kernels *inner = begin_pass(k, "swiglu", out, size_of(out) + size_of(gate_up));
    inner->swiglu(inner, out, gate_up);
    end(k);
}

static void swiglu_backward(const vl_kernels *k, vl_tensor gate_up, vl_tensor out_gradient, vl_tensor out)
{
    const vl_kernels *inner = begin_pass(k, "swiglu_backward", out_gradient,
                                         2 * size_of(gate_up) + size_of(out_gradient) + size_of(out));
    inner->swiglu_backward(inner, gate_up, out_gradient, out);
    end(k);
}

static void patches(const vl_kernels *k, vl_tensor out, const vl_patching *patching)
{
    double pixel_bytes = 3.0 * patching->frames * patching->height * patching->width;
    const vl_kernels *inner = begin_pass(k, "patches", out, size_of(out) + pixel_bytes);
    inner->patches(inner, out, patching);
    end(k);
}

static void cross_entropy(const vl_kernels *k, const vl_cross_entropy *loss)
{
    const vl_kernels *inner =
        begin_pass(k, "cross_entropy", loss->logits, size_of(loss->logits) * (loss->weights ? 2 : 1));
    inner->cross_entropy(inner, loss);
    end(k);
}

static void dropout(const vl_kernels *k, const vl_dropout *d, vl_accumulator out, vl_tensor x)
{
    const vl_kernels *inner = begin_pass(k, "dropout", x, traffic_of(out) + size_of(x));
    inner->dropout(inner, d, out, x);
    end(k);
}

static void gather_rows(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                        const float *scales)
{
    const vl_kernels *inner =
        begin_pass(k, "gather_rows", from, traffic_of(to) + size_of(vl_rows(from, 0, to.tensor.rows)));
    inner->gather_rows(inner, to, from, indices, scales);
    end(k);
}

static void scatter_rows(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                         const float *scales)
{
    double written = to.empty ? size_of(to.tensor) : 2 * size_of(vl_rows(to.tensor, 0, from.rows));
    const vl_kernels *inner = begin_pass(k, "scatter_rows", from, written + size_of(from));
    inner->scatter_rows(inner, to, from, indices, scales);
    end(k);
}

static void zero(const vl_kernels *k, vl_tensor x)
{
    const vl_kernels *inner = begin(k, 0, size_of(x), "zero");
    inner->zero(inner, x);
    end(k);
}

static void add(const vl_kernels *k, vl_accumulator sum, vl_tensor x, float scale)
{
    const vl_kernels *inner = begin_pass(k, "add", x, traffic_of(sum) + size_of(x));
    inner->add(inner, sum, x, scale);
    end(k);
}

static void transpose(const vl_kernels *k, vl_accumulator to, vl_tensor from)
{
    const vl_kernels *inner = begin(k, 0, traffic_of(to) + size_of(from), "transpose");
    inner->transpose(inner, to, from);
    end(k);
}

static void sum_rows(const vl_kernels *k, vl_accumulator sum, vl_tensor x)
{
    const vl_kernels *inner = begin_pass(k, "sum_rows", x, size_of(x));
    inner->sum_rows(inner, sum, x);
    end(k);
}

static void sum_squares(const vl_kernels *k, double *sum, vl_tensor x)
{
    const vl_kernels *inner = begin(k, 0, size_of(x), "sum_squares");
    inner->sum_squares(inner, sum, x);
    end(k);
}

static void adamw(const vl_kernels *k, const vl_adamw *update)
{
    double state = size_of(update->master) + size_of(update->first_moment) + size_of(update->second_moment);
    const vl_kernels *inner =
        begin(k, 0, 2 * state + size_of(update->gradient) + size_of(update->weights), "adamw");
    inner->adamw(inner, update);
    end(k);
}

static void quantise(const vl_kernels *k, const vl_quantised *out, vl_tensor weights)
{
    const vl_kernels *inner = begin(k, 0, size_of(weights) + (double)vl_quantised_bytes(out), "quantise");
    inner->quantise(inner, out, weights);
    end(k);
}

static void dequantise(const vl_kernels *k, vl_tensor out, const vl_quantised *weights)
{
    const vl_kernels *inner = begin(k, 0, size_of(out) + (double)vl_quantised_bytes(weights), "dequantise");
    inner->dequantise(inner, out, weights);
    end(k);
}

static void to_fp8(const vl_kernels *k, vl_tensor out, vl_tensor transposed, vl_tensor x)
{
    const vl_kernels *inner =
        begin_pass(k, x.largest ? "to_fp8" : "to_fp8, measuring", x,
                   size_of(x) * (x.largest ? 1 : 2) + size_of(out) + size_of(transposed));
    inner->to_fp8(inner, out, transposed, x);
    end(k);
}

static void destroy(vl_kernels *k)
{
    profile *p = (profile *)k;
    for (size_t i = 0; i < p->timings.count; i++) {
        k->event_destroy(k, p->timings.items[i].start);
        k->event_destroy(k, p->timings.items[i].end);
    }
    p->inner->destroy(p->inner);
    free(p->timings.items);
    free(p->lines.items);
    free(p);
}

static vl_status allocate(const vl_kernels *k, vl_memory kind, int64_t bytes, void **out, vl_error *err)
{
    const vl_kernels *inner = ((const profile *)k)->inner;
    return inner->allocate(inner, kind, bytes, out, err);
}

static void release(const vl_kernels *k, vl_memory kind, void *memory)
{
    const vl_kernels *inner = ((const profile *)k)->inner;
    inner->release(inner, kind, memory);
}

vl_kernels *vl_profile_kernels(vl_kernels *inner)
{
    profile *p = vl_allocate(1, sizeof *p);
    p->inner = inner;
    vl_kernels *k = &p->table;
    *k = *inner;
    k->destroy = destroy;
    k->allocate = allocate;
    k->release = release;
    k->product = product;
    k->accumulate_product = accumulate_product;
    k->product_activate = product_activate;
    k->product_activate_backward = product_activate_backward;
    k->product_rotary = product_rotary;
    k->product_and_gradient = product_and_gradient;
    k->attention = attention;
    k->attention_backward = attention_backward;
    k->norm = norm;
    k->norm_backward = norm_backward;
    k->rotary_angles = rotary_angles;
    k->rotary = rotary;
    k->activate = activate;
    k->activate_backward = activate_backward;
    k->swiglu = swiglu;
    k->swiglu_backward = swiglu_backward;
    k->patches = patches;
    k->cross_entropy = cross_entropy;
    k->dropout = dropout;
    k->gather_rows = gather_rows;
    k->scatter_rows = scatter_rows;
    k->zero = zero;
    k->add = add;
    k->transpose = transpose;
    k->sum_rows = sum_rows;
    k->sum_squares = sum_squares;
    k->adamw = adamw;
    k->quantise = quantise;
    k->dequantise = dequantise;
    k->to_fp8 = to_fp8;
    return k;
}

static int slowest_first(const void *left, const void *right)
{
    double a = ((const line *)left)->seconds, b = ((const line *)right)->seconds;
    return (a < b) - (a > b);
}

static void print_line(vl_buffer *out, const line *l, double whole)
{
    vl_buffer_printf(out, "%-48s %6" PRId64 " %10.2f %5.1f%%", l->label, l->calls, l->seconds * 1e3,
                     whole > 0 ? 100 * l->seconds / whole : 0);
    if (l->seconds > 0 && l->flops > 0)
        vl_buffer_printf(out, " %8.*f TFLOP/s", l->flops / l->seconds < 1e13 ? 3 : 0,
                         l->flops / l->seconds / 1e12);
    else if (l->seconds > 0 && l->bytes > 0)
        vl_buffer_printf(out, " %8.0f GB/s", l->bytes / l->seconds / 1e9);
    vl_buffer_append_text(out, "\n");
}

static void print_report(profile *p, vl_buffer *out)
{
    const vl_kernels *k = p->inner;
    line whole = {"total", (int64_t)p->timed}, between = {"between operations", (int64_t)p->timed - 1};
    whole.seconds = between.seconds =
        k->event_seconds(k, p->timings.items[0].start, p->timings.items[p->timed - 1].end);
    for (size_t i = 0; i < p->timed; i++) {
        const timing *t = &p->timings.items[i];
        double seconds = k->event_seconds(k, t->start, t->end);
        p->lines.items[t->line].seconds += seconds;
        between.seconds -= seconds;
    }
    qsort(p->lines.items, p->lines.count, sizeof(line), slowest_first);
    vl_buffer_printf(out, "%-48s %6s %10s %6s %8s\n", "operation", "calls", "ms", "share", "rate");
    for (size_t i = 0; i < p->lines.count; i++) {
        print_line(out, &p->lines.items[i], whole.seconds);
        whole.flops += p->lines.items[i].flops;
    }
    print_line(out, &between, whole.seconds);
    print_line(out, &whole, whole.seconds);
}

vl_status vl_profile_report(const vl_kernels *profiled, vl_buffer *out, vl_error *err)
{
    VL_ASSERT(profiled->destroy == destroy);
    profile *p = (profile *)profiled;
    vl_status status = VL_OK;
    if (out && p->timed > 0) {
        status = profiled->host_wait(profiled, p->timings.items[p->timed - 1].end, err);
        if (status == VL_OK)
            print_report(p, out);
    }
    p->timed = p->lines.count = 0;
    return status;
}
