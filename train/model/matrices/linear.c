#include "train/model/matrices/linear.h"

enum { FP8_MULTIPLE = 16 };

static int64_t padded(int64_t width, bool pad)
{
    return pad ? vl_round_up(width, VL_PADDED_WIDTH) : width;
}

void vl_linear_declare(vl_linear *linear, vl_inventory *inventory, const vl_linear_design *design)
{
    const vl_layer *layer = inventory->layers.items[inventory->layers.count - 1];
    int count = 0;
    int64_t rows = 0;
    for (; count < VL_MAX_PIECES && design->names[count]; count++)
        rows += padded(design->outputs[count], design->pad_outputs);
    linear->in_block = layer->from_top > 0;
    linear->weight =
        vl_layer_add_parameter(layer, VL_MATRIX, rows, padded(design->inputs, design->pad_inputs));
    if (design->bias)
        linear->bias = vl_layer_add_parameter(layer, VL_BIAS, 1, rows);

    int64_t first = 0;
    for (int i = 0; i < count; i++) {
        vl_module *module = vl_inventory_add_module(inventory, design->names[i]);
        module->weight = linear->weight;
        module->bias = linear->bias;
        module->piece = i;
        module->linear = design->unadaptable ? NULL : linear;
        vl_parameter_add_matrix(linear->weight, module->name, ".weight", design->outputs[i], design->inputs)
            ->first_row = first;
        if (design->bias)
            vl_parameter_add_vector(linear->bias, module->name, ".bias", design->outputs[i])->first_column =
                first;
        first += padded(design->outputs[i], design->pad_outputs);
    }
}

void vl_linear_declare_tied(vl_linear *linear, vl_inventory *inventory, const char *name,
                            vl_parameter *weight)
{
    vl_module *module = vl_inventory_add_module(inventory, name);
    module->weight = linear->weight = weight;
    module->linear = linear;
}

void vl_linear_declare_patches(vl_linear *linear, vl_inventory *inventory, const char *name, int64_t outputs,
                               int64_t time, int64_t side, bool bias)
{
    int64_t inputs = 3 * VL_MAX(time, 1) * side * side;
    vl_linear_declare(
        linear, inventory,
        &(vl_linear_design){{name}, {outputs}, inputs, bias, .pad_inputs = true, .unadaptable = true});
    vl_piece *piece = &linear->weight->pieces[0];
    piece->axes = 1;
    piece->shape[piece->axes++] = 3;
    if (time)
        piece->shape[piece->axes++] = time;
    piece->shape[piece->axes++] = side;
    piece->shape[piece->axes++] = side;
}

static bool uses_fp8(const vl_runner *run, const vl_linear *linear)
{
    return run->fp8 && linear->in_block && linear->weight->rows % FP8_MULTIPLE == 0 &&
           linear->weight->columns % FP8_MULTIPLE == 0;
}

vl_tensor vl_linear_take_input(vl_runner *run, const vl_linear *linear, int64_t rows)
{
    vl_life life = vl_linear_needs_input(linear) ? vl_kept_until(run, VL_KEEP_ALL) : VL_SCRATCH;
    vl_tensor x = vl_take(run, rows, vl_linear_inputs(linear), life);
    return uses_fp8(run, linear) ? vl_with_largest(run, x, life) : x;
}

/* Writes W to `out`, in the kernels' dtype. */
static void write_matrix(const vl_runner *run, const vl_linear *linear, vl_tensor out)
{
    const vl_parameter *weight = linear->weight;
    if (!weight->quantised) {
        vl_copy(run, out, vl_weights_in(run, weight));
        return;
    }
    int64_t elements = 0;
    for (int i = 0; i < weight->piece_count; i++)
        elements += weight->pieces[i].rows * weight->pieces[i].columns;
    if (elements < weight->rows * weight->columns)
        run->k->zero(run->k, out);
    for (int i = 0; i < weight->piece_count && !run->rehearsal; i++) {
        const vl_piece *piece = &weight->pieces[i];
        vl_quantised codes = vl_quantised_weights(weight, i);
        run->k->dequantise(run->k, vl_columns(vl_rows(out, piece->first_row, piece->rows), 0, piece->columns),
                           &codes);
    }
}

static vl_tensor matrix(vl_runner *run, const vl_linear *linear)
{
    if (!linear->weight->quantised)
        return vl_weights_in(run, linear->weight);
    vl_tensor weights = vl_take(run, linear->weight->rows, linear->weight->columns, VL_SCRATCH);
    write_matrix(run, linear, weights);
    return weights;
}

