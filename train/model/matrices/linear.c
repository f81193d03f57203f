#include "train/model/matrices/linear.h"

#include "train/model/matrices/operands.h"

vl_life vl_linear_input_life(const vl_runner *run, const vl_linear *linear)
{
    bool needed = (vl_is_trained(linear->weight) && !vl_keeps_fp8_input(run, linear)) || linear->adapter.a;
    return needed ? vl_kept_until(run, VL_KEEP_ALL) : VL_SCRATCH;
}

vl_tensor vl_linear_take_input(vl_runner *run, const vl_linear *linear, int64_t rows, vl_life life)
{
    vl_tensor x = vl_take_for_folding(run, linear, rows, linear->inputs, life);
    return vl_uses_fp8(run, linear) ? vl_with_largest(run, x, life) : x;
}

vl_tensor vl_linear_take_output(vl_runner *run, const vl_linear *linear, int64_t rows, vl_life life)
{
    return vl_take_for_folding(run, linear, rows, linear->outputs, life);
}

vl_tensor vl_linear_take_gradient(vl_runner *run, const vl_linear *linear, int64_t rows)
{
    return vl_with_largest(run, vl_linear_take_output(run, linear, rows, VL_SCRATCH), VL_SCRATCH);
}

/* A matmul with W and its adapter. It lacks its `b` if W is quantised and still to be written out. */
typedef struct {
    vl_matmul matmul;
    const vl_linear *linear;
    vl_direction direction;
    vl_tensor joined; /* see vl_add_adapter() */
} product;

/* The matmul adds the adapter's share if `thin` is given. */
static product with_matrix(vl_runner *run, vl_linear *linear, vl_matmul matmul, vl_tensor thin,
                           vl_direction direction)
{
    bool fp8 = vl_multiplies_in_fp8(run, linear, direction);
    matmul.transpose_b = direction == VL_FORWARD || fp8;
    vl_tensor joined = thin.data ? vl_add_adapter(run, linear, &matmul, thin, direction) : VL_NONE;
    if (fp8)
        matmul.b = vl_fp8_matrix(run, linear, direction);
    else if (!matmul.b.data && !linear->weight->quantised)
        matmul.b = vl_linear_matrix(run, linear);
    return (product){matmul, linear, direction, joined};
}

static int64_t slab_width(const vl_runner *run, const product *p)
{
    int64_t columns = p->matmul.out.columns;
    return p->matmul.b.data ? columns : vl_slab_width(run, p->linear->weight, columns);
}

static vl_matmul slab_of(vl_runner *run, const product *p, vl_slab slab)
{
    vl_matmul matmul = p->matmul;
    if (matmul.b.data)
        return matmul;
    matmul.out = vl_columns(matmul.out, slab.first, slab.count);
    matmul.bias = vl_columns(matmul.bias, slab.first, slab.count);
    matmul.addend = vl_columns(matmul.addend, slab.first, slab.count);
    matmul.b = vl_dequantised_slab(run, p->linear, p->direction, slab, p->joined);
    return matmul;
}

static vl_matmul whole(vl_runner *run, const product *p)
{
    return slab_of(run, p, (vl_slab){0, p->matmul.out.columns});
}

static void multiply(vl_runner *run, const product *p)
{
    int64_t columns = p->matmul.out.columns, width = slab_width(run, p);
    for (int64_t first = 0; first < columns; first += width) {
        vl_mark mark = vl_mark_arena(run);
        vl_matmul matmul = slab_of(run, p, (vl_slab){first, VL_MIN(width, columns - first)});
        vl_op_matmul(run->k, &matmul);
        vl_drop_scratch(run, mark);
    }
}

/* SwiGLU pairs columns of different slabs, so it then has a pass of its own. Other activations follow
 * smaller matrices, which stay whole. */
static bool activates_apart(const vl_runner *run, const product *p, vl_activation kind)
{
    return kind == VL_SWIGLU && slab_width(run, p) < p->matmul.out.columns;
}

/* At every degree of recomputation: it is thin, and making it again would read all of x. */
static vl_tensor keep_low(vl_runner *run, vl_tensor low)
{
    if (low.kept || run->keeping == VL_KEEP_NOTHING)
        return vl_if_kept(low);
    vl_tensor kept = vl_take(run, low.rows, low.columns, VL_KEPT);
    vl_copy(run, kept, low);
    return kept;
}

static product forward_product(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor addend)
{
    vl_tensor low = VL_NONE;
    if (linear->adapter.a && !run->without_adapters) {
        low = vl_take_thin(run, linear, x);
        vl_adapter_low(run, &linear->adapter, low, x);
        linear->saved.low = keep_low(run, low);
    }
    vl_fp8_copies input = vl_fp8_input(run, linear, x);
    linear->saved.transposed_x = input.transposed;
    vl_matmul matmul = {y, input.plain, .bias = vl_weights_in(run, linear->bias), .addend = addend};
    return with_matrix(run, linear, matmul, low, VL_FORWARD);
}

void vl_linear_forward(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor addend)
{
    vl_mark mark = vl_mark_arena(run);
    product p = forward_product(run, linear, y, x, addend);
    multiply(run, &p);
    vl_drop_scratch(run, mark);
}

