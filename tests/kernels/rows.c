/* Cases for moving, adding and summing rows. */
#include "tests/kernels/trial.h"

#include "shared/base/random.h"

#include <math.h>
#include <string.h>

enum { ADDED = 1 << 0, WIDE_SUM = 1 << 1, WIDE_INPUT = 1 << 2, STOCHASTIC = 1 << 3, SCALES = 1 << 4 };

/* Without WIDE_SUM it is bf16 on both tables, which then round alike. */
static vl_accumulator make_sum(trial *t, int64_t rows, int64_t columns, int64_t flags, double tolerance)
{
    vl_dtype dtype = flags & WIDE_SUM ? VL_F32 : VL_BF16;
    vl_tensor sum = flags & ADDED ? trial_input(t, dtype, rows, columns, 1)
                                  : trial_output(t, "", dtype, rows, columns, 0);
    trial_changes(t, "sum", sum, tolerance);
    return (vl_accumulator){sum, !(flags & ADDED), flags & STOCHASTIC ? 1234 : 0};
}

static vl_tensor make_input(trial *t, int64_t rows, int64_t columns, int64_t flags)
{
    return trial_input(t, flags & WIDE_INPUT ? VL_F32 : VL_BF16, rows, columns, 1);
}

/* A seventh are negative, and the small ones repeat most, as tokens do. */
static const int32_t *make_indices(trial *t, int64_t count, int64_t bound)
{
    int32_t *indices = trial_host(t, count * 4);
    for (int64_t i = 0; i < count; i++)
        indices[i] = i % 7 == 3 ? -1 : (int32_t)pow((double)bound + 1, vl_random_unit(8, (uint64_t)i)) - 1;
    return trial_upload(t, indices, count * 4);
}

static const float *make_scales(trial *t, int64_t count, int64_t flags)
{
    return flags & SCALES ? trial_input(t, VL_F32, 1, count, 1).data : NULL;
}

/* rows, columns, the table's rows, flags */
static void gather(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_accumulator to = make_sum(t, sizes[0], sizes[1], sizes[3], EXACT);
    vl_tensor table = make_input(t, sizes[2], sizes[1], sizes[3]);
    const int32_t *indices = make_indices(t, sizes[0], sizes[2]);
    const float *scales = make_scales(t, sizes[0], sizes[3]);
    while (trial_repeat(t, "", 0, 2 * vl_bytes_of(to.tensor)))
        vl_op_gather_rows(k, to, table, indices, scales);
}

static void scatter(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_accumulator table = make_sum(t, sizes[2], sizes[1], sizes[3], EXACT);
    vl_tensor from = make_input(t, sizes[0], sizes[1], sizes[3]);
    const int32_t *indices = make_indices(t, sizes[0], sizes[2]);
    const float *scales = make_scales(t, sizes[0], sizes[3]);
    while (trial_repeat(t, "", 0, vl_bytes_of(from)))
        vl_op_scatter_rows(k, table, from, indices, scales);
}

static void embedding(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_tensor table = trial_input(t, k->dtype, sizes[2], sizes[1], 1);
    vl_tensor out = trial_output(t, "out", k->dtype, sizes[0], sizes[1], EXACT);
    vl_tensor out_gradient = trial_input(t, k->dtype, sizes[0], sizes[1], 1);
    vl_accumulator gradient = make_sum(t, sizes[2], sizes[1], WIDE_SUM, EXACT);
    const int32_t *indices = make_indices(t, sizes[0], sizes[2]);
    const float *scales = make_scales(t, sizes[0], SCALES);
    vl_op_gather_rows(k, (vl_accumulator){out, true}, table, indices, scales);
    vl_op_scatter_rows(k, gradient, out_gradient, indices, scales);
    trial_objective(t, out, out_gradient);
    trial_gradient(t, table, gradient.tensor);
}

/* rows, columns, flags */
static void add(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_accumulator sum = make_sum(t, sizes[0], sizes[1], sizes[2], EXACT);
    vl_tensor x = make_input(t, sizes[0], sizes[1], sizes[2]);
    while (trial_repeat(t, "", 0, (sum.empty ? 1 : 2) * vl_bytes_of(sum.tensor) + vl_bytes_of(x)))
        vl_op_add(k, sum, x, 0.3f);
}

