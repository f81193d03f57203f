/* Frozen weights to 4 or 8 bits, and back. */
#include "kernels/common/codebook.h"
#include "kernels/cpu/operations.h"

#include <stdlib.h>

typedef struct {
    vl_codebook book;
    vl_tensor weights;
    float *block_scales;
} coding_pass;

/* Up to VL_RUN elements from the `first`, counted row after row. */
static void load_flat(float *values, vl_tensor x, int64_t first, int count)
{
    for (int done = 0; done < count;) {
        vl_cpu_run run = {(first + done) / x.columns, (first + done) % x.columns};
        run.count = (int)VL_MIN(count - done, x.columns - run.column);
        vl_cpu_load(values + done, x, run);
        done += run.count;
    }
}

static void code_block(const void *context, int64_t block)
{
    const coding_pass *pass = context;
    int64_t first = block * pass->book.block_size,
            end = VL_MIN(first + pass->book.block_size, pass->book.elements);
    float values[VL_RUN], scale = 0;
    for (int64_t at = first; at < end; at += VL_RUN) {
        int count = (int)VL_MIN(VL_RUN, end - at);
        load_flat(values, pass->weights, at, count);
        for (int i = 0; i < count; i++)
            scale = VL_MAX(fabsf(values[i]), scale);
    }
    pass->block_scales[block] = scale;
    for (int64_t at = first; at < end; at += VL_RUN) {
        int count = (int)VL_MIN(VL_RUN, end - at);
        load_flat(values, pass->weights, at, count);
        for (int i = 0; i < count; i += 2)
            vl_code_pair(&pass->book, at + i, values + i, VL_MIN(2, count - i), scale);
    }
}

static void quantise(const vl_kernels *k, const vl_quantised *out, vl_tensor weights)
{
    VL_ASSERT(weights.rows == out->rows && weights.columns == out->columns);
    coding_pass pass = {.weights = weights};
    vl_codebook *book = &pass.book;
    vl_codebook_of(out, book);
    pass.block_scales = book->groups ? vl_allocate((size_t)book->blocks, sizeof(float)) : book->scales;
    vl_cpu_each_row(k, (vl_tensor){.rows = book->blocks, .columns = book->block_size}, code_block, &pass);
    if (book->groups == 0)
        return;
    double total = 0;
    for (int64_t block = 0; block < book->blocks; block++)
        total += pass.block_scales[block];
    *book->mean_scale = (float)(total / (double)book->blocks);
    for (int64_t group = 0; group < book->groups; group++)
        vl_code_scales(book, group, pass.block_scales);
    free(pass.block_scales);
}

typedef struct {
    vl_codebook book;
    vl_tensor out;
    vl_submatrix part;
} decoding_pass;

static void decode_run(const void *context, vl_cpu_run run)
{
    const decoding_pass *pass = context;
    int64_t first = pass->part.first + run.row * pass->part.stride + run.column;
    float values[VL_RUN];
    for (int i = 0; i < run.count; i++)
        values[i] = vl_decode(&pass->book, first + i);
    vl_cpu_store(pass->out, run, values);
}

static void dequantise(const vl_kernels *k, vl_tensor out, const vl_quantised *weights, vl_submatrix part)
{
    decoding_pass pass = {.out = out, .part = part};
    vl_codebook_of(weights, &pass.book);
    VL_ASSERT(vl_submatrix_fits(&pass.book, part, out));
    vl_cpu_each_run(k, out, decode_run, &pass);
}

void vl_cpu_add_quantisation(vl_kernels *k)
{
    static const vl_quantise_kernels quantise_kernels = {.quantise = quantise, .dequantise = dequantise};
    k->quantise = &quantise_kernels;
}
