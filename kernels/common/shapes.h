/* What both back ends insist on, and work out, about an operation's shapes. Private to the back ends. */
#pragma once

#include "kernels/common/formulas.h"
#include "kernels/operations/add.h"
#include "kernels/operations/attention.h"
#include "kernels/operations/dropout.h"
#include "kernels/operations/gather.h"
#include "kernels/operations/matmul.h"
#include "kernels/operations/norm.h"
#include "kernels/operations/quantise.h"
#include "kernels/operations/rotary.h"

static inline bool vl_same_shape(vl_tensor a, vl_tensor b)
{
    return a.rows == b.rows && a.columns == b.columns;
}

static inline bool vl_absent_or_like(vl_tensor optional, vl_tensor like)
{
    return !optional.data || vl_same_shape(optional, like);
}

/* The length of the matmul's sums. */
static inline int64_t vl_matmul_depth(const vl_matmul *matmul)
{
    vl_tensor a = matmul->a, b = matmul->b, out = matmul->out;
    int64_t depth = matmul->transpose_a ? a.rows : a.columns;
    VL_ASSERT(out.rows == (matmul->transpose_a ? a.columns : a.rows));
    VL_ASSERT(out.columns == (matmul->transpose_b ? b.rows : b.columns));
    VL_ASSERT(depth == (matmul->transpose_b ? b.columns : b.rows));
    VL_ASSERT(vl_absent_or_like(matmul->addend, out));
    VL_ASSERT(!matmul->bias.data || matmul->bias.columns == out.columns);
    if (vl_is_fp8(a.dtype) || vl_is_fp8(b.dtype)) {
        VL_ASSERT(vl_is_fp8(a.dtype) && vl_is_fp8(b.dtype) && a.largest && b.largest);
        VL_ASSERT(a.dtype == VL_F8_E4M3 || b.dtype == VL_F8_E4M3);
        VL_ASSERT(!matmul->transpose_a && matmul->transpose_b);
        VL_ASSERT((depth | a.stride | b.stride | out.columns) % 16 == 0);
    }
    return depth;
}

/* The matmul that accumulate_matmul() adds to `sum`. */
static inline vl_matmul vl_gradient_matmul(vl_accumulator sum, vl_tensor a, vl_tensor b, float scale)
{
    vl_matmul matmul = {sum.tensor, a, b, !vl_is_fp8(a.dtype), vl_is_fp8(a.dtype), scale};
    matmul.over_tokens = true;
    if (!sum.empty)
        matmul.addend = sum.tensor;
    return matmul;
}

/* accumulate_with_bias(), as two operations. */
static inline void vl_accumulate_then_sum_rows(const vl_kernels *k, vl_accumulator sum, vl_accumulator bias,
                                               vl_tensor a, vl_tensor b)
{
    k->matmul->accumulate(k, sum, a, b, 1);
    k->add->sum_rows(k, bias, a);
}

/* Whether the activation from `inner` to `activated` is SwiGLU. */
static inline bool vl_is_gated(vl_activation kind, vl_tensor inner, vl_tensor activated)
{
    VL_ASSERT(inner.rows == activated.rows &&
              inner.columns == (kind == VL_SWIGLU ? 2 : 1) * activated.columns);
    return kind == VL_SWIGLU;
}

/* matmul_activate(), as two operations. */
static inline void vl_matmul_then_activate(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind,
                                           vl_tensor activated)
{
    k->matmul->plain(k, matmul);
    if (!vl_is_gated(kind, matmul->out, activated))
        k->activation->forward(k, kind, activated, matmul->out);
    else
        k->activation->swiglu(k, activated, matmul->out);
}

/* matmul_activate_backward(), as separate operations. */
static inline void vl_matmul_then_activate_backward(const vl_kernels *k, const vl_matmul *matmul,
                                                    vl_activation kind, vl_tensor inner, vl_tensor activated)
{
    k->matmul->plain(k, matmul);
    if (vl_is_gated(kind, inner, matmul->out)) {
        k->activation->swiglu_backward(k, inner, matmul->out, activated);
        return;
    }
    k->activation->backward(k, kind, matmul->out, inner);
    if (activated.data)
        k->activation->forward(k, kind, activated, inner);
}

/* matmul_rotary(), as two operations. */
static inline void vl_matmul_then_rotary(const vl_kernels *k, const vl_matmul *matmul, vl_tensor angles,
                                         int64_t columns)
{
    k->matmul->plain(k, matmul);
    k->rotary->rotate(k, vl_columns(matmul->out, 0, columns), (int)angles.columns, angles, false);
}

/* matmul_and_gradient(), as two operations. */
static inline void vl_matmul_then_gradient(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator sum,
                                           vl_tensor x)
{
    VL_ASSERT(!matmul->transpose_a && !vl_is_fp8(matmul->a.dtype));
    k->matmul->plain(k, matmul);
    k->matmul->accumulate(k, sum, matmul->a, x, 1);
}

/* The optional `largest` that attention's three gradients share. */
static inline float *vl_gradients_largest(const vl_attention_gradients *gradients)
{
    float *largest = gradients->values.largest;
    VL_ASSERT(gradients->queries.largest == largest && gradients->keys.largest == largest);
    return largest;
}

/* The end of attention_backward(), as operations of its own. */
static inline void vl_rotate_gradients_back(const vl_kernels *k, const vl_attention_gradients *gradients)
{
    if (!gradients->angles.data)
        return;
    k->rotary->rotate(k, gradients->queries, (int)gradients->angles.columns, gradients->angles, true);
    k->rotary->rotate(k, gradients->keys, (int)gradients->angles.columns, gradients->angles, true);
}

/* Whichever result of to_fp8() is there, for the dtype and the `largest` that they share. */
static inline vl_tensor vl_fp8_target(vl_tensor out, vl_tensor transposed, vl_tensor x)
{
    vl_tensor target = out.data ? out : transposed;
    VL_ASSERT(vl_is_fp8(target.dtype) && target.largest && vl_absent_or_like(out, x));
    VL_ASSERT(!transposed.data || (transposed.rows == x.columns && transposed.columns >= x.rows));
    VL_ASSERT(!transposed.data || (transposed.dtype == target.dtype && transposed.largest == target.largest));
    return target;
}