/* Pairs of rows and columns, up to the first without columns. */
static void copy(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_copies copies = {0};
    for (; sizes[1]; sizes += 2, copies.count++) {
        copies.from[copies.count] = trial_input(t, k->dtype, sizes[0], sizes[1], 1);
        copies.to[copies.count] = trial_output(t, "a copy", k->dtype, sizes[0], sizes[1], EXACT);
    }
    vl_op_copy(k, &copies);
    for (int i = 0; i < copies.count; i++) {
        size_t bytes = (size_t)(copies.to[i].rows * copies.to[i].columns) * sizeof(float);
        trial_expect(t, !memcmp(trial_read(t, copies.to[i]), trial_read(t, copies.from[i]), bytes),
                     "copy %d differs", i);
    }
}

/* Steps far below bf16's own add up, where rounding to nearest would lose every one. */
static void small_steps(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    float *ones = trial_host(t, sizes[0] * 4);
    for (int64_t i = 0; i < sizes[0]; i++)
        ones[i] = 1;
    vl_tensor sum = trial_values(t, VL_BF16, 1, sizes[0], ones),
              x = trial_values(t, VL_BF16, 1, sizes[0], ones);
    trial_changes(t, "sum", sum, EXACT);
    for (uint64_t step = 0; step < 50; step++)
        vl_op_add(k, (vl_accumulator){sum, false, vl_random(2, step)}, x, 1e-3f);
    const float *values = trial_read(t, sum);
    double mean = 0;
    for (int64_t i = 0; i < sizes[0]; i++)
        mean += values[i] / (double)sizes[0];
    trial_expect(t, fabs(mean - 1.05) < 1e-3, "the mean is %.5f, not 1.05", mean);
}

static void transpose(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_accumulator to = make_sum(t, sizes[0], sizes[1], sizes[2], EXACT);
    vl_tensor from = make_input(t, sizes[1], sizes[0], sizes[2]);
    vl_op_transpose(k, to, from);
    trial_expect(t, !to.empty || trial_read(t, to.tensor)[1] == trial_read(t, from)[sizes[0]],
                 "it is not transposed");
}

static void zero(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_tensor x = make_sum(t, sizes[0], sizes[1], sizes[2], EXACT).tensor;
    vl_op_zero(k, x);
    const float *values = trial_read(t, x);
    for (int64_t i = 0; i < sizes[0] * sizes[1]; i++)
        trial_expect(t, values[i] == 0, "element %ld is not zero", (long)i);
}

static void sum_rows(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_accumulator sum = make_sum(t, 1, sizes[1], sizes[2] | WIDE_SUM, FLOAT_ERROR);
    vl_tensor x = make_input(t, sizes[0], sizes[1], sizes[2]);
    while (trial_repeat(t, "", 0, vl_bytes_of(x)))
        vl_op_sum_rows(k, sum, x);
}

/* An upload, a sum and a download, each on its own stream, in the order that events give them. */
static void streams(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_error err;
    void *pinned;
    vl_tensor x = trial_output(t, "x", VL_F32, 1, sizes[0], EXACT);
    VL_ASSERT(k->allocate(k, VL_PINNED_MEMORY, sizes[0] * 4, &pinned, &err) == VL_OK);
    float *values = pinned;
    for (int64_t i = 0; i < sizes[0]; i++)
        values[i] = (float)i;
    vl_event *event = k->event_create(k);
    trial_expect(t, k->event_passed(k, event), "a new event has not passed");
    k->event_record(k, event, VL_COMPUTE_STREAM);
    k->stream_wait(k, VL_UPLOAD_STREAM, event);
    k->copy(k, VL_UPLOAD_STREAM, x.data, values, sizes[0] * 4);
    k->event_record(k, event, VL_UPLOAD_STREAM);
    k->stream_wait(k, VL_COMPUTE_STREAM, event);
    vl_op_add(k, (vl_accumulator){x}, x, 2);
    k->event_record(k, event, VL_COMPUTE_STREAM);
    k->stream_wait(k, VL_DOWNLOAD_STREAM, event);
    k->copy(k, VL_DOWNLOAD_STREAM, values, x.data, sizes[0] * 4);
    k->event_record(k, event, VL_DOWNLOAD_STREAM);
    trial_expect(t, k->host_wait(k, event, &err) == VL_OK && k->event_passed(k, event), "the wait failed");
    trial_expect(t, values[sizes[0] - 1] == 3 * (float)(sizes[0] - 1), "the download overtook the sum");
    trial_expect(t, k->free_bytes(k) > 0, "no memory is free");
    k->event_destroy(k, event);
    k->release(k, VL_PINNED_MEMORY, pinned);
}

