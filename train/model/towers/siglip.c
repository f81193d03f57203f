/* The tower of Idefics3 and SmolVLM: SigLIP on each tile alone, and a connector that makes one token of merge
 * x merge patches.
 *
 *     x = blocks(patch_embedding(patches) + position_embedding)
 *     features = projection(pixel_shuffle(norm(x)))
 *
 * The patches of one token follow each other from the start, so the pixel shuffle is a reshape. */
#include "train/model/towers/tower.h"
#include "train/model/towers/vit.h"

typedef struct {
    vl_tower base;
    const vl_model_config *config;
    vl_patch_embedding embedding;
    vl_block *blocks;
    vl_final_norm end;
    vl_layer *connector;
    vl_linear projection;

    int64_t rows;
    vl_spans spans;
    vl_staged positions; /* int32 for each patch: its row of the position embedding */
    vl_staged patch_keys, token_keys;
    vl_tensor saved_shuffled;
} siglip_tower;

static void reserve(vl_tower *base, vl_staging *stage, vl_batch_size size)
{
    siglip_tower *tower = (siglip_tower *)base;
    tower->rows = size.patches;
    tower->spans = vl_stage_spans(stage, size.patches / tower->config->tower.position_rows);
    tower->positions = vl_stage_take(stage, size.patches, sizeof(int32_t));
    tower->patch_keys = vl_stage_take(stage, size.patches, sizeof(uint64_t));
    tower->token_keys = vl_stage_take(stage, size.features, sizeof(uint64_t));
}

static void fill_positions(const vl_tower_config *config, int32_t *positions)
{
    int32_t side = config->image_size / config->patch_size, merge = config->merge_size;
    for (int32_t top = 0; top < side; top += merge)
        for (int32_t left = 0; left < side; left += merge)
            for (int32_t i = 0; i < merge * merge; i++)
                *positions++ = (top + i / merge) * side + left + i % merge;
}

static void arrange(vl_tower *base, const vl_batch *batch, int32_t *feature_rows)
{
    siglip_tower *tower = (siglip_tower *)base;
    const vl_tower_config *config = &tower->config->tower;
    int32_t rows = config->position_rows, tile = 0;
    tower->spans.count = 0;
    for (size_t i = 0; i < batch->media.count; i++) {
        for (int32_t frame = 0; frame < batch->media.items[i].grid.time; frame++, tile++) {
            uint64_t key = vl_random(batch->media.items[i].key, (uint64_t)frame);
            vl_spans_add_rows(&tower->spans, tile * rows, rows);
            fill_positions(config, (int32_t *)tower->positions.host + (int64_t)tile * rows);
            vl_fill_row_keys(tower->patch_keys, tile, rows, key);
            vl_fill_row_keys(tower->token_keys, tile, config->frame_tokens, key);
        }
    }
    for (int32_t i = 0; i < batch->size.features; i++)
        feature_rows[i] = i;
}

static void forward(vl_tower *base, vl_runner *run, const vl_batch *batch, const vl_features *features)
{
    siglip_tower *tower = (siglip_tower *)base;
    vl_block_context context = {tower->spans};
    vl_lookup places = {1, tower->positions.device};
    vl_tensor x = vl_patch_embedding_forward(run, &tower->embedding, batch, tower->config, NULL, places);
    for (int i = 0; i < tower->config->tower.layers; i++)
        x = vl_block_forward(run, &tower->blocks[i], &context, x);
    vl_tensor normed = vl_final_norm_forward(run, &tower->end, x);

    vl_visit visit = vl_enter(run, tower->connector, VL_FORWARD);
    tower->saved_shuffled = vl_reshape(normed, tower->projection.inputs);
    vl_linear_forward(run, &tower->projection, features->sets[0], tower->saved_shuffled, VL_NONE);
    vl_leave(run, visit);
}

static void backward(vl_tower *base, vl_runner *run, const vl_features *gradients)
{
    siglip_tower *tower = (siglip_tower *)base;
    if (!vl_has_backward(run, tower->connector))
        return;
    bool goes_on = tower->connector->trained_below;
    int layers = tower->config->tower.layers;
    vl_tensor dx = goes_on ? vl_block_take_gradient(run, &tower->blocks[layers - 1], tower->rows) : VL_NONE;
    vl_visit visit = vl_enter(run, tower->connector, VL_BACKWARD);
    vl_tensor dense = vl_take_dense(run, dx);
    vl_linear_backward(run, &tower->projection, vl_reshape(dense, tower->projection.inputs),
                       gradients->sets[0], tower->saved_shuffled);
    vl_copy(run, dx, dense);
    vl_leave(run, visit);
    if (!goes_on)
        return;

    vl_final_norm_backward(run, &tower->end, dx);
    for (int i = layers - 1; i >= 0; i--)
        vl_block_backward(run, &tower->blocks[i], dx, dx);
    vl_patch_embedding_backward(run, &tower->embedding, dx);
}

vl_tower *vl_siglip_tower_declare(vl_inventory *inventory, const vl_model_config *config)
{
    const vl_tower_config *sizes = &config->tower;
    static const vl_vit_design design = {
        "model.vision_model.encoder.layers",
        VL_LAYER_NORM,
        {.norm_name = ".layer_norm1",
         .qkv_names = {".self_attn.q_proj", ".self_attn.k_proj", ".self_attn.v_proj"},
         .out_name = ".self_attn.out_proj"},
        {".layer_norm2", {".mlp.fc1"}, ".mlp.fc2"},
    };
    siglip_tower *tower = vl_inventory_allocate(inventory, 1, sizeof *tower);
    tower->base = (vl_tower){1, reserve, arrange, forward, backward};
    tower->config = config;

    tower->embedding.layer =
        vl_inventory_add_layer(inventory, VL_TOWER, NULL, "model.vision_model.embeddings");
    tower->embedding.layer->row_keys = &tower->patch_keys;
    vl_linear_declare_patches(&tower->embedding.projection, inventory, ".patch_embedding", sizes->width, 0,
                              sizes->patch_size, true);
    vl_embedding_declare(&tower->embedding.positions, inventory, ".position_embedding", sizes->position_rows,
                         sizes->width);
    tower->blocks = vl_vit_declare_blocks(inventory, sizes, design, &tower->patch_keys);
    tower->end.layer = vl_inventory_add_layer(inventory, VL_TOWER, NULL, "model.vision_model.post_layernorm");
    vl_norm_declare(&tower->end.norm, inventory, tower->end.layer->name, sizes->width,
                    (vl_norm_design){design.norm, sizes->norm_epsilon});

    tower->connector = vl_inventory_add_layer(inventory, VL_MERGER, NULL, "model.connector");
    tower->connector->row_keys = &tower->token_keys;
    int64_t shuffled_width = (int64_t)sizes->width * sizes->merge_size * sizes->merge_size;
    vl_linear_declare(
        &tower->projection, inventory,
        &(vl_linear_design){{".modality_projection.proj"}, {sizes->output_width}, shuffled_width});
    return &tower->base;
}
