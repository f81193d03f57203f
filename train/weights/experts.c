#include "train/weights/experts.h"

#include <stdlib.h>
#include <string.h>

static int64_t layers_of(const vl_piece *piece)
{
    return piece->expert_parts[1] ? 2 : 1;
}

int64_t vl_expert_part_count(const vl_piece *piece)
{
    return piece->expert_parts ? piece->shape[0] * layers_of(piece) : 0;
}

char *vl_expert_part_name(const vl_piece *piece, int64_t part)
{
    return vl_format("%.*s.%d.%s.weight", (int)(strrchr(piece->name, '.') - piece->name), piece->name,
                     (int)(part / layers_of(piece)), piece->expert_parts[part % layers_of(piece)]);
}

bool vl_is_stored_transposed(const vl_piece *piece, const vl_stored_tensor *tensor)
{
    return piece->expert_parts && tensor->axes == 3 && tensor->shape[0] == piece->shape[0] &&
           tensor->shape[1] == piece->shape[2] && tensor->shape[2] == piece->shape[1] &&
           piece->shape[1] != piece->shape[2];
}

/* Writes the transpose's elements from `first` up to `end`. It takes the matrix a band of rows at a time,
 * which stays in the cache. */
static void transpose_range(const vl_matrix_source *source, const char *matrix, int64_t first, int64_t end,
                            char *out)
{
    enum { BAND = 32 };
    int64_t rows = source->rows, columns = source->columns;
    bool wide = source->dtype == VL_F32;
    for (int64_t top = 0; top < rows; top += BAND)
        for (int64_t column = first / rows; column * rows < end; column++) {
            int64_t start = column * rows, bottom = VL_MIN(VL_MIN(top + BAND, rows), end - start);
            for (int64_t row = VL_MAX(top, first - start); row < bottom; row++)
                if (wide)
                    ((float *)out)[start + row - first] = ((const float *)matrix)[row * columns + column];
                else
                    ((uint16_t *)out)[start + row - first] =
                        ((const uint16_t *)matrix)[row * columns + column];
        }
}

vl_status vl_read_transposed(const vl_matrix_source *source, int64_t first, int64_t count, void *values,
                             vl_error *err)
{
    int64_t elements = source->rows * source->columns, size = (int64_t)vl_dtype_size(source->dtype);
    char *matrix = vl_allocate_raw((size_t)elements, (size_t)size);
    vl_status status = VL_OK;
    for (int64_t start = first / elements * elements; status == VL_OK && start < first + count;
         start += elements) {
        int64_t from = VL_MAX(first, start), end = VL_MIN(first + count, start + elements);
        status = source->read(source->context, start, elements, matrix, source->dtype, err);
        if (status == VL_OK)
            transpose_range(source, matrix, from - start, end - start,
                            (char *)values + (from - first) * size);
    }
    free(matrix);
    return status;
}
