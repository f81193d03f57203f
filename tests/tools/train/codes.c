/* codes FORMAT ROWS COLUMNS FILE: replaces the file's float32 matrix by what is left of it in that format. */
#include "kernels/operations/add.h"
#include "kernels/operations/fp8.h"
#include "kernels/operations/quantise.h"
#include "shared/base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void through_fp8(const vl_kernels *k, vl_tensor x, vl_dtype dtype)
{
    float largest;
    vl_tensor codes = vl_matrix(vl_allocate((size_t)(x.rows * x.columns), 1), dtype, x.rows, x.columns);
    codes.largest = &largest;
    vl_op_to_fp8(k, codes, (vl_tensor){0}, x);
    vl_op_add(k, (vl_accumulator){x, true}, codes, 1);
    free(codes.data);
}

static void through_quantisation(const vl_kernels *k, vl_tensor x, const char *format)
{
    vl_quantisation kind = vl_starts_with(format, "nf4")   ? VL_NF4
                           : vl_starts_with(format, "fp4") ? VL_FP4
                                                           : VL_INT8;
    vl_quantised matrix = {kind, vl_ends_with(format, "-nested"), x.rows, x.columns};
    matrix.data = vl_allocate((size_t)vl_quantised_bytes(&matrix), 1);
    vl_op_quantise(k, &matrix, x);
    vl_op_dequantise(k, x, &matrix, (vl_submatrix){0, x.columns});
    free(matrix.data);
}

int main(int count, char **arguments)
{
    VL_ASSERT(count == 5);
    const char *format = arguments[1];
    vl_tensor x = vl_matrix(NULL, VL_F32, strtoll(arguments[2], NULL, 10), strtoll(arguments[3], NULL, 10));
    size_t elements = (size_t)(x.rows * x.columns);
    x.data = vl_allocate(elements, sizeof(float));
    FILE *file = fopen(arguments[4], "r+be");
    VL_ASSERT(file && fread(x.data, sizeof(float), elements, file) == elements);

    vl_kernels *k = vl_cpu_kernels(&(vl_kernel_settings){0});
    if (format[0] == 'e')
        through_fp8(k, x, strcmp(format, "e4m3") == 0 ? VL_F8_E4M3 : VL_F8_E5M2);
    else
        through_quantisation(k, x, format);
    k->destroy(k);

    VL_ASSERT(fseek(file, 0, SEEK_SET) == 0 && fwrite(x.data, sizeof(float), elements, file) == elements);
    free(x.data);
    return fclose(file) != 0;
}
