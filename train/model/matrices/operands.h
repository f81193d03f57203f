/* The forms in which a linear layer hands W, x and dy to its matmuls. Only this folder includes it. */
#pragma once

#include "train/model/matrices/linear.h"

/* matrix.c: W in the kernels' dtype. A quantised W is written out, to scratch or to `out`. */
vl_tensor vl_linear_matrix(vl_runner *run, const vl_linear *linear);
void vl_dequantise(const vl_runner *run, const vl_parameter *weight, vl_tensor out);

/* folding.c. `thin` is the adapter's `low` of x, or going backward its gradient of dy. */
vl_tensor vl_take_with_margin(vl_runner *run, const vl_linear *linear, int64_t rows, int64_t columns,
                              vl_life life);
vl_tensor vl_take_thin(vl_runner *run, const vl_linear *linear, vl_tensor x);
/* Makes the matmul, whose `a` is set, add the adapter's share. Returns whether that has set its `b` too. */
bool vl_add_adapter(vl_runner *run, const vl_linear *linear, vl_matmul *matmul, vl_tensor thin,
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
