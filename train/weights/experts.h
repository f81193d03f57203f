/* The layouts in which files hold a layer's experts. In memory, a projection is one tensor of experts x
 * outputs x inputs. A file may have each matrix transposed, or a tensor for each expert and each of its
 * layers. */
#pragma once

#include "shared/model/safetensors.h"
#include "train/state/parameters.h"

/* The tensors that hold the piece one by one follow each other in memory. The name is the caller's. */
int64_t vl_expert_part_count(const vl_piece *piece);
char *vl_expert_part_name(const vl_piece *piece, int64_t part);

/* As in transformers, a tensor that has the piece's own shape is never taken for transposed. */
bool vl_is_stored_transposed(const vl_piece *piece, const vl_stored_tensor *tensor);

/* Matrices of rows x columns, one after the other, whose elements `read` gives by range. */
typedef struct {
    int64_t rows, columns;
    vl_dtype dtype;
    vl_status (*read)(const void *context, int64_t first, int64_t count, void *values, vl_dtype dtype,
                      vl_error *err);
    const void *context;
} vl_matrix_source;

/* Reads a range of their transposes. */
vl_status vl_read_transposed(const vl_matrix_source *source, int64_t first, int64_t count, void *values,
                             vl_error *err);
