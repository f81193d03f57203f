#include "train/model/towers/vit.h"

#include "kernels/operations/gather.h"

void vl_linear_declare_patches(vl_linear *linear, vl_inventory *inventory, const char *name, int64_t outputs,
                               int64_t time, int64_t side, bool bias)
{
    int64_t inputs = 3 * VL_MAX(time, 1) * side * side;
    vl_linear_declare(linear, inventory,
                      &(vl_linear_design){{name}, {outputs}, inputs, bias, .pad_inputs = true});
    vl_piece *piece = &linear->weight->pieces[0];
    piece->axes = 1;
    piece->shape[piece->axes++] = 3;
    if (time)
        piece->shape[piece->axes++] = time;
    piece->shape[piece->axes++] = side;
    piece->shape[piece->axes++] = side;
}

vl_tensor vl_patch_embedding_forward(vl_runner *run, vl_patch_embedding *self, const vl_batch *batch,
                                     const vl_model_config *config, const int32_t *order, vl_lookup places)
{
    vl_visit visit = vl_enter(run, self->layer, VL_FORWARD);
    vl_life life = vl_linear_needs_input(&self->projection) ? vl_kept_until(run, VL_KEEP_INPUT) : VL_SCRATCH;
    vl_tensor patches = vl_take(run, batch->size.patches, self->projection.inputs, life);
    vl_tensor x = vl_take(run, patches.rows, self->projection.outputs, VL_KEPT);
    vl_tensor unsorted = order ? vl_take(run, patches.rows, patches.columns, VL_SCRATCH) : patches;
    vl_batch_patches(batch, run, config, unsorted);
    if (order)
        vl_op_gather_rows(run->k, vl_into(patches), unsorted, order, NULL);
    vl_linear_forward(run, &self->projection, x, patches, VL_NONE);
    if (self->positions.weight)
        vl_embedding_forward(run, &self->positions, vl_onto(x), places);
    self->saved.patches = vl_if_kept(patches);
    self->saved.places = places;
    vl_leave(run, visit);
    return x;
}

void vl_patch_embedding_backward(vl_runner *run, vl_patch_embedding *self, vl_tensor dx)
{
    if (!vl_has_backward(run, self->layer))
        return;
    vl_visit visit = vl_enter(run, self->layer, VL_BACKWARD);
    vl_linear_backward(run, &self->projection, VL_NONE, dx, self->saved.patches);
    if (self->positions.weight)
        vl_embedding_backward(run, &self->positions, dx, self->saved.places);
    vl_leave(run, visit);
}

vl_block *vl_vit_declare_blocks(vl_inventory *inventory, const vl_tower_config *config, vl_vit_design design,
                                const vl_staged *row_keys)
{
    static const vl_activation activations[] = {[VL_ACT_SILU] = VL_SILU,
                                                [VL_ACT_GELU] = VL_GELU,
                                                [VL_ACT_GELU_TANH] = VL_GELU_TANH,
                                                [VL_ACT_QUICK_GELU] = VL_QUICK_GELU};
    vl_attention_design *attention = &design.attention;
    vl_mlp_design *mlp = &design.mlp;
    attention->width = mlp->inputs = config->width;
    attention->heads = attention->key_heads = config->heads;
    attention->head_size = config->head_size;
    attention->norm = mlp->norm = (vl_norm_design){design.norm, config->norm_epsilon};
    attention->bias = attention->out_bias = mlp->bias = true;
    mlp->width = config->mlp_width;
    mlp->activation = config->gated_mlp ? VL_SWIGLU : activations[config->activation];

    vl_block *blocks = vl_inventory_allocate(inventory, (size_t)config->layers, sizeof *blocks);
    for (int i = 0; i < config->layers; i++) {
        vl_block_declare(&blocks[i], inventory, VL_TOWER, design.prefix, i, config->layers, row_keys);
        blocks[i].mixer = vl_attention_declare(inventory, attention);
        blocks[i].feed_forward = &vl_mlp_declare(inventory, mlp)->base;
    }
    return blocks;
}

void vl_fill_row_keys(vl_staged keys, int32_t picture, int32_t rows, uint64_t key)
{
    for (int32_t i = 0; i < rows; i++)
        ((uint64_t *)keys.host)[(int64_t)picture * rows + i] = vl_random(key, (uint64_t)i);
}
