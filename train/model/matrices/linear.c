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
    linear->inputs = padded(design->inputs, design->pad_inputs);
    linear->outputs = rows;
    linear->number = vl_parameters_count(inventory->parameters);
    linear->weight = vl_layer_add_parameter(layer, VL_MATRIX, rows, linear->inputs);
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
    *linear = (vl_linear){weight, .inputs = weight->columns, .outputs = weight->rows};
    module->weight = weight;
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

static int64_t gap(const vl_linear *linear)
{
    return linear->in_block && linear->adapter.a ? vl_round_up(linear->adapter.a->rows, VL_PADDED_WIDTH) : 0;
}

static bool has_margin(const vl_linear *linear)
{
    return linear->weight->rows > linear->outputs;
}

void vl_linear_settle(vl_linear *linear)
{
    if (gap(linear) == 0 || vl_is_trained(linear->weight) || linear->weight->quantised)
        return;
    linear->weight->rows = linear->outputs + linear->adapter.a->rows;
    linear->weight->columns = linear->inputs + gap(linear);
}

static bool uses_fp8(const vl_runner *run, const vl_linear *linear)
{
    return run->fp8 && linear->in_block && linear->inputs % FP8_MULTIPLE == 0 &&
           linear->outputs % FP8_MULTIPLE == 0;
}

/* Whether the forward pass keeps x as W's gradient will read it. */
static bool keeps_turned_x(const vl_runner *run, const vl_linear *linear)
{
    return uses_fp8(run, linear) && vl_is_trained(linear->weight) && run->keeping == VL_KEEP_ALL;
}

vl_tensor vl_linear_take(vl_runner *run, const vl_linear *linear, int64_t rows, int64_t columns, vl_life life)
{
    return vl_columns(vl_take(run, rows, columns + (run->fp8 ? 0 : gap(linear)), life), 0, columns);
}

vl_tensor vl_linear_take_input(vl_runner *run, const vl_linear *linear, int64_t rows)
{
    bool needed = (vl_is_trained(linear->weight) && !keeps_turned_x(run, linear)) || linear->adapter.a;
    vl_life life = needed ? vl_kept_until(run, VL_KEEP_ALL) : VL_SCRATCH;
    vl_tensor x = vl_linear_take(run, linear, rows, linear->inputs, life);
    return uses_fp8(run, linear) ? vl_with_largest(run, x, life) : x;
}

static bool lends_gap(const vl_linear *linear, vl_tensor x)
{
    return x.stride - x.columns >= linear->adapter.a->rows;
}

/* Memory for the adapter's `low` of x, or its gradient of dy: in their gap, or else in scratch. */
static vl_tensor take_thin(vl_runner *run, const vl_linear *linear, vl_tensor x)
{
    int64_t rank = linear->adapter.a->rows;
    return lends_gap(linear, x) ? vl_columns(x, x.columns, rank) : vl_take(run, x.rows, rank, VL_SCRATCH);
}

/* The stored W with so many rows and columns of its margin. */
static vl_tensor stored(const vl_runner *run, const vl_linear *linear, int64_t more_rows,
                        int64_t more_columns)
{
    return vl_columns(vl_rows(vl_weights_in(run, linear->weight), 0, linear->outputs + more_rows), 0,
                      linear->inputs + more_columns);
}

/* Writes a quantised W to `out`, in the kernels' dtype. */
static void dequantise(const vl_runner *run, const vl_linear *linear, vl_tensor out)
{
    const vl_parameter *weight = linear->weight;
    int64_t elements = 0;
    for (int i = 0; i < weight->piece_count; i++)
        elements += weight->pieces[i].rows * weight->pieces[i].columns;
    if (elements < weight->rows * weight->columns)
        vl_op_zero(run->k, out);
    for (int i = 0; i < weight->piece_count && !run->k->rehearses; i++) {
        const vl_piece *piece = &weight->pieces[i];
        vl_quantised codes = vl_quantised_weights(weight, i);
        vl_op_dequantise(run->k, vl_columns(vl_rows(out, piece->first_row, piece->rows), 0, piece->columns),
                         &codes);
    }
}

static vl_tensor matrix(vl_runner *run, const vl_linear *linear)
{
    if (!linear->weight->quantised)
        return stored(run, linear, 0, 0);
    vl_tensor weights = vl_take(run, linear->weight->rows, linear->weight->columns, VL_SCRATCH);
    dequantise(run, linear, weights);
    return weights;
}

