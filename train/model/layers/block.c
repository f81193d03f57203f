#include "train/model/layers/block.h"

#include "kernels/operations/gather.h"

void vl_block_declare(vl_block *block, vl_inventory *inventory, vl_model_part part, const char *prefix,
                      int index, int count, const vl_block_design *design)
{
    const vl_attention_design *attention = &design->attention;
    vl_mlp_design mlp = design->mlp;
    mlp.norm = attention->norm;
    mlp.norm_width = mlp.inputs = mlp.outputs = attention->width;

    block->layer = vl_inventory_add_layer(inventory, part, NULL, "%s.%d", prefix, index);
    block->layer->from_top = count - index;
    vl_self_attention_declare(&block->attention, inventory, attention);
    vl_mlp_declare(&block->mlp, inventory, &mlp);
}

/* The selected rows of x, in scratch; or x itself. From here on, only they run. */
static vl_tensor select_rows(vl_runner *run, const vl_row_selection *selection, vl_tensor x)
{
    if (!selection)
        return x;
    vl_tensor selected = vl_take(run, selection->count, x.columns, VL_SCRATCH);
    vl_op_gather_rows(run->k, vl_into(selected), x, selection->rows, NULL);
    run->row_keys = selection->row_keys;
    return selected;
}

vl_tensor vl_block_forward(vl_runner *run, vl_block *block, const vl_block_context *context, vl_tensor x)
{
    const vl_row_selection *selection = context->selection;
    vl_visit visit = vl_enter(run, block->layer, VL_FORWARD);
    int64_t rows = selection ? selection->count : x.rows;
    bool in_place = run->keeping == VL_KEEP_NOTHING && !selection;
    bool keeps_middle = vl_kept_until(run, VL_KEEP_ATTENTION) == VL_KEPT;
    vl_tensor y = in_place ? x : vl_take(run, rows, x.columns, VL_KEPT);
    vl_tensor middle = keeps_middle ? vl_take(run, rows, x.columns, VL_KEPT) : y;

    run->row_keys = context->row_keys;
    vl_tensor attended = vl_self_attention_forward(run, &block->attention, &context->attention, x);
    attended = select_rows(run, selection, attended);
    vl_linear_forward(run, &block->attention.out, middle, attended, select_rows(run, selection, x));
    vl_mlp_forward(run, &block->mlp, y, middle, middle);

    block->saved.context = *context;
    block->saved.x = x;
    block->saved.middle = keeps_middle ? middle : VL_NONE;
    vl_leave(run, visit);
    return y;
}

vl_tensor vl_block_take_gradient(vl_runner *run, const vl_block *block, int64_t rows)
{
    const vl_linear *reader = block->mlp.down.adapter.a ? &block->mlp.down : &block->attention.out;
    return vl_with_largest(run, vl_linear_take(run, reader, rows, reader->outputs, VL_SCRATCH), VL_SCRATCH);
}

void vl_block_backward(vl_runner *run, vl_block *block, vl_tensor dx, vl_tensor dy)
{
    if (!vl_has_backward(run, block->layer))
        return;
    const vl_block_context *context = &block->saved.context;
    const vl_row_selection *selection = context->selection;
    vl_tensor x = block->saved.x, middle = block->saved.middle;
    vl_visit visit = vl_enter(run, block->layer, VL_BACKWARD);

    run->row_keys = context->row_keys;
    vl_tensor attended = vl_self_attention_restore(run, &block->attention, &context->attention, x);
    attended = select_rows(run, selection, attended);
    if (!middle.data) {
        middle = vl_take(run, dy.rows, dy.columns, VL_SCRATCH);
        vl_linear_forward(run, &block->attention.out, middle, attended, select_rows(run, selection, x));
    }

    vl_mlp_backward(run, &block->mlp, dy, dy, middle, dy);
    vl_tensor d_attended = vl_take(run, attended.rows, attended.columns, VL_SCRATCH);
    vl_linear_backward(run, &block->attention.out, d_attended, dy, attended);
    if (selection) {
        vl_tensor d_selected = d_attended;
        d_attended = vl_take(run, x.rows, attended.columns, VL_SCRATCH);
        vl_op_gather_rows(run->k, vl_into(d_attended), d_selected, selection->places, NULL);
        vl_op_gather_rows(run->k, vl_into(dx), dy, selection->places, NULL);
    }
    run->row_keys = context->row_keys;
    vl_self_attention_backward(run, &block->attention, &context->attention,
                               block->layer->trained_below ? dx : VL_NONE, d_attended);
    vl_leave(run, visit);
}
