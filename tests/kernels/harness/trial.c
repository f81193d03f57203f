/* A trial's tensors, with their margins and their poison. */
#include "tests/kernels/harness/record.h"

#include "kernels/common/formulas.h"
#include "shared/base/log.h"

#include <stdlib.h>

enum { MARGIN = 4096, POISON = 0xff /* NaN in every floating dtype */, PATTERN = 1 << 18 };

void *trial_host(trial *t, int64_t size)
{
    VL_PUSH(&t->host, vl_allocate((size_t)size + 1, 1));
    return t->host.items[t->host.count - 1];
}

void trial_expect(trial *t, bool holds, const char *format, ...)
{
    if (holds)
        return;
    va_list arguments;
    va_start(arguments, format);
    vl_buffer_append_text(&t->failures, "    ");
    vl_buffer_vprintf(&t->failures, format, arguments);
    vl_buffer_append_text(&t->failures, "\n");
    va_end(arguments);
}

bool trial_wait(trial *t)
{
    vl_error err = {0};
    vl_status status = t->k->host_wait(t->k, NULL, &err);
    trial_expect(t, status == VL_OK, "%s", err.message);
    return status == VL_OK;
}

void trial_limit_layout(trial *t, trial_layout worst)
{
    t->layout = VL_MIN(t->layout, worst);
}

float nudge_direction(nudge n, int64_t element)
{
    return vl_random(n.direction, (uint64_t)element) & 1 ? 1 : -1;
}

/* Towards zero, which is quick. */
static float to_bf16(float value)
{
    return vl_bits_float(vl_float_bits(value) & 0xffff0000u);
}

/* The sum of four uniform values is near enough to normal, and quick. */
static float *normal_values(trial *t, int64_t count, float spread)
{
    float *values = trial_host(t, count * (int64_t)sizeof(float));
    uint64_t key = vl_random(1, t->blocks.count);
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = vl_random(key, (uint64_t)i);
        uint64_t sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        values[i] = to_bf16(((float)sum / 65535 - 2) * 1.7320508f * spread);
    }
    return values;
}

static int64_t offset_of(const block *b, int64_t row)
{
    return (uint8_t *)vl_rows(b->tensor, row, 1).data - b->device;
}

static size_t row_bytes(vl_tensor x)
{
    return (size_t)x.columns * vl_dtype_size(x.dtype);
}

/* The block is valid until the next is made. */
static block *make_block(trial *t, block_role role, vl_dtype dtype, int64_t rows, int64_t columns,
                         trial_layout layout)
{
    int64_t size = (int64_t)vl_dtype_size(dtype);
    block b = {"an input", role, .tensor = vl_matrix(NULL, dtype, rows, columns)};
    if (layout != DENSE)
        b.tensor.stride = layout == PADDED ? vl_round_up(columns, 16) + 16 : (columns + 2) | 1;
    int64_t first = MARGIN + (layout == DENSE ? 0 : layout == PADDED ? 16 : size);
    b.bytes = first + rows * b.tensor.stride * size + MARGIN;
    vl_error err;
    void *memory;
    if (t->k->allocate(t->k, VL_DEVICE_MEMORY, b.bytes, &memory, &err) != VL_OK) {
        vl_log_error(&err);
        exit(1);
    }
    b.device = memory;
    b.tensor.data = b.device + first;
    if (t->timing_seconds == 0 || role == INPUT) {
        b.image = trial_host(t, b.bytes);
        memset(b.image, POISON, (size_t)b.bytes);
    }
    VL_PUSH(&t->blocks, b);
    return &t->blocks.items[t->blocks.count - 1];
}

static vl_tensor send(trial *t, const block *b)
{
    if (b->image)
        t->k->copy(t->k, VL_COMPUTE_STREAM, b->device, b->image, b->bytes);
    return b->tensor;
}

vl_tensor trial_values(trial *t, vl_dtype dtype, int64_t rows, int64_t columns, const float *values)
{
    bool nudged = t->nudge.step != 0 && t->nudge.block == t->blocks.count;
    block *b = make_block(t, INPUT, dtype, rows, columns, t->layout);
    b->before = trial_host(t, rows * columns * (int64_t)sizeof(float));
    for (int64_t i = 0; i < rows * columns; i++)
        b->before[i] = to_bf16(values[i]) + (nudged ? t->nudge.step * nudge_direction(t->nudge, i) : 0);
    for (int64_t row = 0; row < rows; row++)
        vl_convert(b->image + offset_of(b, row), dtype, b->before + row * columns, VL_F32, (size_t)columns);
    return send(t, b);
}

/* A timing's tensors are too large to draw on the host, so the device repeats a pattern. */
static vl_tensor patterned_input(trial *t, vl_dtype dtype, int64_t rows, int64_t columns, float spread)
{
    int64_t count = VL_MIN(rows * columns, PATTERN - 1), size = (int64_t)vl_dtype_size(dtype);
    void *pattern = trial_host(t, count * size);
    vl_convert(pattern, dtype, normal_values(t, count, spread), VL_F32, (size_t)count);
    vl_tensor x = make_block(t, SCRATCH, dtype, rows, columns, DENSE)->tensor;
    t->k->copy(t->k, VL_COMPUTE_STREAM, x.data, pattern, count * size);
    for (int64_t done = count * size, total = rows * columns * size; done < total; done *= 2)
        t->k->copy(t->k, VL_COMPUTE_STREAM, (char *)x.data + done, x.data, VL_MIN(done, total - done));
    return x;
}

