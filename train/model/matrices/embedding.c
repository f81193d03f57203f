#include "train/model/matrices/embedding.h"

#include "kernels/operations/gather.h"

void vl_embedding_declare(vl_embedding *embedding, vl_inventory *inventory, const char *name, int64_t rows,
                          int64_t width)
{
    vl_module *module = vl_inventory_add_module(inventory, name);
    embedding->weight =
        vl_layer_add_parameter(module->layer, VL_EMBEDDING, vl_round_up(rows, VL_PADDED_WIDTH), width);
    vl_parameter_add_matrix(embedding->weight, module->name, ".weight", rows, width);
    module->weight = embedding->weight;
    module->embedding = embedding;
}

void vl_embedding_adapt(vl_embedding *embedding, const vl_module *module, vl_adapter_design design)
{
    const vl_piece *base = &embedding->weight->pieces[0];
    int64_t rank = vl_padded_rank(&design);
    embedding->scale = design.scale;
    embedding->a = vl_layer_add_parameter(module->layer, VL_ADAPTER, rank, embedding->weight->rows);
    embedding->b = vl_layer_add_parameter(module->layer, VL_ADAPTER, base->columns, rank);
    vl_adapter_add_piece(embedding->a, module, VL_LORA_EMBEDDING_A, design.rank, base->rows,
                         (vl_initial){VL_CONSTANT, 0});
    vl_adapter_add_piece(embedding->b, module, VL_LORA_EMBEDDING_B, base->columns, design.rank,
                         (vl_initial){VL_NORMAL, 1});
}

typedef void row_mover(const vl_kernels *k, vl_accumulator to, vl_tensor from, const int32_t *indices,
                       const float *scales);

/* Gathers or scatters every tap of a lookup for `rows` rows. */
static void move_taps(const vl_runner *run, row_mover *move, vl_accumulator to, vl_tensor from,
                      vl_lookup lookup, int64_t rows)
{
    for (int tap = 0; tap < lookup.taps; tap++) {
        move(run->k, to, from, lookup.indices + tap * rows,
             lookup.scales ? lookup.scales + tap * rows : NULL);
        to.empty = false;
        if (to.rounding_key)
            to.rounding_key = vl_random(to.rounding_key, 0) | 1;
    }
}

void vl_embedding_forward(vl_runner *run, vl_embedding *embedding, vl_accumulator y, vl_lookup lookup)
{
    const vl_kernels *k = run->k;
    int64_t rows = y.tensor.rows;
    move_taps(run, vl_op_gather_rows, y, vl_weights_in(run, embedding->weight), lookup, rows);
    if (!embedding->a || run->without_adapters)
        return;
    vl_tensor a_transposed = vl_take(run, embedding->a->columns, embedding->a->rows, VL_SCRATCH);
    vl_tensor low = embedding->saved.low =
        vl_take(run, rows, embedding->a->rows, vl_kept_until(run, VL_KEEP_INPUT));
    vl_op_transpose(k, vl_into(a_transposed), vl_weights_in(run, embedding->a));
    move_taps(run, vl_op_gather_rows, vl_into(low), a_transposed, lookup, rows);
    vl_op_matmul(k, &(vl_matmul){y.tensor, low, vl_weights_in(run, embedding->b), .transpose_b = true,
                                 .scale = embedding->scale, .addend = y.tensor});
}

void vl_embedding_backward(vl_runner *run, const vl_embedding *embedding, vl_tensor dy, vl_lookup lookup)
{
    const vl_kernels *k = run->k;
    if (vl_is_trained(embedding->weight))
        move_taps(run, vl_op_scatter_rows, vl_gradient_in(run, embedding->weight), dy, lookup, dy.rows);
    if (!embedding->a)
        return;
    vl_tensor low_gradient = vl_take(run, dy.rows, embedding->a->rows, VL_SCRATCH);
    vl_tensor da_transposed = vl_take_as(run, VL_F32, embedding->a->columns, embedding->a->rows, VL_SCRATCH);
    vl_op_accumulate_matmul(k, vl_gradient_in(run, embedding->b), dy, embedding->saved.low, embedding->scale);
    vl_op_matmul(k,
                 &(vl_matmul){low_gradient, dy, vl_weights_in(run, embedding->b), .scale = embedding->scale});
    move_taps(run, vl_op_scatter_rows, vl_into(da_transposed), low_gradient, lookup, dy.rows);
    vl_op_transpose(k, vl_gradient_in(run, embedding->a), da_transposed);
}
