/* Matmuls, as fixed tiles of the result that OpenBLAS computes on one thread each. */
#include "kernels/cpu/operations.h"
#include "kernels/operations/grouped_matmul.h"
#include "shared/base/random.h"

#include <cblas.h>
#include <pthread.h>
#include <stdlib.h>

enum { TILE = 256 };

/* Ends OpenBLAS's own threads, which spin while idle. Only its pthread build has them. */
extern int blas_thread_shutdown_(void) __attribute__((weak));

static int leading(vl_tensor x)
{
    return (int)VL_MAX(x.stride, VL_MAX(x.columns, 1));
}

void vl_cpu_multiply(vl_tensor out, vl_tensor a, bool transpose_a, vl_tensor b, bool transpose_b, float scale,
                     float keep)
{
    cblas_sgemm(CblasRowMajor, transpose_a ? CblasTrans : CblasNoTrans,
                transpose_b ? CblasTrans : CblasNoTrans, (int)out.rows, (int)out.columns,
                (int)(transpose_a ? a.rows : a.columns), scale, a.data, leading(a), b.data, leading(b), keep,
                out.data, leading(out));
}

typedef struct {
    const vl_kernels *k;
    vl_matmul matmul; /* with float32 operands */
    uint64_t rounding_key;
} tiling;

static void finish_run(const tiling *work, vl_cpu_run run, float *values)
{
    const vl_matmul *matmul = &work->matmul;
    float extra[TILE];
    if (matmul->bias.data) {
        vl_cpu_load(extra, matmul->bias, (vl_cpu_run){0, run.column, run.count});
        for (int i = 0; i < run.count; i++)
            values[i] += extra[i];
    }
    if (matmul->addend.data) {
        vl_cpu_load(extra, matmul->addend, run);
        for (int i = 0; i < run.count; i++)
            values[i] += extra[i];
    }
    vl_cpu_accumulate(&(vl_accumulator){matmul->out, true, work->rounding_key}, run, values);
}

static void multiply_tile(void *context, int64_t item, int worker)
{
    const tiling *work = context;
    const vl_matmul *matmul = &work->matmul;
    int64_t across = vl_divide_up(matmul->out.columns, TILE);
    int64_t row = item / across * TILE, column = item % across * TILE;
    int64_t rows = VL_MIN(TILE, matmul->out.rows - row), columns = VL_MIN(TILE, matmul->out.columns - column);
    vl_tensor a = matmul->transpose_a ? vl_columns(matmul->a, row, rows) : vl_rows(matmul->a, row, rows);
    vl_tensor b =
        matmul->transpose_b ? vl_rows(matmul->b, column, columns) : vl_columns(matmul->b, column, columns);
    vl_tensor tile = vl_matrix(vl_cpu_scratch(work->k, worker, rows * columns), VL_F32, rows, columns);
    if (a.rows * a.columns == 0)
        memset(tile.data, 0, (size_t)(rows * columns) * sizeof(float));
    else
        vl_cpu_multiply(tile, a, matmul->transpose_a, b, matmul->transpose_b,
                        matmul->scale == 0 ? 1 : matmul->scale, 0);
    for (int64_t i = 0; i < rows; i++)
        finish_run(work, (vl_cpu_run){row + i, column, (int)columns}, vl_cpu_row(tile, i));
}

/* x itself, or a copy that the caller frees. */
static vl_tensor widened(const vl_kernels *k, vl_tensor x)
{
    if (x.dtype == VL_F32)
        return x;
    void *data = vl_allocate_raw((size_t)(x.rows * x.columns + 1), sizeof(float));
    vl_tensor wide = vl_matrix(data, VL_F32, x.rows, x.columns);
    k->add->add(k, (vl_accumulator){wide, true}, x, 1);
    return wide;
}

static void multiply(const vl_kernels *k, const vl_matmul *matmul, uint64_t rounding_key)
{
    vl_matmul_depth(matmul);
    tiling work = {k, *matmul, rounding_key};
    work.matmul.a = widened(k, matmul->a);
    work.matmul.b = widened(k, matmul->b);
    int64_t tiles = vl_divide_up(matmul->out.rows, TILE) * vl_divide_up(matmul->out.columns, TILE);
    vl_pool_run(vl_cpu_pool(k), tiles, multiply_tile, &work);
    if (matmul->a.dtype != VL_F32)
        free(work.matmul.a.data);
    if (matmul->b.dtype != VL_F32)
        free(work.matmul.b.data);
}

static void plain_matmul(const vl_kernels *k, const vl_matmul *matmul)
{
    multiply(k, matmul, 0);
}

