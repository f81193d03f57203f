/* RMS and layer norms. A group's statistics are its mean, which is 0 for RMS, and its inverse deviation. */
#include "kernels/cpu/operations.h"

typedef struct {
    const vl_norm *norm;
    vl_tensor out, x;
} forward_pass;

static void normalise_group(const vl_norm *norm, float *out, const float *x, float *statistics)
{
    int64_t width = norm->weight.columns;
    const float *weight = vl_cpu_row(norm->weight, 0), *bias = vl_cpu_row(norm->bias, 0);
    double total = 0, squares = 0;
    for (int64_t i = 0; norm->kind == VL_LAYER_NORM && i < width; i++)
        total += x[i];
    float mean = (float)(total / (double)width);
    for (int64_t i = 0; i < width; i++)
        squares += (double)(x[i] - mean) * (x[i] - mean);
    float inverse = (float)(1 / sqrt(squares / (double)width + norm->epsilon));
    for (int64_t i = 0; i < width; i++)
        out[i] = (x[i] - mean) * inverse * (weight[i] + norm->weight_offset) + (bias ? bias[i] : 0);
    if (statistics) {
        statistics[0] = mean;
        statistics[1] = inverse;
    }
}

static float *statistics_of(const vl_norm *norm, vl_tensor x, int64_t row, int64_t column)
{
    return norm->statistics ? norm->statistics + 2 * ((row * x.columns + column) / norm->weight.columns)
                            : NULL;
}

static void normalise_row(const void *context, int64_t row)
{
    const forward_pass *pass = context;
    const float *x = vl_cpu_row(pass->x, row);
    for (int64_t first = 0; first < pass->x.columns; first += pass->norm->weight.columns)
        normalise_group(pass->norm, vl_cpu_row(pass->out, row) + first, x + first,
                        statistics_of(pass->norm, pass->x, row, first));
}

static void norm_forward(const vl_kernels *k, const vl_norm *norm, vl_tensor out, vl_tensor x)
{
    VL_ASSERT(vl_same_shape(out, x) && x.columns % norm->weight.columns == 0);
    vl_cpu_each_row(k, x, normalise_row, &(forward_pass){norm, out, x});
    vl_cpu_note_largest(out);
}

typedef struct {
    const vl_norm *norm;
    vl_tensor x;
    const vl_norm_gradients *gradients;
} backward_pass;

static void sum_parameter_gradients(const void *context, vl_cpu_run strip)
{
    const backward_pass *pass = context;
    const vl_norm_gradients *gradients = pass->gradients;
    float weight[VL_RUN] = {0}, bias[VL_RUN] = {0};
    for (int64_t row = 0; row < pass->x.rows; row++)
        for (int64_t first = strip.column; first < pass->x.columns; first += pass->norm->weight.columns) {
            const float *statistics = statistics_of(pass->norm, pass->x, row, first);
            const float *x = vl_cpu_row(pass->x, row) + first, *out = vl_cpu_row(gradients->out, row) + first;
            for (int i = 0; i < strip.count; i++) {
                weight[i] += out[i] * ((x[i] - statistics[0]) * statistics[1]);
                bias[i] += out[i];
            }
        }
    if (gradients->weight.tensor.data)
        vl_cpu_accumulate(&gradients->weight, strip, weight);
    if (gradients->bias.tensor.data)
        vl_cpu_accumulate(&gradients->bias, strip, bias);
}

static void backward_group(const backward_pass *pass, int64_t row, int64_t first)
{
    const vl_norm *norm = pass->norm;
    int64_t width = norm->weight.columns;
    const float *statistics = statistics_of(norm, pass->x, row, first), *weight = vl_cpu_row(norm->weight, 0);
    const float *x = vl_cpu_row(pass->x, row) + first, *out = vl_cpu_row(pass->gradients->out, row) + first;
    const float *skip = vl_cpu_row(pass->gradients->skip, row);
    float *result = vl_cpu_row(pass->gradients->x, row) + first, mean = statistics[0],
          inverse = statistics[1];
    double total = 0, along = 0;
    for (int64_t i = 0; i < width; i++) {
        float scaled = out[i] * (weight[i] + norm->weight_offset);
        total += scaled;
        along += scaled * ((x[i] - mean) * inverse);
    }
    float shift = norm->kind == VL_LAYER_NORM ? (float)(total / (double)width) : 0;
    float stretch = (float)(along / (double)width);
    for (int64_t i = 0; i < width; i++)
        result[i] = inverse * (out[i] * (weight[i] + norm->weight_offset) - shift -
                               (x[i] - mean) * inverse * stretch) +
                    (skip ? skip[first + i] : 0);
}

static void backward_row(const void *context, int64_t row)
{
    const backward_pass *pass = context;
    for (int64_t first = 0; first < pass->x.columns; first += pass->norm->weight.columns)
        backward_group(pass, row, first);
}

static void norm_backward(const vl_kernels *k, const vl_norm *norm, vl_tensor x,
                          const vl_norm_gradients *gradients)
{
    VL_ASSERT(vl_same_shape(gradients->out, x) && vl_same_shape(gradients->x, x));
    VL_ASSERT(vl_absent_or_like(gradients->skip, x) && (norm->statistics || x.rows == 0));
    backward_pass pass = {norm, x, gradients};
    if (gradients->weight.tensor.data || gradients->bias.tensor.data)
        vl_cpu_each_strip(k, x.rows, norm->weight.columns, sum_parameter_gradients, &pass);
    vl_cpu_each_row(k, x, backward_row, &pass);
    vl_cpu_note_largest(gradients->x);
}

void vl_cpu_add_norms(vl_kernels *k)
{
    static const vl_norm_kernels norm_kernels = {.forward = norm_forward, .backward = norm_backward};
    k->norm = &norm_kernels;
}