/* Room for x in FP8, as it is or transposed. */
static vl_tensor take_fp8(vl_runner *run, vl_tensor x, vl_dtype dtype, bool turned, vl_life life)
{
    if (turned)
        return vl_take_as(run, dtype, x.columns, vl_round_up(x.rows, FP8_MULTIPLE), life);
    return vl_take_as(run, dtype, x.rows, x.columns, life);
}

typedef struct {
    vl_tensor plain, turned;
} fp8_copies;

/* Rounds x into those of the copies that have room. `life` is that of the scale that they share. */
static fp8_copies round_to_fp8(vl_runner *run, fp8_copies copies, vl_tensor x, vl_life life)
{
    if (!copies.plain.data && !copies.turned.data)
        return copies;
    copies.plain.largest = copies.turned.largest = vl_take_bytes(run, sizeof(float), life);
    vl_op_to_fp8(run->k, copies.plain, copies.turned, x);
    return copies;
}

/* W is measured only at its first use after an update. */
static vl_tensor fp8_matrix(vl_runner *run, vl_linear *linear, vl_direction direction)
{
    vl_tensor weights = matrix(run, linear);
    bool turned = direction == VL_BACKWARD;
    vl_tensor codes = take_fp8(run, weights, VL_F8_E4M3, turned, VL_SCRATCH);
    codes.largest = run->largest_weights + linear->number;
    if (linear->measured_version == run->weights_version)
        weights.largest = codes.largest;
    linear->measured_version = run->weights_version;
    vl_op_to_fp8(run->k, turned ? VL_NONE : codes, turned ? codes : VL_NONE, weights);
    return codes;
}

/* Whether the copy of x that folding may need moves fewer bytes than writing and reading the result once
 * more. The two ways round differently, so the size of a pack must not decide. Hence W is never copied just
 * to fold; a quantised W is written out in either case. */
static bool folding_pays(const vl_linear *linear, const vl_matmul *matmul)
{
    if (matmul->out.rows == 0 || !(has_margin(linear) || linear->weight->quantised))
        return false;
    return lends_gap(linear, matmul->a) || 4 * matmul->a.columns < 3 * matmul->out.columns;
}

/* [x, thin], where `thin` came from take_thin(). */
static vl_tensor join(vl_runner *run, const vl_linear *linear, vl_tensor x, vl_tensor thin)
{
    int64_t columns = x.columns + thin.columns;
    if (lends_gap(linear, x))
        return vl_columns(x, 0, columns);
    vl_tensor joined = vl_take(run, x.rows, vl_round_up(columns, VL_PADDED_WIDTH), VL_SCRATCH);
    vl_copy(run, vl_columns(joined, 0, x.columns), x);
    vl_copy(run, vl_columns(joined, x.columns, thin.columns), thin);
    return vl_columns(joined, 0, columns);
}

/* [W, B] going forward, and [W; A] going backward. */
static vl_tensor join_matrix(vl_runner *run, const vl_linear *linear, vl_direction direction)
{
    const vl_adapter *adapter = &linear->adapter;
    int64_t inputs = linear->inputs, outputs = linear->outputs;
    int64_t more_rows = direction == VL_BACKWARD ? adapter->a->rows : 0,
            more_columns = adapter->a->rows - more_rows;
    vl_tensor joined;
    if (has_margin(linear)) {
        joined = stored(run, linear, more_rows, more_columns);
    } else {
        joined = vl_take(run, outputs + more_rows, vl_round_up(inputs + more_columns, VL_PADDED_WIDTH),
                         VL_SCRATCH);
        dequantise(run, linear, vl_columns(vl_rows(joined, 0, outputs), 0, inputs));
        joined = vl_columns(joined, 0, inputs + more_columns);
        vl_op_zero(run->k, vl_columns(joined, inputs, more_columns));
    }
    if (direction == VL_BACKWARD)
        vl_copy(run, vl_rows(joined, outputs, more_rows), vl_weights_in(run, adapter->a));
    else
        vl_adapter_write_b(run, adapter, vl_columns(joined, inputs, more_columns));
    return joined;
}

/* Completes a matmul whose `b` is to be W, so that it also adds the adapter's share if `thin` is given. That
 * is folded in, or else made first and added in the large matmul's epilogue. */