typedef struct {
    vl_tensor plain, turned;
} fp8_copies;

/* Rounds x to FP8 in scratch: as it is, transposed, or both. */
static fp8_copies round_to_fp8(vl_runner *run, vl_tensor x, vl_dtype dtype, bool plain, bool turned)
{
    fp8_copies copies = {0};
    if (!plain && !turned)
        return copies;
    if (plain)
        copies.plain = vl_take_as(run, dtype, x.rows, x.columns, VL_SCRATCH);
    if (turned)
        copies.turned = vl_take_as(run, dtype, x.columns, vl_round_up(x.rows, FP8_MULTIPLE), VL_SCRATCH);
    copies.plain.largest = copies.turned.largest = vl_take_bytes(run, sizeof(float), VL_SCRATCH);
    run->k->to_fp8(run->k, copies.plain, copies.turned, x);
    return copies;
}

/* Whether copying the narrow operand and W moves fewer bytes than writing and reading the result once more.
 */
static bool folding_pays(const vl_product *product)
{
    int64_t rows = product->out.rows, narrow = product->a.columns, wide = product->out.columns;
    return rows * narrow + narrow * wide < rows * wide * 3 / 4;
}

/* Makes the product [a, thin_a] * [W, thin_b], which never reads its result. */
static void fold(vl_runner *run, const vl_linear *linear, vl_product *product, vl_tensor thin_a,
                 vl_tensor thin_b)
{
    int64_t terms = product->a.columns, rank = thin_a.columns, results = product->out.columns;
    int64_t stride = vl_round_up(terms + rank, VL_PADDED_WIDTH);
    vl_tensor a = vl_columns(vl_take(run, thin_a.rows, stride, VL_SCRATCH), 0, terms + rank);
    vl_copy(run, vl_columns(a, 0, terms), product->a);
    vl_copy(run, vl_columns(a, terms, rank), thin_a);
    product->a = a;
    if (product->transpose_b) {
        product->b = vl_columns(vl_take(run, results, stride, VL_SCRATCH), 0, terms + rank);
        write_matrix(run, linear, vl_columns(product->b, 0, terms));
        vl_copy(run, vl_columns(product->b, terms, rank), thin_b);
    } else {
        product->b = vl_take(run, terms + rank, results, VL_SCRATCH);
        write_matrix(run, linear, vl_rows(product->b, 0, terms));
        vl_copy(run, vl_rows(product->b, terms, rank), thin_b);
    }
}

/* Completes a product whose `b` is to be W, so that it also adds thin_a * thin_b if those are given. Their
 * product is folded in, or else made first and added in the large one's epilogue. */
static void complete(vl_runner *run, const vl_linear *linear, vl_product *product, vl_tensor thin_a,
                     vl_tensor thin_b)
{
    bool fp8 = uses_fp8(run, linear);
    if (thin_a.data && !fp8 && folding_pays(product)) {
        fold(run, linear, product, thin_a, thin_b);
        return;
    }
    if (thin_a.data) {
        run->k->product(run->k,
                        &(vl_product){product->out, thin_a, thin_b, .transpose_b = product->transpose_b,
                                      .addend = product->addend});
        product->addend = product->out;
    }
    product->b = matrix(run, linear);
    if (fp8) {
        fp8_copies copies =
            round_to_fp8(run, product->b, VL_F8_E4M3, product->transpose_b, !product->transpose_b);
        product->b = product->transpose_b ? copies.plain : copies.turned;
        product->transpose_b = true;
    }
}

static vl_product forward_product(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x,
                                  vl_tensor addend)
{
    vl_product product = {y, x, .transpose_b = true, .bias = vl_weights_in(run, linear->bias),
                          .addend = addend};
    vl_tensor low = VL_NONE, b = VL_NONE;
    if (linear->adapter.a) {
        low = vl_adapter_low(run, &linear->adapter, x, vl_kept_until(run, VL_KEEP_ATTENDED));
        b = vl_adapter_joined_b(run, &linear->adapter, y.columns);
        linear->saved_low = vl_if_kept(run, low);
    }
    if (uses_fp8(run, linear))
        product.a = round_to_fp8(run, x, VL_F8_E4M3, true, false).plain;
    complete(run, linear, &product, low, b);
    return product;
}

void vl_linear_forward(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor addend)
{
    vl_mark mark = vl_mark_arena(run);
    vl_product product = forward_product(run, linear, y, x, addend);
    run->k->product(run->k, &product);
    vl_drop_scratch(run, mark);
}

