/* Output gates, plain and with a norm. */
#include "kernels/cpu/operations.h"
#include "kernels/operations/gate.h"

typedef struct {
    vl_accumulator out;
    const vl_gated *gated;
    const vl_gate_gradients *gradients;
} gate_pass;

static void gate_run(const void *context, vl_cpu_run run)
{
    const gate_pass *pass = context;
    const float *gate = vl_cpu_row(pass->gated->gate, run.row);
    bool shared = pass->gated->gate.columns == 1;
    float values[VL_RUN];
    vl_cpu_load(values, pass->gated->x, run);
    for (int i = 0; i < run.count; i++)
        values[i] *= vl_sigmoid(1, gate[shared ? 0 : run.column + i]);
    vl_cpu_accumulate(&pass->out, run, values);
}

static void gate(const vl_kernels *k, vl_accumulator out, const vl_gated *gated)
{
    VL_ASSERT(vl_same_shape(out.tensor, gated->x));
    VL_ASSERT(gated->gate.columns == 1 || vl_same_shape(gated->gate, gated->x));
    vl_cpu_each_run(k, gated->x, gate_run, &(gate_pass){out, gated});
}

static void gate_backward_row(const void *context, int64_t row)
{
    const gate_pass *pass = context;
    const float *x = vl_cpu_row(pass->gated->x, row), *d_out = vl_cpu_row(pass->gradients->out, row);
    float *dx = vl_cpu_row(pass->gradients->x, row);
    int64_t gates = pass->gated->gate.columns, each = pass->gated->x.columns / gates;
    for (int64_t g = 0; g < gates; g++) {
        float open = vl_sigmoid(1, vl_cpu_row(pass->gated->gate, row)[g]);
        double sum = 0;
        for (int64_t i = g * each; i < (g + 1) * each; i++) {
            sum += (double)d_out[i] * x[i];
            dx[i] = d_out[i] * open;
        }
        vl_cpu_row(pass->gradients->gate, row)[g] = (float)sum * open * (1 - open);
    }
}

static void gate_backward(const vl_kernels *k, const vl_gated *gated, const vl_gate_gradients *gradients)
{
    VL_ASSERT(vl_same_shape(gradients->x, gated->x) && vl_same_shape(gradients->gate, gated->gate));
    vl_cpu_each_row(k, gated->x, gate_backward_row, &(gate_pass){.gated = gated, .gradients = gradients});
}

typedef struct {
    vl_tensor out;
    const vl_gated_norm *norm;
    const vl_gate_gradients *gradients;
} norm_pass;

static float inverse_deviation(const vl_gated_norm *norm, const float *head)
{
    double squares = 0;
    for (int64_t i = 0; i < norm->weight.columns; i++)
        squares += (double)head[i] * head[i];
    return (float)(1 / sqrt(squares / (double)norm->weight.columns + norm->epsilon));
}

static void norm_row(const void *context, int64_t row)
{
    const norm_pass *pass = context;
    const vl_gated_norm *norm = pass->norm;
    const float *weight = vl_cpu_row(norm->weight, 0);
    for (int64_t first = 0; first < norm->x.columns; first += norm->weight.columns) {
        const float *x = vl_cpu_row(norm->x, row) + first, *gate = vl_cpu_row(norm->gate, row) + first;
        float inverse = inverse_deviation(norm, x), *out = vl_cpu_row(pass->out, row) + first;
        for (int64_t i = 0; i < norm->weight.columns; i++)
            out[i] = x[i] * inverse * weight[i] * vl_activation_at(VL_SILU, gate[i]).value;
    }
}

static void gated_norm(const vl_kernels *k, vl_tensor out, const vl_gated_norm *norm)
{
    VL_ASSERT(vl_same_shape(out, norm->x) && vl_same_shape(norm->gate, norm->x));
    vl_cpu_each_row(k, out, norm_row, &(norm_pass){out, norm});
}

