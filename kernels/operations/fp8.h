/* Rounding a matmul's operands to FP8, with one scale for a tensor, from its largest magnitude.
 *
 * A tensor that comes with its `largest` saves a pass; that must be right but for a rounding. These
 * operations fill it in, where the tensor has one: norm and swiglu for `out`; matmul_activate for
 * `activated`; norm_backward for `gradients->x`; activate_backward for `gradient`; swiglu_backward for
 * `gate_up` and `out`; matmul_activate_backward as the operations that it stands for. If spans cover every
 * row, so do attention for `out`, and attention_backward for its three results, which then share one. rotary
 * only raises x's, which may thus cover other tensors too.
 *
 * Matmuls take two FP8 operands whose rows run along the sum: `matmul` with transpose_b alone, and
 * `accumulate_matmul` with both operands already transposed. Their strides, the length of the sum and the
 * result's width must be multiples of 16, and at most one may be VL_F8_E5M2. */
#pragma once

#include "kernels/profile.h"
#include "shared/base/random.h"

VL_INLINE bool vl_is_fp8(vl_dtype dtype)
{
    return dtype == VL_F8_E4M3 || dtype == VL_F8_E5M2;
}

typedef struct vl_fp8_kernels {
    void (*round)(const vl_kernels *k, vl_tensor out, vl_tensor transposed, vl_tensor x);
} vl_fp8_kernels;

/* Rounds x as it is and transposed; each is optional. The two share one `largest`, which this sets and which
 * scales their codes. `transposed` may have spare columns, which are zeroed. */
static inline void vl_op_to_fp8(const vl_kernels *k, vl_tensor out, vl_tensor transposed, vl_tensor x)
{
    double bytes = vl_bytes_of(x) * (x.largest ? 1 : 2) + vl_bytes_of(out) + vl_bytes_of(transposed);
    if (!vl_begin_pass(k, x.largest ? "to_fp8" : "to_fp8, measuring", x, bytes))
        return;
    k->fp8->round(k, out, transposed, x);
    vl_end(k);
}