static void accumulate_matmul(const vl_kernels *k, vl_accumulator sum, vl_tensor a, vl_tensor b, float scale)
{
    vl_matmul matmul = vl_gradient_matmul(sum, a, b, scale);
    multiply(k, &matmul, sum.rounding_key);
}

static void matmul_activate(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind,
                            vl_tensor activated, bool keep)
{
    (void)keep;
    vl_matmul_then_activate(k, matmul, kind, activated);
}

/* Grouped matmuls, as one plain matmul for each group. */

static vl_tensor rows_of(vl_tensor x, vl_row_groups groups, int group)
{
    VL_ASSERT(groups.offsets[groups.count] == x.rows);
    return vl_rows(x, groups.offsets[group], groups.offsets[group + 1] - groups.offsets[group]);
}

static vl_tensor matrix_of(vl_tensor stack, vl_row_groups groups, int group)
{
    VL_ASSERT(stack.rows % groups.count == 0);
    return vl_rows(stack, group * (stack.rows / groups.count), stack.rows / groups.count);
}

static void multiply_groups(const vl_kernels *k, const vl_grouped_matmul *m)
{
    for (int group = 0; group < m->groups.count; group++) {
        vl_matmul matmul = {rows_of(m->out.tensor, m->groups, group), rows_of(m->a, m->groups, group),
                            matrix_of(m->b, m->groups, group), .transpose_b = m->transpose_b,
                            .scale = m->scale};
        if (!m->out.empty)
            matmul.addend = matmul.out;
        k->matmul->plain(k, &matmul);
    }
}

static void accumulate_groups(const vl_kernels *k, vl_row_groups groups, vl_accumulator sum, vl_tensor a,
                              vl_tensor b, float scale)
{
    for (int group = 0; group < groups.count; group++) {
        vl_accumulator own = {matrix_of(sum.tensor, groups, group), sum.empty,
                              sum.rounding_key ? vl_random(sum.rounding_key, (uint64_t)group) | 1 : 0};
        k->matmul->accumulate(k, own, rows_of(a, groups, group), rows_of(b, groups, group), scale);
    }
}

/* Rounding by place. OpenBLAS's kernels for AVX2 sum alternate groups of six rows in two orders, and those
 * for SSE an odd last row. Those for AVX-512 differ only in a tile that is short. */

enum { SHORT_TILE = 32, PROBE_WIDTH = 64 };
static bool places_round_alike;

static void probe_places(void)
{
    enum { ROWS = TILE - 1, VALUES = ROWS * PROBE_WIDTH };
    float *values = vl_allocate((size_t)3 * VALUES, sizeof *values);
    float *x = values, *weights = x + VALUES, *y = weights + VALUES;
    for (int i = 0; i < VALUES; i++) {
        x[i] = 1.0f / (float)(3 + i % PROBE_WIDTH);
        weights[i] = (float)vl_random_below(0, (uint64_t)i, 2000) / 1000 - 1;
    }
    vl_cpu_multiply(vl_matrix(y, VL_F32, ROWS, PROBE_WIDTH), vl_matrix(x, VL_F32, ROWS, PROBE_WIDTH), false,
                    vl_matrix(weights, VL_F32, PROBE_WIDTH, PROBE_WIDTH), true, 1, 0);
    places_round_alike = true;
    for (int i = PROBE_WIDTH; i < VALUES; i++)
        places_round_alike &= y[i] == y[i - PROBE_WIDTH];
    free(values);
}

bool vl_cpu_rows_round_alike(int64_t rows)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, probe_places);
    return places_round_alike && (rows % TILE == 0 || rows % TILE > SHORT_TILE);
}

void vl_cpu_add_matmuls(vl_kernels *k)
{
    openblas_set_num_threads(1);
    if (blas_thread_shutdown_)
        blas_thread_shutdown_();
    static const vl_matmul_kernels matmul_kernels = {.plain = plain_matmul,
                                                     .accumulate = accumulate_matmul,
                                                     .accumulate_with_bias = vl_accumulate_then_sum_rows,
                                                     .activate = matmul_activate,
                                                     .activate_backward = vl_matmul_then_activate_backward,
                                                     .rotary = vl_matmul_then_rotary,
                                                     .and_gradient = vl_matmul_then_gradient};
    static const vl_grouped_matmul_kernels grouped_kernels = {.plain = multiply_groups,
                                                              .accumulate = accumulate_groups};
    k->matmul = &matmul_kernels;
    k->grouped_matmul = &grouped_kernels;
}