void vl_linear_activate(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_activation kind,
                        vl_tensor activated)
{
    vl_mark mark = vl_mark_arena(run);
    vl_product product = forward_product(run, linear, y, x, VL_NONE);
    run->k->product_activate(run->k, &product, kind, activated, vl_if_kept(run, y).data != NULL);
    vl_drop_scratch(run, mark);
}

/* dy in the forms that the backward products read, in scratch. */
typedef struct {
    vl_tensor dy, low_gradient;
    fp8_copies rounded;
} incoming;

static incoming receive(vl_runner *run, const vl_linear *linear, vl_tensor dy, bool for_input)
{
    incoming gradient = {dy};
    if (uses_fp8(run, linear))
        gradient.rounded = round_to_fp8(run, dy, VL_F8_E5M2, for_input, vl_is_trained(linear->weight));
    if (linear->adapter.a)
        gradient.low_gradient = vl_adapter_low_gradient(run, &linear->adapter, dy);
    return gradient;
}

/* The product that gives dx. */
static vl_product backward_product(vl_runner *run, const vl_linear *linear, vl_tensor dx,
                                   const incoming *gradient)
{
    const vl_adapter *adapter = &linear->adapter;
    vl_product product = {dx, uses_fp8(run, linear) ? gradient->rounded.plain : gradient->dy};
    bool drops = vl_adapter_drops(run, adapter);
    if (drops) {
        vl_adapter_dropped_gradient(run, adapter, dx, gradient->low_gradient);
        product.addend = dx;
    }
    complete(run, linear, &product, drops ? VL_NONE : gradient->low_gradient, vl_weights_in(run, adapter->a));
    return product;
}

static void backward_weights(vl_runner *run, const vl_linear *linear, const incoming *gradient, vl_tensor x)
{
    const vl_kernels *k = run->k;
    vl_accumulator dw = vl_gradient_in(run, linear->weight);
    if (dw.tensor.data && uses_fp8(run, linear))
        k->accumulate_product(k, dw, gradient->rounded.turned,
                              round_to_fp8(run, x, VL_F8_E4M3, false, true).turned, 1);
    else if (dw.tensor.data)
        k->accumulate_product(k, dw, gradient->dy, x, 1);
    if (vl_is_trained(linear->bias))
        k->sum_rows(k, vl_gradient_in(run, linear->bias), gradient->dy);
    if (linear->adapter.a) {
        vl_tensor low =
            linear->saved_low.data ? linear->saved_low : vl_adapter_low(run, &linear->adapter, x, VL_SCRATCH);
        vl_adapter_backward_weights(run, &linear->adapter, x, low, gradient->low_gradient, gradient->dy);
    }
}

void vl_linear_backward(vl_runner *run, const vl_linear *linear, vl_tensor dx, vl_tensor dy, vl_tensor x)
{
    vl_mark mark = vl_mark_arena(run);
    incoming gradient = receive(run, linear, dy, dx.data != NULL);
    if (dx.data) {
        vl_mark before_product = vl_mark_arena(run);
        vl_product product = backward_product(run, linear, dx, &gradient);
        run->k->product(run->k, &product);
        vl_drop_scratch(run, before_product);
    }
    backward_weights(run, linear, &gradient, x);
    vl_drop_scratch(run, mark);
}

vl_tensor vl_linear_backward_activated(vl_runner *run, const vl_linear *linear, vl_activation kind,
                                       vl_tensor dy, vl_tensor inner, vl_tensor x)
{
    vl_tensor dx = vl_take(run, dy.rows, vl_linear_inputs(linear), VL_SCRATCH), again = VL_NONE;
    /* inner's gradient takes the place of the one that is as wide, and x may be made again in the other. */
    bool gated = inner.columns > dx.columns;
    vl_tensor *d_inner = gated ? &inner : &dx;
    if (!x.data && vl_linear_needs_input(linear))
        x = again = vl_with_largest(run, gated ? dx : inner, VL_SCRATCH);
    *d_inner = vl_with_largest(run, *d_inner, VL_SCRATCH);

    vl_mark mark = vl_mark_arena(run);
    incoming gradient = receive(run, linear, dy, true);
    vl_mark before_product = vl_mark_arena(run);
    vl_product product = backward_product(run, linear, dx, &gradient);
    run->k->product_activate_backward(run->k, &product, kind, inner, again);
    vl_drop_scratch(run, before_product);
    backward_weights(run, linear, &gradient, x);
    vl_drop_scratch(run, mark);
    return *d_inner;
}