void vl_linear_activate(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_activation kind,
                        vl_tensor activated)
{
    vl_mark mark = vl_mark_arena(run);
    product p = forward_product(run, linear, y, x, VL_NONE);
    if (activates_apart(run, &p, kind)) {
        multiply(run, &p);
        vl_op_swiglu(run->k, activated, y);
    } else {
        vl_matmul matmul = whole(run, &p);
        vl_op_matmul_activate(run->k, &matmul, kind, activated, y.kept);
    }
    vl_drop_scratch(run, mark);
}

void vl_linear_rotate(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor angles,
                      int64_t columns)
{
    vl_mark mark = vl_mark_arena(run);
    product p = forward_product(run, linear, y, x, VL_NONE);
    vl_matmul matmul = whole(run, &p);
    vl_op_matmul_rotary(run->k, &matmul, angles, columns);
    vl_drop_scratch(run, mark);
}

/* dy in the forms that the backward matmuls read, in scratch. Making them also adds to B's gradient. */
typedef struct {
    vl_tensor dy, low_gradient;
    vl_fp8_copies rounded;
} incoming;

static incoming receive(vl_runner *run, const vl_linear *linear, vl_tensor dy, bool for_input)
{
    incoming gradient = {dy};
    if (vl_uses_fp8(run, linear))
        gradient.rounded = vl_fp8_gradient(run, linear, dy, for_input);
    if (linear->adapter.a) {
        gradient.low_gradient = vl_take_thin(run, linear, dy);
        vl_adapter_backward_b(run, &linear->adapter, gradient.low_gradient, dy, linear->saved.low);
    }
    return gradient;
}

/* The matmul that gives dx. */
static product backward_product(vl_runner *run, vl_linear *linear, vl_tensor dx, const incoming *gradient)
{
    const vl_adapter *adapter = &linear->adapter;
    vl_matmul matmul = {dx, vl_uses_fp8(run, linear) ? gradient->rounded.plain : gradient->dy};
    bool drops = vl_adapter_drops(run, adapter);
    if (drops) {
        vl_adapter_dropped_gradient(run, adapter, dx, gradient->low_gradient);
        matmul.addend = dx;
    }
    return with_matrix(run, linear, matmul, drops ? VL_NONE : gradient->low_gradient, VL_BACKWARD);
}

static void backward_weights(vl_runner *run, const vl_linear *linear, const incoming *gradient, vl_tensor x)
{
    const vl_kernels *k = run->k;
    vl_accumulator dw = vl_gradient_in(run, linear->weight), d_bias = vl_gradient_in(run, linear->bias);
    bool fp8 = vl_uses_fp8(run, linear), together = dw.tensor.data && d_bias.tensor.data && !fp8;
    if (together)
        vl_op_accumulate_with_bias(k, dw, d_bias, gradient->dy, x);
    else if (dw.tensor.data && fp8)
        vl_op_accumulate_matmul(k, dw, gradient->rounded.transposed, vl_fp8_transposed_input(run, linear, x),
                                1);
    else if (dw.tensor.data)
        vl_op_accumulate_matmul(k, dw, gradient->dy, x, 1);
    if (d_bias.tensor.data && !together)
        vl_op_sum_rows(k, d_bias, gradient->dy);
    if (linear->adapter.a)
        vl_adapter_backward_a(run, &linear->adapter, gradient->low_gradient, x);
}

void vl_linear_backward(vl_runner *run, vl_linear *linear, vl_tensor dx, vl_tensor dy, vl_tensor x)
{
    vl_mark mark = vl_mark_arena(run);
    incoming gradient = receive(run, linear, dy, dx.data != NULL);
    if (dx.data) {
        vl_mark before_matmul = vl_mark_arena(run);
        product p = backward_product(run, linear, dx, &gradient);
        multiply(run, &p);
        vl_drop_scratch(run, before_matmul);
    }
    backward_weights(run, linear, &gradient, x);
    vl_drop_scratch(run, mark);
}

vl_tensor vl_linear_backward_activated(vl_runner *run, vl_linear *linear, vl_activation kind, vl_tensor dy,
                                       vl_tensor inner, vl_tensor x)
{
    /* inner's gradient takes the place of the one that is as wide, and x may be made again in the other. It
     * is the dy of the layer before, and needs the margin that was taken for that. */
    bool gated = kind == VL_SWIGLU;
    vl_tensor dx = vl_take_with_margin(run, dy.rows, linear->inputs, gated ? 0 : inner.margin, VL_SCRATCH);
    vl_tensor again = VL_NONE;
    vl_tensor *d_inner = gated ? &inner : &dx;
    if (!x.data && vl_linear_needs_input(linear))
        x = again = vl_with_largest(run, gated ? dx : inner, VL_SCRATCH);
    *d_inner = vl_with_largest(run, *d_inner, VL_SCRATCH);

    vl_mark mark = vl_mark_arena(run);
    incoming gradient = receive(run, linear, dy, true);
    vl_mark before_matmul = vl_mark_arena(run);
    product p = backward_product(run, linear, dx, &gradient);
    if (activates_apart(run, &p, kind)) {
        multiply(run, &p);
        vl_op_swiglu_backward(run->k, inner, dx, again);
    } else {
        vl_matmul matmul = whole(run, &p);
        vl_op_matmul_activate_backward(run->k, &matmul, kind, inner, again);
    }
    vl_drop_scratch(run, before_matmul);
    backward_weights(run, linear, &gradient, x);
    vl_drop_scratch(run, mark);
    return *d_inner;
}
