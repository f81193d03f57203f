/* The tower of Idefics3 and SmolVLM: SigLIP on each tile alone, and a connector that makes one token of merge
 * x merge patches.
 *
 *     x = blocks(patch_embedding(patches) + position_embedding)
 *     features = projection(pixel_shuffle(norm(x)))
 *
 * The patches of one token follow each other from the start, so the pixel shuffle is a reshape. */
#include "train/model/layers/block.h"
#include "train/model/matrices/embedding.h"
#include "train/model/towers/row_map.h"
#include "train/model/towers/tower.h"

typedef struct {
    vl_tower base;
    const vl_model_config *config;
    vl_layer *embedding, *end, *connector;
    vl_linear patch_embedding, projection;
    vl_embedding position_embedding;
    vl_block *blocks;
    vl_norm_layer last_norm;

    int64_t rows;
    vl_spans spans;
    vl_staged positions; /* int32 for each patch: its row of the position embedding */
    vl_staged patch_keys, token_keys;
    vl_tensor saved_patches, saved_shuffled;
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

static vl_lookup position_lookup(const siglip_tower *tower)
{
    return (vl_lookup){1, tower->positions.device, NULL};
}

static vl_tensor embed_forward(siglip_tower *tower, vl_runner *run, const vl_batch *batch)
{
    vl_visit visit = vl_enter(run, tower->embedding, VL_FORWARD);
    vl_life life =
        vl_linear_needs_input(&tower->patch_embedding) ? vl_kept_until(run, VL_KEEP_INPUT) : VL_SCRATCH;
    vl_tensor patches = vl_take(run, tower->rows, tower->patch_embedding.inputs, life);
    vl_tensor x = vl_take(run, tower->rows, tower->config->tower.width, VL_KEPT);
    vl_batch_patches(batch, run, tower->config, patches);
    vl_linear_forward(run, &tower->patch_embedding, x, patches, VL_NONE);
    vl_embedding_forward(run, &tower->position_embedding, vl_onto(x), position_lookup(tower));
    tower->saved_patches = vl_if_kept(run, patches);
    vl_leave(run, visit);
    return x;
}

static void embed_backward(siglip_tower *tower, vl_runner *run, vl_tensor dx)
{
    if (!vl_has_backward(run, tower->embedding))
        return;
    vl_visit visit = vl_enter(run, tower->embedding, VL_BACKWARD);
    vl_linear_backward(run, &tower->patch_embedding, VL_NONE, dx, tower->saved_patches);
    vl_embedding_backward(run, &tower->position_embedding, dx, position_lookup(tower));
    vl_leave(run, visit);
}

static void forward(vl_tower *base, vl_runner *run, const vl_batch *batch, const vl_features *features)
{
    siglip_tower *tower = (siglip_tower *)base;
    vl_block_context context = {.attention.spans = tower->spans, .row_keys = tower->patch_keys.device};
    vl_tensor x = embed_forward(tower, run, batch);
    for (int i = 0; i < tower->config->tower.layers; i++)
        x = vl_block_forward(run, &tower->blocks[i], &context, x);

    vl_tensor normed = vl_take(run, x.rows, x.columns, VL_KEPT);
    vl_visit visit = vl_enter(run, tower->end, VL_FORWARD);
    vl_norm_forward(run, &tower->last_norm, normed, x);
    vl_leave(run, visit);

    visit = vl_enter(run, tower->connector, VL_FORWARD);
    tower->saved_shuffled = vl_reshape(normed, tower->projection.inputs);
    run->row_keys = tower->token_keys.device;
    vl_linear_forward(run, &tower->projection, features->sets[0], tower->saved_shuffled, VL_NONE);
    vl_leave(run, visit);
}

static void backward(vl_tower *base, vl_runner *run, const vl_features *gradients)
{
    siglip_tower *tower = (siglip_tower *)base;
    if (!vl_has_backward(run, tower->connector))
        return;
    bool goes_on = tower->connector->trained_below;
    vl_tensor dx = goes_on ? vl_take(run, tower->rows, tower->config->tower.width, VL_SCRATCH) : VL_NONE;
    vl_visit visit = vl_enter(run, tower->connector, VL_BACKWARD);
    run->row_keys = tower->token_keys.device;
    vl_linear_backward(run, &tower->projection, goes_on ? vl_reshape(dx, tower->projection.inputs) : VL_NONE,
                       gradients->sets[0], tower->saved_shuffled);
    vl_leave(run, visit);
    if (!goes_on)
        return;

    dx = vl_with_largest(run, dx, VL_SCRATCH);
    visit = vl_enter(run, tower->end, VL_BACKWARD);
    vl_norm_backward(run, &tower->last_norm, dx, dx, VL_NONE);
    vl_leave(run, visit);
    for (int i = tower->config->tower.layers - 1; i >= 0; i--)
        vl_block_backward(run, &tower->blocks[i], dx, dx);
    embed_backward(tower, run, dx);
}

vl_tower *vl_siglip_tower_declare(vl_inventory *inventory, const vl_model_config *config)
{
    const vl_tower_config *sizes = &config->tower;
    vl_norm_design norm = {VL_LAYER_NORM, sizes->norm_epsilon};
    vl_block_design design = {
        .attention = {.norm_name = ".layer_norm1",
                      .qkv_names = {".self_attn.q_proj", ".self_attn.k_proj", ".self_attn.v_proj"},
                      .width = sizes->width,
                      .heads = sizes->heads,
                      .key_heads = sizes->heads,
                      .head_size = sizes->head_size,
                      .norm = norm,
                      .bias = true,
                      .out_name = ".self_attn.out_proj",
                      .out_bias = true},
        .mlp = {.norm_name = ".layer_norm2",
                .up_names = {".mlp.fc1"},
                .down_name = ".mlp.fc2",
                .width = sizes->mlp_width,
                .activation = vl_tower_activation(sizes),
                .bias = true},
    };
    siglip_tower *tower = vl_inventory_allocate(inventory, 1, sizeof *tower);
    tower->base = (vl_tower){1, reserve, arrange, forward, backward};
    tower->config = config;

    tower->embedding = vl_inventory_add_layer(inventory, VL_TOWER, NULL, "model.vision_model.embeddings");
    vl_linear_declare_patches(&tower->patch_embedding, inventory, ".patch_embedding", sizes->width, 0,
                              sizes->patch_size, true);
    vl_embedding_declare(&tower->position_embedding, inventory, ".position_embedding", sizes->position_rows,
                         sizes->width);
    tower->blocks = vl_inventory_allocate(inventory, (size_t)sizes->layers, sizeof *tower->blocks);
    for (int i = 0; i < sizes->layers; i++)
        vl_block_declare(&tower->blocks[i], inventory, VL_TOWER, "model.vision_model.encoder.layers", i,
                         sizes->layers, &design);
    tower->end = vl_inventory_add_layer(inventory, VL_TOWER, NULL, "model.vision_model.post_layernorm");
    vl_norm_declare(&tower->last_norm, inventory, tower->end->name, sizes->width, norm);

    tower->connector = vl_inventory_add_layer(inventory, VL_MERGER, NULL, "model.connector");
    int64_t shuffled_width = (int64_t)sizes->width * sizes->merge_size * sizes->merge_size;
    vl_linear_declare(
        &tower->projection, inventory,
        &(vl_linear_design){{".modality_projection.proj"}, {sizes->output_width}, shuffled_width});
    return &tower->base;
}
