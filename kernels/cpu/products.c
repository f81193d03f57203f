/* Products, as fixed tiles of the result that OpenBLAS computes on one thread each. */
#include "kernels/cpu/operations.h"

#include <cblas.h>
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
    vl_product product; /* with float32 operands */
    uint64_t rounding_key;
} tiling;

static void finish_run(const tiling *work, vl_run run, float *values)
{
    const vl_product *product = &work->product;
    float extra[TILE];
    if (product->bias.data) {
        vl_cpu_load(extra, product->bias, (vl_run){0, run.column, run.count});
        for (int i = 0; i < run.count; i++)
            values[i] += extra[i];
    }
    if (product->addend.data) {
        vl_cpu_load(extra, product->addend, run);
        for (int i = 0; i < run.count; i++)
            values[i] += extra[i];
    }
    vl_cpu_accumulate(&(vl_accumulator){product->out, true, work->rounding_key}, run, values);
}

static void multiply_tile(void *context, int64_t item, int worker)
{
    const tiling *work = context;
    const vl_product *product = &work->product;
    int64_t across = vl_divide_up(product->out.columns, TILE);
    int64_t row = item / across * TILE, column = item % across * TILE;
    int64_t rows = VL_MIN(TILE, product->out.rows - row),
            columns = VL_MIN(TILE, product->out.columns - column);
    vl_tensor a = product->transpose_a ? vl_columns(product->a, row, rows) : vl_rows(product->a, row, rows);
    vl_tensor b =
        product->transpose_b ? vl_rows(product->b, column, columns) : vl_columns(product->b, column, columns);
    vl_tensor tile = vl_matrix(vl_cpu_scratch(work->k, worker, rows * columns), VL_F32, rows, columns);
    if (a.rows * a.columns == 0)
        memset(tile.data, 0, (size_t)(rows * columns) * sizeof(float));
    else
        vl_cpu_multiply(tile, a, product->transpose_a, b, product->transpose_b,
                        product->scale == 0 ? 1 : product->scale, 0);
    for (int64_t i = 0; i < rows; i++)
        finish_run(work, (vl_run){row + i, column, (int)columns}, vl_cpu_row(tile, i));
}

/* x itself, or a copy that the caller frees. */
static vl_tensor widened(const vl_kernels *k, vl_tensor x)
{
    if (x.dtype == VL_F32)
        return x;
    void *data = vl_allocate_raw((size_t)(x.rows * x.columns + 1), sizeof(float));
    vl_tensor wide = vl_matrix(data, VL_F32, x.rows, x.columns);
    k->add(k, (vl_accumulator){wide, true}, x, 1);
    return wide;
}

static void multiply(const vl_kernels *k, const vl_product *product, uint64_t rounding_key)
{
    vl_product_depth(product);
    tiling work = {k, *product, rounding_key};
    work.product.a = widened(k, product->a);
    work.product.b = widened(k, product->b);
    int64_t tiles = vl_divide_up(product->out.rows, TILE) * vl_divide_up(product->out.columns, TILE);
    vl_pool_run(vl_cpu_pool(k), tiles, multiply_tile, &work);
    if (product->a.dtype != VL_F32)
        free(work.product.a.data);
    if (product->b.dtype != VL_F32)
        free(work.product.b.data);
}

static void plain_product(const vl_kernels *k, const vl_product *product)
{
    multiply(k, product, 0);
}

static void accumulate_product(const vl_kernels *k, vl_accumulator sum, vl_tensor a, vl_tensor b, float scale)
{
    vl_product product = vl_gradient_product(sum, a, b, scale);
    multiply(k, &product, sum.rounding_key);
}

static void product_activate(const vl_kernels *k, const vl_product *product, vl_activation kind,
                             vl_tensor activated, bool keep)
{
    (void)keep;
    vl_product_then_activate(k, product, kind, activated);
}

void vl_cpu_add_products(vl_kernels *k)
{
    openblas_set_num_threads(1);
    if (blas_thread_shutdown_)
        blas_thread_shutdown_();
    k->product = plain_product;
    k->accumulate_product = accumulate_product;
    k->product_activate = product_activate;
    k->product_activate_backward = vl_product_then_activate_backward;
    k->product_rotary = vl_product_then_rotary;
    k->product_and_gradient = vl_product_then_gradient;
}
