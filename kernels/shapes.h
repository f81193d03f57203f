/* What both back ends insist on, and work out, about an operation's shapes. Private to kernels/. */
#pragma once

#include "kernels/formulas.h"

static inline bool vl_same_shape(vl_tensor a, vl_tensor b)
{
    return a.rows == b.rows && a.columns == b.columns;
}

static inline bool vl_absent_or_like(vl_tensor optional, vl_tensor like)
{
    return !optional.data || vl_same_shape(optional, like);
}

/* The length of the product's sums. */
static inline int64_t vl_product_depth(const vl_product *product)
{
    vl_tensor a = product->a, b = product->b, out = product->out;
    int64_t depth = product->transpose_a ? a.rows : a.columns;
    VL_ASSERT(out.rows == (product->transpose_a ? a.columns : a.rows));
    VL_ASSERT(out.columns == (product->transpose_b ? b.rows : b.columns));
    VL_ASSERT(depth == (product->transpose_b ? b.columns : b.rows));
    VL_ASSERT(vl_absent_or_like(product->addend, out));
    VL_ASSERT(!product->bias.data || product->bias.columns == out.columns);
    if (vl_is_fp8(a.dtype) || vl_is_fp8(b.dtype)) {
        VL_ASSERT(vl_is_fp8(a.dtype) && vl_is_fp8(b.dtype) && a.largest && b.largest);
        VL_ASSERT(a.dtype == VL_F8_E4M3 || b.dtype == VL_F8_E4M3);
        VL_ASSERT(!product->transpose_a && product->transpose_b);
        VL_ASSERT((depth | a.stride | b.stride | out.columns) % 16 == 0);
    }
    return depth;
}

/* The product that accumulate_product() adds to `sum`. */
static inline vl_product vl_gradient_product(vl_accumulator sum, vl_tensor a, vl_tensor b, float scale)
{
    vl_product product = {sum.tensor, a, b, !vl_is_fp8(a.dtype), vl_is_fp8(a.dtype), scale};
    if (!sum.empty)
        product.addend = sum.tensor;
    return product;
}

/* Whether an activation from `inner` to `activated` is SwiGLU. */
static inline bool vl_is_gated(vl_tensor inner, vl_tensor activated)
{
    VL_ASSERT(inner.rows == activated.rows);
    VL_ASSERT(inner.columns == activated.columns || inner.columns == 2 * activated.columns);
    return inner.columns != activated.columns;
}

/* product_activate(), as two operations. */
static inline void vl_product_then_activate(const vl_kernels *k, const vl_product *product,
                                            vl_activation kind, vl_tensor activated)
{
    k->product(k, product);
    if (!vl_is_gated(product->out, activated))
        k->activate(k, kind, activated, product->out);
    else
        k->swiglu(k, activated, product->out);
}

/* product_activate_backward(), as separate operations. */
static inline void vl_product_then_activate_backward(const vl_kernels *k, const vl_product *product,
                                                     vl_activation kind, vl_tensor inner, vl_tensor activated)
{
    k->product(k, product);
    if (vl_is_gated(inner, product->out)) {
        k->swiglu_backward(k, inner, product->out, activated);
        return;
    }
    k->activate_backward(k, kind, product->out, inner);
    if (activated.data)
        k->activate(k, kind, activated, inner);
}

/* product_rotary(), as two operations. */
static inline void vl_product_then_rotary(const vl_kernels *k, const vl_product *product, vl_tensor angles,
                                          int64_t columns)
{
    k->product(k, product);
    k->rotary(k, vl_columns(product->out, 0, columns), angles, false);
}

/* product_and_gradient(), as two operations. */
static inline void vl_product_then_gradient(const vl_kernels *k, const vl_product *product,
                                            vl_accumulator sum, vl_tensor x)
{
    VL_ASSERT(!product->transpose_a && !vl_is_fp8(product->a.dtype));
    k->product(k, product);
    k->accumulate_product(k, sum, product->a, x, 1);
}

/* The optional `largest` that attention's three gradients share. */
static inline float *vl_gradients_largest(const vl_attention_gradients *gradients)
{
    float *largest = gradients->values.largest;
    VL_ASSERT(gradients->queries.largest == largest && gradients->keys.largest == largest);
    return largest;
}

/* The end of attention_backward(), as operations of its own. */
static inline void vl_turn_gradients_back(const vl_kernels *k, const vl_attention_gradients *gradients)
{
    if (!gradients->angles.data)
        return;
    k->rotary(k, gradients->queries, gradients->angles, true);
    k->rotary(k, gradients->keys, gradients->angles, true);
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