static void sum_weight_gradient(const void *context, vl_cpu_run strip)
{
    const norm_pass *pass = context;
    const vl_gated_norm *norm = pass->norm;
    float sums[VL_RUN] = {0};
    for (int64_t row = 0; row < norm->x.rows; row++)
        for (int64_t first = 0; first < norm->x.columns; first += norm->weight.columns) {
            const float *x = vl_cpu_row(norm->x, row) + first, *gate = vl_cpu_row(norm->gate, row) + first;
            const float *d_out = vl_cpu_row(pass->gradients->out, row) + first;
            float inverse = inverse_deviation(norm, x);
            for (int64_t i = strip.column; i < strip.column + strip.count; i++)
                sums[i - strip.column] +=
                    d_out[i] * x[i] * inverse * vl_activation_at(VL_SILU, gate[i]).value;
        }
    vl_cpu_accumulate(&pass->gradients->weight, strip, sums);
}

static void norm_backward_row(const void *context, int64_t row)
{
    const norm_pass *pass = context;
    const vl_gated_norm *norm = pass->norm;
    const float *weight = vl_cpu_row(norm->weight, 0);
    int64_t width = norm->weight.columns;
    for (int64_t first = 0; first < norm->x.columns; first += width) {
        const float *x = vl_cpu_row(norm->x, row) + first, *gate = vl_cpu_row(norm->gate, row) + first;
        const float *d_out = vl_cpu_row(pass->gradients->out, row) + first;
        float *dx = vl_cpu_row(pass->gradients->x, row) + first;
        float *d_gate = vl_cpu_row(pass->gradients->gate, row) + first, inverse = inverse_deviation(norm, x);
        double along = 0;
        for (int64_t i = 0; i < width; i++) {
            vl_activated silu = vl_activation_at(VL_SILU, gate[i]);
            d_gate[i] = d_out[i] * x[i] * inverse * weight[i] * silu.slope;
            dx[i] = d_out[i] * weight[i] * silu.value;
            along += (double)dx[i] * x[i] * inverse;
        }
        for (int64_t i = 0; i < width; i++)
            dx[i] = inverse * (dx[i] - x[i] * inverse * (float)(along / (double)width));
    }
}

static void gated_norm_backward(const vl_kernels *k, const vl_gated_norm *norm,
                                const vl_gate_gradients *gradients)
{
    VL_ASSERT(vl_same_shape(gradients->x, norm->x) && vl_same_shape(gradients->gate, norm->x));
    norm_pass pass = {.norm = norm, .gradients = gradients};
    if (gradients->weight.tensor.data)
        vl_cpu_each_strip(k, norm->x.rows, norm->weight.columns, sum_weight_gradient, &pass);
    vl_cpu_each_row(k, norm->x, norm_backward_row, &pass);
}

typedef struct {
    const vl_kernels *k;
    vl_tensor x;
    int64_t head_size;
    bool inverse;
} parting;

static void part_row(void *context, int64_t row, int worker)
{
    const parting *pass = context;
    int64_t size = pass->head_size, heads = pass->x.columns / (2 * size);
    float *x = vl_cpu_row(pass->x, row), *before = vl_cpu_scratch(pass->k, worker, pass->x.columns);
    memcpy(before, x, (size_t)pass->x.columns * sizeof(float));
    for (int64_t woven = 0; woven < 2 * heads; woven++) {
        int64_t parted = woven / 2 + (woven % 2 ? 0 : heads);
        memcpy(x + (pass->inverse ? woven : parted) * size, before + (pass->inverse ? parted : woven) * size,
               (size_t)size * sizeof(float));
    }
}

static void part_gates(const vl_kernels *k, vl_tensor x, int head_size, bool inverse)
{
    VL_ASSERT(x.columns % (2 * (int64_t)head_size) == 0);
    vl_pool_run(vl_cpu_pool(k), x.rows, part_row, &(parting){k, x, head_size, inverse});
}

void vl_cpu_add_gates(vl_kernels *k)
{
    static const vl_gate_kernels gate_kernels = {.forward = gate,
                                                 .backward = gate_backward,
                                                 .norm = gated_norm,
                                                 .norm_backward = gated_norm_backward,
                                                 .part = part_gates};
    k->gate = &gate_kernels;
}
