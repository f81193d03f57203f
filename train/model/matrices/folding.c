/* An adapter adds low * B^T to a linear layer. That is cheapest folded into the one matmul
 * [x, low] * [W, B]^T, and its backward pass into [dy, low_gradient] * [W; A]. So an adapted W has a margin
 * for B and A, and an x or a dy has one for the thin matrix. Without its margin, a narrow x or dy is copied.
 * Otherwise, and without W's, the two matmuls stay apart. A quantised W gets one as it is written out. */
#include "train/model/matrices/operands.h"

static int64_t margin_of(const vl_linear *linear)
{
    return linear->in_block && linear->adapter.a ? vl_round_up(linear->adapter.a->rows, VL_PADDED_WIDTH) : 0;
}

void vl_linear_settle(vl_linear *linear, vl_layer *layer)
{
    linear->has_margin =
        margin_of(linear) > 0 && !vl_is_trained(linear->weight) && !linear->weight->quantised;
    if (!linear->has_margin)
        return;
    linear->weight->rows = linear->outputs + linear->adapter.a->rows;
    linear->weight->columns = linear->inputs + margin_of(linear);
    linear->next_with_margin = layer->with_margin;
    layer->with_margin = linear;
}

vl_tensor vl_take_for_folding(vl_runner *run, const vl_linear *linear, int64_t rows, int64_t columns,
                              vl_life life)
{
    return vl_take_with_margin(run, rows, columns, run->fp8 ? 0 : margin_of(linear), life);
}

static bool has_room(const vl_linear *linear, vl_tensor x)
{
    return x.margin >= linear->adapter.a->rows;
}

vl_tensor vl_take_thin(vl_runner *run, const vl_linear *linear, vl_tensor x)
{
    int64_t rank = linear->adapter.a->rows;
    return has_room(linear, x) ? vl_columns(x, x.columns, rank) : vl_take(run, x.rows, rank, VL_SCRATCH);
}

/* Whether the copy of x that folding may need moves fewer bytes than writing and reading the result once
 * more. The two ways round differently, so the size of a pack must not decide. Hence W is never copied just
 * to fold; a quantised W is written out in either case. */
static bool folding_pays(const vl_linear *linear, const vl_matmul *matmul)
{
    if (matmul->out.rows == 0 || !(linear->has_margin || linear->weight->quantised))
        return false;
    return has_room(linear, matmul->a) || 4 * matmul->a.columns < 3 * matmul->out.columns;
}

/* [x, thin] */
static vl_tensor join(vl_runner *run, const vl_linear *linear, vl_tensor x, vl_tensor thin)
{
    int64_t columns = x.columns + thin.columns;
    if (has_room(linear, x))
        return vl_columns(x, 0, columns);
    vl_tensor joined = vl_take(run, x.rows, vl_round_up(columns, VL_PADDED_WIDTH), VL_SCRATCH);
    vl_copy(run, vl_columns(joined, 0, x.columns), x);
    vl_copy(run, vl_columns(joined, x.columns, thin.columns), thin);
    return vl_columns(joined, 0, columns);
}

/* [W, B] going forward, and [W; A] going backward. */
static vl_tensor joined_part(const vl_runner *run, const vl_linear *linear, vl_direction direction)
{
    vl_tensor whole = vl_weights_in(run, linear->weight);
    int64_t rank = linear->adapter.a->rows;
    return vl_columns(vl_rows(whole, 0, linear->outputs + (direction == VL_BACKWARD ? rank : 0)), 0,
                      linear->inputs + (direction == VL_FORWARD ? rank : 0));
}

static void list_margin(const vl_runner *run, const vl_linear *linear, vl_direction direction,
                        vl_copies *copies)
{
    const vl_adapter *adapter = &linear->adapter;
    vl_tensor joined = joined_part(run, linear, direction);
    if (direction == VL_FORWARD) {
        vl_adapter_list_b(run, adapter, vl_columns(joined, linear->inputs, adapter->a->rows), copies);
        return;
    }
    copies->to[copies->count] = vl_rows(joined, linear->outputs, adapter->a->rows);
    copies->from[copies->count++] = vl_weights_in(run, adapter->a);
}

/* All of a layer's at once, since each copy is too small to be worth a launch. */
static void write_margins(vl_runner *run, const vl_layer *layer, vl_direction direction)
{
    for (const vl_linear *linear = layer->with_margin; linear;) {
        vl_copies copies = {0};
        for (; linear && copies.count + VL_MAX_PIECES <= VL_MOST_COPIES; linear = linear->next_with_margin)
            list_margin(run, linear, direction, &copies);
        vl_op_copy(run->k, &copies);
    }
    run->margins_written[direction] = true;
}

static vl_tensor join_matrix(vl_runner *run, const vl_linear *linear, vl_direction direction)
{
    if (!run->margins_written[direction])
        write_margins(run, linear->layer, direction);
    return joined_part(run, linear, direction);
}

/* A share that is not folded is made first, and added in the large matmul's epilogue. */
vl_tensor vl_add_adapter(vl_runner *run, const vl_linear *linear, vl_matmul *matmul, vl_tensor thin,
                         vl_direction direction)
{
    bool forward = direction == VL_FORWARD, folds = !vl_uses_fp8(run, linear) && folding_pays(linear, matmul);
    /* Taken in any case, so that an empty pack never takes more than a full one that folds. */
    vl_tensor b = vl_take(run, linear->outputs, thin.columns, VL_SCRATCH);
    if (folds)
        matmul->a = join(run, linear, matmul->a, thin);
    if (folds && linear->has_margin) {
        matmul->b = join_matrix(run, linear, direction);
        return VL_NONE;
    }
    b = forward ? vl_adapter_joined_b(run, &linear->adapter, b) : vl_weights_in(run, linear->adapter.a);
    if (folds)
        return b;
    vl_op_matmul(run->k,
                 &(vl_matmul){matmul->out, thin, b, .transpose_b = forward, .addend = matmul->addend});
    matmul->addend = matmul->out;
    return VL_NONE;
}
