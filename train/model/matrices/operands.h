/* The forms in which a linear layer hands W, x and dy to its matmuls. Only this folder includes it. */
#pragma once

#include "kernels/operations/quantise.h"
#include "train/model/matrices/linear.h"

/* matrix.c: W in the kernels' dtype. A quantised W is written out, to scratch. */
vl_tensor vl_linear_matrix(vl_runner *run, const vl_linear *linear);

/* quantised.c */
typedef struct {
    int64_t first, count; /* columns of a matmul's result */
} vl_slab;

/* How many of the result's `columns` one matmul with this matrix should give. */
int64_t vl_slab_width(const vl_runner *run, const vl_parameter *weight, int64_t columns);
void vl_dequantise(const vl_runner *run, const vl_parameter *weight, int piece, vl_submatrix part,
                   vl_tensor out);
/* In scratch: those rows of [W, joined] going forward, and those columns of [W; joined] going backward. */
vl_tensor vl_dequantised_slab(vl_runner *run, const vl_linear *linear, vl_direction direction, vl_slab slab,
                              vl_tensor joined);

/* folding.c. `thin` is the adapter's `low` of x, or going backward its gradient of dy. */
vl_tensor vl_take_for_folding(vl_runner *run, const vl_linear *linear, int64_t rows, int64_t columns,
                              vl_life life);
vl_tensor vl_take_thin(vl_runner *run, const vl_linear *linear, vl_tensor x);
/* Makes the matmul, whose `a` is set, add the adapter's share, which may set its `b` too. Returns the B or A
 * that a quantised W must be joined with, or none. */
vl_tensor vl_add_adapter(vl_runner *run, const vl_linear *linear, vl_matmul *matmul, vl_tensor thin,
                         vl_direction direction);

/* fp8.c */
typedef struct {
    vl_tensor plain, transposed;
} vl_fp8_copies;

bool vl_multiplies_in_fp8(const vl_runner *run, const vl_linear *linear, vl_direction direction);
/* In any of its matmuls. If the forward one is in FP8, so are the backward ones. */
bool vl_uses_fp8(const vl_runner *run, const vl_linear *linear);
/* Whether the forward pass keeps x as W's gradient will read it, which spares keeping x itself. */
bool vl_keeps_fp8_input(const vl_runner *run, const vl_linear *linear);
/* x itself, if the forward matmul is not in FP8. */
vl_fp8_copies vl_fp8_input(vl_runner *run, const vl_linear *linear, vl_tensor x);
vl_tensor vl_fp8_transposed_input(vl_runner *run, const vl_linear *linear, vl_tensor x);
vl_fp8_copies vl_fp8_gradient(vl_runner *run, const vl_linear *linear, vl_tensor dy, bool for_input);
vl_tensor vl_fp8_matrix(vl_runner *run, vl_linear *linear, vl_direction direction);