vl_tensor trial_input(trial *t, vl_dtype dtype, int64_t rows, int64_t columns, float spread)
{
    if (t->timing_seconds > 0)
        return patterned_input(t, dtype, rows, columns, spread);
    return trial_values(t, dtype, rows, columns, normal_values(t, rows * columns, spread));
}

vl_tensor trial_output(trial *t, const char *name, vl_dtype dtype, int64_t rows, int64_t columns,
                       double tolerance)
{
    block *b = make_block(t, OUTPUT, dtype, rows, columns, t->layout);
    b->name = name;
    b->tolerance = tolerance;
    return send(t, b);
}

void *trial_upload(trial *t, const void *bytes, int64_t size)
{
    block *b = make_block(t, INPUT, VL_U8, 1, size, DENSE);
    if (size > 0)
        memcpy(b->image + offset_of(b, 0), bytes, (size_t)size);
    return send(t, b).data;
}

void *trial_scratch(trial *t, int64_t size)
{
    block *b = make_block(t, SCRATCH, VL_U8, 1, size, DENSE);
    b->name = "scratch";
    return send(t, b).data;
}

static size_t block_of(const trial *t, vl_tensor x)
{
    size_t i = 0;
    while (i < t->blocks.count && t->blocks.items[i].tensor.data != x.data)
        i++;
    VL_ASSERT(i < t->blocks.count);
    return i;
}

void trial_changes(trial *t, const char *name, vl_tensor input, double tolerance)
{
    block *b = &t->blocks.items[block_of(t, input)];
    b->name = name;
    b->role = OUTPUT;
    b->tolerance = tolerance;
}

void trial_objective(trial *t, vl_tensor output, vl_tensor weights)
{
    VL_PUSH(&t->objectives, (block_pair){block_of(t, output), block_of(t, weights)});
}

void trial_gradient(trial *t, vl_tensor input, vl_tensor gradient)
{
    VL_PUSH(&t->gradients, (block_pair){block_of(t, input), block_of(t, gradient)});
}

/* Of a tensor on the host. FP8 is judged by its codes. */
static float *values_of(trial *t, vl_tensor x)
{
    float *values = trial_host(t, x.rows * x.columns * (int64_t)sizeof(float));
    for (int64_t row = 0; row < x.rows; row++) {
        const uint8_t *bytes = vl_rows(x, row, 1).data;
        if (x.dtype <= VL_F16)
            vl_convert(values + row * x.columns, VL_F32, bytes, x.dtype, (size_t)x.columns);
        for (int64_t i = 0; x.dtype == VL_I32 && i < x.columns; i++)
            values[row * x.columns + i] = (float)((const int32_t *)vl_rows(x, row, 1).data)[i];
        for (int64_t i = 0; vl_is_fp8(x.dtype) && i < x.columns; i++)
            values[row * x.columns + i] = (bytes[i] & 0x7f) == 0x7f ? NAN : (float)bytes[i];
    }
    return values;
}

static uint8_t *download(trial *t, const void *device, int64_t bytes)
{
    uint8_t *copy = trial_host(t, bytes);
    t->k->copy(t->k, VL_COMPUTE_STREAM, copy, device, bytes);
    trial_wait(t);
    return copy;
}

const float *trial_read(trial *t, vl_tensor tensor)
{
    int64_t elements = tensor.rows ? (tensor.rows - 1) * tensor.stride + tensor.columns : 0;
    tensor.data = download(t, tensor.data, elements * (int64_t)vl_dtype_size(tensor.dtype));
    return values_of(t, tensor);
}

static void inspect(trial *t, block *b)
{
    uint8_t *image = download(t, b->device, b->bytes);
    vl_tensor x = b->tensor;
    x.data = image + offset_of(b, 0);
    if (b->role == OUTPUT) {
        b->after = values_of(t, x);
        int64_t good = 0;
        while (good < x.rows * x.columns && isfinite(b->after[good]))
            good++;
        if (good < x.rows * x.columns)
            trial_expect(t, false, "%s is unwritten or not finite at row %ld, column %ld", b->name,
                         (long)(good / x.columns), (long)(good % x.columns));
    }
    for (int64_t row = 0; b->role != INPUT && row < x.rows; row++)
        memcpy(image + offset_of(b, row), b->image + offset_of(b, row), row_bytes(x));
    trial_expect(t, memcmp(image, b->image, (size_t)b->bytes) == 0, "%s (tensor %ld) was written %s", b->name,
                 (long)(b - t->blocks.items), b->role == INPUT ? "to" : "outside its rows");
}

void trial_run(trial *t)
{
    t->test->run(t, t->k, t->test->sizes);
    if (!trial_wait(t) || t->timing_seconds > 0)
        return;
    for (size_t i = 0; i < t->blocks.count; i++)
        inspect(t, &t->blocks.items[i]);
}

void trial_free(trial *t)
{
    for (size_t i = 0; i < t->blocks.count; i++)
        t->k->release(t->k, VL_DEVICE_MEMORY, t->blocks.items[i].device);
    for (size_t i = 0; i < t->host.count; i++)
        free(t->host.items[i]);
    free(t->blocks.items);
    free(t->host.items);
    free(t->objectives.items);
    free(t->gradients.items);
    vl_buffer_free(&t->failures);
}