static void complete(vl_runner *run, vl_linear *linear, vl_matmul *matmul, vl_tensor thin,
                     vl_direction direction)
{
    bool fp8 = uses_fp8(run, linear), forward = direction == VL_FORWARD;
    matmul->transpose_b = forward || fp8;
    if (thin.data) {
        /* Taken in either case, so that an empty pack never takes more than a full one that folds. */
        vl_tensor b = vl_take(run, linear->outputs, thin.columns, VL_SCRATCH);
        if (!fp8 && folding_pays(linear, matmul)) {
            matmul->a = join(run, linear, matmul->a, thin);
            matmul->b = join_matrix(run, linear, direction);
            return;
        }
        b = forward ? vl_adapter_joined_b(run, &linear->adapter, b) : vl_weights_in(run, linear->adapter.a);
        vl_op_matmul(run->k,
                     &(vl_matmul){matmul->out, thin, b, .transpose_b = forward, .addend = matmul->addend});
        matmul->addend = matmul->out;
    }
    matmul->b = fp8 ? fp8_matrix(run, linear, direction) : matrix(run, linear);
}

/* At every degree of recomputation: it is thin, and making it again would read all of x. */
static vl_tensor keep_low(vl_runner *run, const vl_linear *linear, vl_tensor x, vl_tensor low)
{
    if (run->keeping == VL_KEEP_NOTHING)
        return VL_NONE;
    if (lends_gap(linear, x) && vl_if_kept(run, x).data)
        return low;
    vl_tensor kept = vl_take(run, low.rows, low.columns, VL_KEPT);
    vl_copy(run, kept, low);
    return kept;
}

static vl_matmul forward_matmul(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor addend)
{
    vl_matmul matmul = {y, x, .bias = vl_weights_in(run, linear->bias), .addend = addend};
    vl_tensor low = VL_NONE;
    if (linear->adapter.a) {
        low = take_thin(run, linear, x);
        vl_adapter_low(run, &linear->adapter, low, x);
        linear->saved.low = keep_low(run, linear, x, low);
    }
    fp8_copies copies = {0};
    if (uses_fp8(run, linear)) {
        copies.plain = take_fp8(run, x, VL_F8_E4M3, false, VL_SCRATCH);
        if (keeps_turned_x(run, linear))
            copies.turned = take_fp8(run, x, VL_F8_E4M3, true, VL_KEPT);
        copies = round_to_fp8(run, copies, x, vl_kept_until(run, VL_KEEP_ALL));
        matmul.a = copies.plain;
    }
    linear->saved.turned_x = copies.turned;
    complete(run, linear, &matmul, low, VL_FORWARD);
    return matmul;
}

void vl_linear_forward(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor addend)
{
    vl_mark mark = vl_mark_arena(run);
    vl_matmul matmul = forward_matmul(run, linear, y, x, addend);
    vl_op_matmul(run->k, &matmul);
    vl_drop_scratch(run, mark);
}

void vl_linear_activate(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_activation kind,
                        vl_tensor activated)
{
    vl_mark mark = vl_mark_arena(run);
    vl_matmul matmul = forward_matmul(run, linear, y, x, VL_NONE);
    vl_op_matmul_activate(run->k, &matmul, kind, activated, vl_if_kept(run, y).data != NULL);
    vl_drop_scratch(run, mark);
}

void vl_linear_turn(vl_runner *run, vl_linear *linear, vl_tensor y, vl_tensor x, vl_tensor angles,
                    int64_t columns)
{
    vl_mark mark = vl_mark_arena(run);
    vl_matmul matmul = forward_matmul(run, linear, y, x, VL_NONE);
    vl_op_matmul_rotary(run->k, &matmul, angles, columns);
    vl_drop_scratch(run, mark);
}

/* dy in the forms that the backward matmuls read, in scratch. Making them also adds to B's gradient. */
typedef struct {
    vl_tensor dy, low_gradient;
    fp8_copies rounded;
} incoming;

