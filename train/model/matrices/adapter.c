#include "train/model/matrices/adapter.h"

#include "kernels/operations/dropped_matmul.h"

#include <math.h>

vl_piece *vl_adapter_add_piece(vl_parameter *parameter, const vl_module *module, vl_piece_role role,
                               int64_t rows, int64_t columns, vl_initial initial)
{
    static const char *const suffixes[] = {[VL_LORA_A] = ".lora_A.weight",
                                           [VL_LORA_B] = ".lora_B.weight",
                                           [VL_LORA_EMBEDDING_A] = ".lora_embedding_A",
                                           [VL_LORA_EMBEDDING_B] = ".lora_embedding_B"};
    vl_piece *piece = vl_parameter_add_matrix(parameter, module->name, suffixes[role], rows, columns);
    piece->role = role;
    piece->adapts = &module->weight->pieces[module->piece];
    piece->initial = initial;
    piece->trained = true;
    /* On a convolution, peft's A has the kernel's axes, and its B a kernel of one element. */
    piece->axes = piece->adapts->expert_parts ? 2 : piece->adapts->axes;
    for (int axis = 1; piece->axes > 2 && axis < piece->axes; axis++)
        piece->shape[axis] = role == VL_LORA_A ? piece->adapts->shape[axis] : axis == 1 ? columns : 1;
    return piece;
}

void vl_adapter_add(vl_adapter *adapter, const vl_module *module, vl_adapter_design design, uint64_t key)
{
    const vl_piece *base = &module->weight->pieces[module->piece];
    int64_t rank = vl_padded_rank(&design);
    adapter->design = design;
    if (!adapter->a)
        adapter->a = vl_layer_add_parameter(module->layer, VL_ADAPTER, 0, module->weight->columns);
    adapter->a->rows += rank;
    vl_initial initial = {VL_UNIFORM, 1 / sqrtf((float)base->columns)};
    vl_piece *a = vl_adapter_add_piece(adapter->a, module, VL_LORA_A, design.rank, base->columns, initial);
    a->first_row = adapter->count * rank;

    vl_adapted_piece *piece = &adapter->pieces[adapter->count++];
    piece->first_output = base->first_row;
    piece->key = key;
    /* B is padded as its piece is. */
    int64_t next = module->piece + 1 < module->weight->piece_count ? base[1].first_row : module->weight->rows;
    piece->b = vl_layer_add_parameter(module->layer, VL_ADAPTER, next - base->first_row, rank);
    vl_adapter_add_piece(piece->b, module, VL_LORA_B, base->rows, design.rank, (vl_initial){VL_CONSTANT, 0});
}

static vl_tensor low_of(const vl_adapter *adapter, int piece, vl_tensor low)
{
    int64_t rank = vl_padded_rank(&adapter->design);
    return vl_columns(low, piece * rank, rank);
}

static vl_tensor outputs_of(const vl_adapted_piece *piece, vl_tensor y)
{
    return vl_columns(y, piece->first_output, piece->b->rows);
}

/* The caller drops its scratch. x may be its gradient. */
static vl_dropped_layers describe_dropped(vl_runner *run, const vl_adapter *adapter, vl_tensor x)
{
    _Static_assert((int)VL_MAX_PIECES <= (int)VL_MOST_DROPPED_PIECES, "each piece has a dropout");
    vl_dropped_layers layers = {vl_weights_in(run, adapter->a), adapter->count,
                                .scratch = vl_take(run, x.rows, x.columns, VL_SCRATCH),
                                .masks = adapter->saved_masks};
    for (int i = 0; i < adapter->count; i++)
        layers.dropouts[i] = (vl_dropout){adapter->design.dropout, adapter->pieces[i].key,
                                          adapter->row_keys ? adapter->row_keys->device : run->row_keys};
    return layers;
}

void vl_adapter_low(vl_runner *run, vl_adapter *adapter, vl_tensor low, vl_tensor x)
{
    float scale = adapter->design.scale;
    if (!vl_adapter_drops(run, adapter)) {
        vl_op_matmul(run->k, &(vl_matmul){low, x, vl_weights_in(run, adapter->a), .transpose_b = true,
                                          .scale = scale});
        return;
    }
    int64_t mask_bytes = vl_dropped_mask_bytes(adapter->count, x.rows, x.columns);
    adapter->saved_masks = run->keeping == VL_KEEP_ALL ? vl_take_bytes(run, mask_bytes, VL_KEPT) : NULL;
    vl_mark mark = vl_mark_arena(run);
    vl_dropped_layers layers = describe_dropped(run, adapter, x);
    vl_op_dropped_matmul(run->k, &layers, low, x, scale);
    vl_drop_scratch(run, mark);
}

void vl_adapter_list_b(const vl_runner *run, const vl_adapter *adapter, vl_tensor joined, vl_copies *copies)
{
    for (int i = 0; i < adapter->count; i++) {
        const vl_adapted_piece *piece = &adapter->pieces[i];
        copies->to[copies->count] = low_of(adapter, i, vl_rows(joined, piece->first_output, piece->b->rows));
        copies->from[copies->count++] = vl_weights_in(run, piece->b);
    }
}

vl_tensor vl_adapter_joined_b(const vl_runner *run, const vl_adapter *adapter, vl_tensor room)
{
    if (adapter->pieces[0].b->rows == room.rows)
        return vl_weights_in(run, adapter->pieces[0].b);
    vl_op_zero(run->k, room);
    vl_copies copies = {0};
    vl_adapter_list_b(run, adapter, room, &copies);
    vl_op_copy(run->k, &copies);
    return room;
}

void vl_adapter_backward_b(const vl_runner *run, const vl_adapter *adapter, vl_tensor low_gradient,
                           vl_tensor dy, vl_tensor low)
{
    for (int i = 0; i < adapter->count; i++) {
        const vl_adapted_piece *piece = &adapter->pieces[i];
        vl_matmul matmul = {low_of(adapter, i, low_gradient), outputs_of(piece, dy),
                            vl_weights_in(run, piece->b), .scale = adapter->design.scale};
        vl_op_matmul_and_gradient(run->k, &matmul, vl_gradient_in(run, piece->b), low_of(adapter, i, low));
    }
}

void vl_adapter_dropped_gradient(vl_runner *run, const vl_adapter *adapter, vl_tensor dx,
                                 vl_tensor low_gradient)
{
    vl_mark mark = vl_mark_arena(run);
    vl_dropped_layers layers = describe_dropped(run, adapter, dx);
    vl_op_dropped_matmul_backward(run->k, &layers, dx, low_gradient);
    vl_drop_scratch(run, mark);
}

void vl_adapter_backward_a(vl_runner *run, const vl_adapter *adapter, vl_tensor low_gradient, vl_tensor x)
{
    const vl_kernels *k = run->k;
    vl_accumulator da = vl_gradient_in(run, adapter->a);
    if (!vl_adapter_drops(run, adapter)) {
        vl_op_accumulate_matmul(k, da, low_gradient, x, 1);
        return;
    }
    vl_mark mark = vl_mark_arena(run);
    vl_dropped_layers layers = describe_dropped(run, adapter, x);
    vl_op_accumulate_dropped_matmul(k, &layers, da, low_gradient, x);
    vl_drop_scratch(run, mark);
}
