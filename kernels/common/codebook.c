#include "kernels/common/codebook.h"

#include "kernels/common/moments.h"
#include "shared/base/memory.h"

enum { PART_ALIGNMENT = 256 };

/* Quantiles of the normal distribution, from the QLoRA paper. */
static const float nf4_levels[VL_LEVELS] = {
    -1.0f,          -0.6961928010f, -0.5250730515f, -0.3949174881f, -0.2844413817f, -0.1847734302f,
    -0.0910500363f, 0.0f,           0.0795802996f,  0.1609302014f,  0.2461123019f,  0.3379152417f,
    0.4407098293f,  0.5626170039f,  0.7229568362f,  1.0f,
};

static void fill_nf4(vl_codebook *book)
{
    memcpy(book->levels, nf4_levels, sizeof nf4_levels);
    for (int i = 0; i < VL_LEVELS - 1; i++)
        book->edges[i] = (nf4_levels[i] + nf4_levels[i + 1]) / 2;
}

/* The edges are the midpoints to as many digits as bitsandbytes gives them, which decides ties. */
static void fill_fp4(vl_codebook *book)
{
    static const float twelfths[] = {0, 0.0625f, 8, 12, 4, 6, 2, 3};
    static const float edges[] = {0.00260417f, 0.0859375f, 0.20833333f, 0.29166667f,
                                  0.4166667f,  0.583333f,  0.8333333f};
    for (int i = 0; i < VL_LEVELS / 2; i++) {
        book->levels[i] = twelfths[i] / 12;
        book->levels[VL_LEVELS / 2 + i] = -book->levels[i];
    }
    for (size_t i = 0; i < VL_LEVELS - 1; i++)
        book->edges[i] = i < VL_COUNT(edges) ? edges[i] : INFINITY;
}

/* Where each part starts; the codes come first. */
typedef struct {
    int64_t scales, scale_codes, mean_scale, end;
} offsets;

static offsets measure(const vl_quantised *matrix, vl_codebook *book)
{
    bool whole_bytes = matrix->kind == VL_INT8;
    *book = (vl_codebook){matrix->kind, matrix->rows * matrix->columns};
    book->block_size = whole_bytes ? VL_MAX(matrix->columns, 1) : VL_FOUR_BIT_BLOCK;
    book->blocks = vl_divide_up(book->elements, book->block_size);
    book->groups = matrix->nested && !whole_bytes ? vl_divide_up(book->blocks, VL_SCALE_GROUP) : 0;
    offsets at;
    at.scales = vl_round_up(vl_divide_up(book->elements, whole_bytes ? 1 : 2), PART_ALIGNMENT);
    at.mean_scale = at.scales + (book->groups ? book->groups : book->blocks) * (int64_t)sizeof(float);
    at.scale_codes = at.mean_scale + (int64_t)sizeof(float);
    at.end = vl_round_up(book->groups ? at.scale_codes + book->blocks : at.mean_scale, PART_ALIGNMENT);
    return at;
}

int64_t vl_quantised_bytes(const vl_quantised *matrix)
{
    vl_codebook book;
    return measure(matrix, &book).end;
}

void vl_codebook_of(const vl_quantised *matrix, vl_codebook *book)
{
    offsets at = measure(matrix, book);
    book->codes = matrix->data;
    book->scales = (float *)(book->codes + at.scales);
    if (matrix->kind == VL_NF4)
        fill_nf4(book);
    else if (matrix->kind == VL_FP4)
        fill_fp4(book);
    if (book->groups == 0)
        return;
    book->mean_scale = (float *)(book->codes + at.mean_scale);
    book->scale_codes = book->codes + at.scale_codes;
    vl_fill_signed_levels(book->scale_levels);
}
