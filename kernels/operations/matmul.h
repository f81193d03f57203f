/* Matrix multiplication (GEMM), alone and fused with what follows it. */
#pragma once

#include "kernels/operations/activation.h"
#include "kernels/operations/fp8.h"
#include "kernels/profile.h"

/* out = scale * a * b + bias + addend */
typedef struct {
    vl_tensor out, a, b;
    bool transpose_a, transpose_b;
    float scale;      /* 0 means 1 */
    vl_tensor bias;   /* optional; one row */
    vl_tensor addend; /* optional; of out's dtype, and may be `out` itself */
    bool over_tokens; /* the sums are a weight's gradient, whose terms may mostly have one sign */
} vl_matmul;

static inline double vl_matmul_flops(const vl_matmul *matmul)
{
    return 2 * (double)(matmul->a.rows * matmul->a.columns) * (double)matmul->out.columns;
}

static inline double vl_matmul_bytes(vl_tensor out, vl_tensor a, vl_tensor b)
{
    return vl_bytes_of(out) + vl_bytes_of(a) + vl_bytes_of(b);
}

static inline bool vl_begin_matmul(const vl_kernels *k, const char *name, const vl_matmul *m)
{
    return vl_begin(k, vl_matmul_flops(m), vl_matmul_bytes(m->out, m->a, m->b), "%s %d -> %d%s%s%s", name,
                    (int)(m->transpose_a ? m->a.rows : m->a.columns), (int)m->out.columns,
                    m->transpose_b ? "" : " back", m->addend.data ? " +" : "",
                    vl_is_fp8(m->a.dtype) ? " fp8" : "");
}

typedef struct vl_matmul_kernels {
    void (*plain)(const vl_kernels *k, const vl_matmul *matmul);
    void (*accumulate)(const vl_kernels *k, vl_accumulator sum, vl_tensor a, vl_tensor b, float scale);
    void (*accumulate_with_bias)(const vl_kernels *k, vl_accumulator sum, vl_accumulator bias, vl_tensor a,
                                 vl_tensor b);
    void (*activate)(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind, vl_tensor activated,
                     bool keep);
    void (*activate_backward)(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind,
                              vl_tensor inner, vl_tensor activated);
    void (*rotary)(const vl_kernels *k, const vl_matmul *matmul, vl_tensor angles, int64_t columns);
    void (*and_gradient)(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator sum, vl_tensor x);
} vl_matmul_kernels;

static inline void vl_op_matmul(const vl_kernels *k, const vl_matmul *matmul)
{
    if (!vl_begin_matmul(k, "matmul", matmul))
        return;
    k->matmul->plain(k, matmul);
    vl_end(k);
}

static inline bool vl_begin_gradient(const vl_kernels *k, vl_tensor sum, vl_tensor a, vl_tensor b,
                                     bool biased)
{
    vl_matmul shape = {sum, a};
    return vl_begin(k, vl_matmul_flops(&shape), vl_matmul_bytes(sum, a, b), "accumulate_matmul %d x %d%s%s",
                    (int)sum.rows, (int)sum.columns, biased ? " bias" : "", vl_is_fp8(a.dtype) ? " fp8" : "");
}

/* A weight's gradient: sum += scale * transpose(a) * b. */
static inline void vl_op_accumulate_matmul(const vl_kernels *k, vl_accumulator sum, vl_tensor a, vl_tensor b,
                                           float scale)
{
    if (!vl_begin_gradient(k, sum.tensor, a, b, false))
        return;
    k->matmul->accumulate(k, sum, a, b, scale);
    vl_end(k);
}

/* The same without a scale or FP8, and sum_rows(bias, a): the gradients of a layer's weights and its bias. */
static inline void vl_op_accumulate_with_bias(const vl_kernels *k, vl_accumulator sum, vl_accumulator bias,
                                              vl_tensor a, vl_tensor b)
{
    if (!vl_begin_gradient(k, sum.tensor, a, b, true))
        return;
    k->matmul->accumulate_with_bias(k, sum, bias, a, b);
    vl_end(k);
}

/* A matmul and its activation, in one pass where the card allows. `activated` may be `out`, but for SwiGLU.
 * Unless `keep`, `out` is only scratch. */
static inline void vl_op_matmul_activate(const vl_kernels *k, const vl_matmul *matmul, vl_activation kind,
                                         vl_tensor activated, bool keep)
{
    if (!vl_begin_matmul(k, "matmul_activate", matmul))
        return;
    k->matmul->activate(k, matmul, kind, activated, keep);
    vl_end(k);
}

/* The way back: the matmul is the gradient of the activation of `inner`, and goes on through
 * activate_backward(out, inner); or through swiglu_backward(inner, out), and `out` is only scratch. The
 * optional `activated` gets the activation again; it may be whichever of `out` and `inner` does not get the
 * gradient. */
static inline void vl_op_matmul_activate_backward(const vl_kernels *k, const vl_matmul *matmul,
                                                  vl_activation kind, vl_tensor inner, vl_tensor activated)
{
    if (!vl_begin_matmul(k, "matmul_activate_backward", matmul))
        return;
    k->matmul->activate_backward(k, matmul, kind, inner, activated);
    vl_end(k);
}

/* A matmul, then rotary() on the first `columns` of its result: the queries and the keys. */
static inline void vl_op_matmul_rotary(const vl_kernels *k, const vl_matmul *matmul, vl_tensor angles,
                                       int64_t columns)
{
    if (!vl_begin_matmul(k, "matmul_rotary", matmul))
        return;
    k->matmul->rotary(k, matmul, angles, columns);
    vl_end(k);
}

/* A matmul, and accumulate_matmul(sum, matmul->a, x, 1). For a layer with few inputs, such as an adapter's
 * second, these are the two gradients, and `a` is read once for both. */
static inline void vl_op_matmul_and_gradient(const vl_kernels *k, const vl_matmul *matmul, vl_accumulator sum,
                                             vl_tensor x)
{
    vl_matmul second = {sum.tensor, matmul->a};
    if (!vl_begin(k, vl_matmul_flops(matmul) + vl_matmul_flops(&second),
                  vl_matmul_bytes(matmul->out, matmul->a, x), "matmul_and_gradient %d -> %d",
                  (int)matmul->a.columns, (int)matmul->out.columns))
        return;
    k->matmul->and_gradient(k, matmul, sum, x);
    vl_end(k);
}