static incoming receive(vl_runner *run, const vl_linear *linear, vl_tensor dy, bool for_input)
{
    incoming gradient = {dy};
    if (uses_fp8(run, linear)) {
        fp8_copies room = {for_input ? take_fp8(run, dy, VL_F8_E5M2, false, VL_SCRATCH) : VL_NONE};
        if (vl_is_trained(linear->weight))
            room.turned = take_fp8(run, dy, VL_F8_E5M2, true, VL_SCRATCH);
        gradient.rounded = round_to_fp8(run, room, dy, VL_SCRATCH);
    }
    if (linear->adapter.a) {
        gradient.low_gradient = take_thin(run, linear, dy);
        vl_adapter_backward_b(run, &linear->adapter, gradient.low_gradient, dy, linear->saved.low);
    }
    return gradient;
}

/* The matmul that gives dx. */
static vl_matmul backward_matmul(vl_runner *run, vl_linear *linear, vl_tensor dx, const incoming *gradient)
{
    const vl_adapter *adapter = &linear->adapter;
    vl_matmul matmul = {dx, uses_fp8(run, linear) ? gradient->rounded.plain : gradient->dy};
    bool drops = vl_adapter_drops(run, adapter);
    if (drops) {
        vl_adapter_dropped_gradient(run, adapter, dx, gradient->low_gradient);
        matmul.addend = dx;
    }
    complete(run, linear, &matmul, drops ? VL_NONE : gradient->low_gradient, VL_BACKWARD);
    return matmul;
}

static vl_tensor turned_x(vl_runner *run, const vl_linear *linear, vl_tensor x)
{
    if (linear->saved.turned_x.data)
        return linear->saved.turned_x;
    fp8_copies room = {.turned = take_fp8(run, x, VL_F8_E4M3, true, VL_SCRATCH)};
    return round_to_fp8(run, room, x, VL_SCRATCH).turned;
}

static void backward_weights(vl_runner *run, const vl_linear *linear, const incoming *gradient, vl_tensor x)
{
    const vl_kernels *k = run->k;
    vl_accumulator dw = vl_gradient_in(run, linear->weight);
    if (dw.tensor.data && uses_fp8(run, linear))
        vl_op_accumulate_matmul(k, dw, gradient->rounded.turned, turned_x(run, linear, x), 1);
    else if (dw.tensor.data)
        vl_op_accumulate_matmul(k, dw, gradient->dy, x, 1);
    if (vl_is_trained(linear->bias))
        vl_op_sum_rows(k, vl_gradient_in(run, linear->bias), gradient->dy);
    if (linear->adapter.a)
        vl_adapter_backward_a(run, &linear->adapter, gradient->low_gradient, x);
}

void vl_linear_backward(vl_runner *run, vl_linear *linear, vl_tensor dx, vl_tensor dy, vl_tensor x)
{
    vl_mark mark = vl_mark_arena(run);
    incoming gradient = receive(run, linear, dy, dx.data != NULL);
    if (dx.data) {
        vl_mark before_matmul = vl_mark_arena(run);
        vl_matmul matmul = backward_matmul(run, linear, dx, &gradient);
        vl_op_matmul(run->k, &matmul);
        vl_drop_scratch(run, before_matmul);
    }
    backward_weights(run, linear, &gradient, x);
    vl_drop_scratch(run, mark);
}

vl_tensor vl_linear_backward_activated(vl_runner *run, vl_linear *linear, vl_activation kind, vl_tensor dy,
                                       vl_tensor inner, vl_tensor x)
{
    vl_tensor dx = vl_take(run, dy.rows, linear->inputs, VL_SCRATCH), again = VL_NONE;
    /* inner's gradient takes the place of the one that is as wide, and x may be made again in the other. */
    bool gated = inner.columns > dx.columns;
    vl_tensor *d_inner = gated ? &inner : &dx;
    if (!x.data && vl_linear_needs_input(linear))
        x = again = vl_with_largest(run, gated ? dx : inner, VL_SCRATCH);
    *d_inner = vl_with_largest(run, *d_inner, VL_SCRATCH);

    vl_mark mark = vl_mark_arena(run);
    incoming gradient = receive(run, linear, dy, true);
    vl_mark before_matmul = vl_mark_arena(run);
    vl_matmul matmul = backward_matmul(run, linear, dx, &gradient);
    vl_op_matmul_activate_backward(run->k, &matmul, kind, inner, again);
    vl_drop_scratch(run, before_matmul);
    backward_weights(run, linear, &gradient, x);
    vl_drop_scratch(run, mark);
    return *d_inner;
}
