#include "train/model/layers/block.h"

#include "kernels/operations/gather.h"

void vl_block_declare(vl_block *block, vl_inventory *inventory, vl_model_part part, const char *prefix,
                      int index, int count, const vl_staged *row_keys)
{
    block->layer = vl_inventory_add_layer(inventory, part, NULL, "%s.%d", prefix, index);
    block->layer->from_top = count - index;
    block->layer->row_keys = row_keys;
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

/* Sets the gradient of all rows from that of the selected ones. */
static void unselect_rows(const vl_runner *run, const vl_row_selection *selection, vl_tensor all,
                          vl_tensor selected)
{
    if (selection->repeats)
        vl_op_scatter_rows(run->k, vl_into(all), selected, selection->rows, NULL);
    else
        vl_op_gather_rows(run->k, vl_into(all), selected, selection->places, NULL);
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

    vl_tensor mixed = block->mixer->forward(run, block->mixer, context, x);
    mixed = select_rows(run, selection, mixed);
    vl_linear_forward(run, &block->mixer->out, middle, mixed, select_rows(run, selection, x));
    block->feed_forward->forward(run, block->feed_forward, y, middle);

    block->saved.context = *context;
    block->saved.x = x;
    block->saved.middle = keeps_middle ? middle : VL_NONE;
    vl_leave(run, visit);
    return y;
}

vl_tensor vl_block_take_gradient(vl_runner *run, const vl_block *block, int64_t rows)
{
    const vl_linear *last = block->feed_forward->last;
    return vl_linear_take_gradient(run, last && last->adapter.a ? last : &block->mixer->out, rows);
}

void vl_block_backward(vl_runner *run, vl_block *block, vl_tensor dx, vl_tensor dy)
{
    if (!vl_has_backward(run, block->layer))
        return;
    const vl_block_context *context = &block->saved.context;
    const vl_row_selection *selection = context->selection;
    vl_tensor x = block->saved.x, middle = block->saved.middle;
    vl_visit visit = vl_enter(run, block->layer, VL_BACKWARD);

    vl_tensor mixed = block->mixer->restore(run, block->mixer, context, x);
    mixed = select_rows(run, selection, mixed);
    if (!middle.data) {
        middle = vl_take(run, dy.rows, dy.columns, VL_SCRATCH);
        vl_linear_forward(run, &block->mixer->out, middle, mixed, select_rows(run, selection, x));
    }

    block->feed_forward->backward(run, block->feed_forward, dy, middle);
    vl_tensor d_mixed = vl_take(run, mixed.rows, mixed.columns, VL_SCRATCH);
    vl_linear_backward(run, &block->mixer->out, d_mixed, dy, mixed);
    if (selection) {
        vl_tensor d_selected = d_mixed;
        d_mixed = vl_take(run, x.rows, mixed.columns, VL_SCRATCH);
        unselect_rows(run, selection, d_mixed, d_selected);
        unselect_rows(run, selection, dx, dy);
        run->row_keys = block->layer->row_keys->device;
    }
    block->mixer->backward(run, block->mixer, context, block->layer->trained_below ? dx : VL_NONE, d_mixed);
    vl_leave(run, visit);
}