static void pin(trial *t, const vl_kernels *k, const int64_t *sizes)
{
    vl_error err;
    void *pinned;
    while (trial_repeat(t, "", 0, (double)sizes[0])) {
        VL_ASSERT(k->allocate(k, VL_PINNED_MEMORY, sizes[0], &pinned, &err) == VL_OK);
        k->release(k, VL_PINNED_MEMORY, pinned);
    }
}

const kernel_case row_cases[] = {
    {"gather/plain", QUICK, gather, {50, 64, 30}},
    {"gather/added, ragged", QUICK, gather, {41, 1037, 9, ADDED | SCALES | WIDE_SUM}},
    {"gather/from float32", FULL, gather, {33, 40, 70, WIDE_INPUT | SCALES}},
    {"gather/no rows", QUICK, gather, {0, 16, 5}},
    {"scatter/first", QUICK, scatter, {200, 520, 30, WIDE_SUM}},
    {"scatter/added, ragged", QUICK, scatter, {90, 43, 400, ADDED | SCALES | WIDE_SUM | WIDE_INPUT}},
    {"scatter/stochastic", QUICK, scatter, {150, 72, 20, ADDED | STOCHASTIC}},
    {"scatter/one target", FULL, scatter, {300, 16, 1, WIDE_SUM | SCALES}},
    {"scatter/no rows", QUICK, scatter, {0, 16, 5, WIDE_SUM}},
    {"scatter/embedding", QUICK, embedding, {60, 27, 25}},
    {"add/bf16", QUICK, add, {70, 520, ADDED}},
    {"add/to float32", QUICK, add, {3, 2051, ADDED | WIDE_SUM}},
    {"add/from float32", QUICK, add, {1, 40000, WIDE_INPUT}},
    {"add/stochastic", QUICK, add, {30, 72, ADDED | STOCHASTIC}},
    {"add/stochastic, ragged", FULL, add, {9, 1101, ADDED | STOCHASTIC | WIDE_INPUT}},
    {"add/several copies", QUICK, copy, {300, 16, 0, 8, 5, 13, 16, 520, 1, 8}},
    {"add/no copies", FULL, copy, {0}},
    {"add/small steps", FULL, small_steps, {8000}},
    {"transpose/first", QUICK, transpose, {45, 16, WIDE_INPUT}},
    {"transpose/added", FULL, transpose, {7, 1100, ADDED | WIDE_SUM}},
    {"zero/bf16", QUICK, zero, {5, 37}},
    {"zero/float32", QUICK, zero, {1, 1500, WIDE_SUM}},
    {"sum_rows/few", QUICK, sum_rows, {45, 136}},
    {"sum_rows/many, ragged", QUICK, sum_rows, {700, 75, ADDED}},
    {"sum_rows/many", FULL, sum_rows, {1300, 128}},
    {"sum_rows/no rows", QUICK, sum_rows, {0, 24}},
    {"streams/small", QUICK, streams, {1000}},
    {"streams/huge pages", FULL, streams, {600000}},

    {"gather/2B embedding", TIMED, gather, {PACK_TOKENS, 1536, 151936}},
    {"scatter/2B embedding", TIMED, scatter, {PACK_TOKENS, 1536, 151936, ADDED | WIDE_SUM}},
    {"add/tower", TIMED, add, {PACK_PATCHES, 1280, ADDED}},
    {"add/stochastic", TIMED, add, {8960, 3584, ADDED | WIDE_INPUT | STOCHASTIC}},
    {"sum_rows/tower", TIMED, sum_rows, {PACK_PATCHES, 5120}},
    {"sum_rows/2B qkv", TIMED, sum_rows, {PACK_TOKENS, 2048}},
    {"streams/pin and release", TIMED, pin, {512 << 20}},
    {0},
};
