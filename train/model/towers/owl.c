/* mPLUG-Owl's tower: CLIP, with a class token, learned positions and a norm at each end; then the abstractor.
 */
#include "train/model/towers/abstractor.h"
#include "train/model/towers/tower.h"
#include "train/model/towers/vit.h"

typedef struct {
    vl_tower base;
    const vl_model_config *config;
    vl_layer *embedding;
    vl_linear patch_embedding;
    vl_parameter *class_token, *positions;
    vl_norm_layer first_norm;
    vl_block *blocks;
    vl_final_norm end;
    vl_abstractor *abstractor;

    int64_t rows;
    vl_spans spans;
    vl_staged row_keys, patch_keys;
    vl_row_map class_in_rows, patches_in_rows, positions_in_rows;
    vl_tensor saved_patches;
} owl_tower;

static void reserve(vl_tower *base, vl_staging *stage, vl_batch_size size)
{
    owl_tower *tower = (owl_tower *)base;
    int32_t rows = tower->config->tower.position_rows;
    int64_t pictures = size.patches / (rows - 1);
    tower->rows = pictures * rows;
    tower->spans = vl_stage_spans(stage, pictures);
    tower->row_keys = vl_stage_take(stage, pictures * rows, sizeof(uint64_t));
    tower->patch_keys = vl_stage_take(stage, size.patches, sizeof(uint64_t));
    tower->class_in_rows = vl_row_map_reserve(stage, pictures, (vl_row_map){1, rows, 0, true});
    tower->patches_in_rows = vl_row_map_reserve(stage, pictures, (vl_row_map){rows - 1, rows, 1});
    tower->positions_in_rows = vl_row_map_reserve(stage, pictures, (vl_row_map){rows, rows, 0, true});
    vl_abstractor_reserve(tower->abstractor, stage, pictures);
}

static void arrange(vl_tower *base, const vl_batch *batch, int32_t *feature_rows)
{
    owl_tower *tower = (owl_tower *)base;
    int32_t rows = tower->config->tower.position_rows, picture = 0;
    tower->spans.count = 0;
    for (size_t i = 0; i < batch->media.count; i++) {
        for (int32_t frame = 0; frame < batch->media.items[i].grid.time; frame++, picture++) {
            uint64_t key = vl_random(batch->media.items[i].key, (uint64_t)frame);
            vl_spans_add_rows(&tower->spans, picture * rows, rows);
            vl_fill_row_keys(tower->row_keys, picture, rows, key);
            vl_fill_row_keys(tower->patch_keys, picture, rows - 1, key);
            vl_row_map_fill(&tower->class_in_rows, picture);
            vl_row_map_fill(&tower->patches_in_rows, picture);
            vl_row_map_fill(&tower->positions_in_rows, picture);
            vl_abstractor_arrange(tower->abstractor, picture, key);
        }
    }
    for (int32_t i = 0; i < batch->size.features; i++)
        feature_rows[i] = i;
}

static vl_tensor embed_forward(owl_tower *tower, vl_runner *run, const vl_batch *batch)
{
    vl_visit visit = vl_enter(run, tower->embedding, VL_FORWARD);
    vl_life life = vl_kept_until(run, VL_KEEP_INPUT);
    vl_tensor x = vl_take(run, tower->rows, tower->config->tower.width, VL_KEPT);
    vl_tensor sum = vl_take(run, x.rows, x.columns, life);
    vl_tensor patches = tower->saved_patches =
        vl_take(run, batch->size.patches, tower->patch_embedding.inputs, life);
    vl_tensor embedded = vl_take(run, patches.rows, x.columns, VL_SCRATCH);

    vl_batch_patches(batch, run, tower->config, patches);
    vl_linear_forward(run, &tower->patch_embedding, embedded, patches, VL_NONE);
    vl_row_map_forward(run, &tower->patches_in_rows, vl_into(sum), embedded);
    vl_row_map_forward(run, &tower->class_in_rows, vl_onto(sum), vl_weights_in(run, tower->class_token));
    vl_row_map_forward(run, &tower->positions_in_rows, vl_onto(sum), vl_weights_in(run, tower->positions));
    vl_norm_forward(run, &tower->first_norm, x, sum);
    vl_leave(run, visit);
    return x;
}

static void embed_backward(owl_tower *tower, vl_runner *run, vl_tensor dx)
{
    if (!vl_has_backward(run, tower->embedding))
        return;
    vl_visit visit = vl_enter(run, tower->embedding, VL_BACKWARD);
    vl_tensor d_embedded = vl_take(run, tower->saved_patches.rows, dx.columns, VL_SCRATCH);
    vl_norm_backward(run, &tower->first_norm, dx, dx, VL_NONE);
    vl_row_map_backward(run, &tower->positions_in_rows, vl_gradient_in(run, tower->positions), dx);
    vl_row_map_backward(run, &tower->class_in_rows, vl_gradient_in(run, tower->class_token), dx);
    vl_row_map_backward(run, &tower->patches_in_rows, vl_into(d_embedded), dx);
    vl_linear_backward(run, &tower->patch_embedding, VL_NONE, d_embedded, tower->saved_patches);
    vl_leave(run, visit);
}

static void forward(vl_tower *base, vl_runner *run, const vl_batch *batch, const vl_features *features)
{
    owl_tower *tower = (owl_tower *)base;
    vl_block_context context = {tower->spans};
    vl_tensor x = embed_forward(tower, run, batch);
    for (int i = 0; i < tower->config->tower.layers; i++)
        x = vl_block_forward(run, &tower->blocks[i], &context, x);
    vl_abstractor_forward(run, tower->abstractor, features->sets[0],
                          vl_final_norm_forward(run, &tower->end, x));
}

static void backward(vl_tower *base, vl_runner *run, const vl_features *gradients)
{
    owl_tower *tower = (owl_tower *)base;
    int layers = tower->config->tower.layers;
    vl_tensor dx = vl_has_backward(run, tower->end.layer)
                       ? vl_block_take_gradient(run, &tower->blocks[layers - 1], tower->rows)
                       : VL_NONE;
    vl_abstractor_backward(run, tower->abstractor, vl_piecemeal(dx), gradients->sets[0]);
    if (!dx.data)
        return;
    vl_final_norm_backward(run, &tower->end, dx);
    for (int i = layers - 1; i >= 0; i--)
        vl_block_backward(run, &tower->blocks[i], dx, dx);
    embed_backward(tower, run, dx);
}

vl_tower *vl_owl_tower_declare(vl_inventory *inventory, const vl_model_config *config)
{
    const vl_tower_config *sizes = &config->tower;
    vl_norm_design norm = {VL_LAYER_NORM, sizes->norm_epsilon};
    static const vl_vit_design design = {
        "vision_model.encoder.layers",
        VL_LAYER_NORM,
        {.norm_name = ".input_layernorm",
         .qkv_names = {".self_attn.query_key_value"},
         .out_name = ".self_attn.dense",
         .interleaved = true},
        {".post_attention_layernorm", {".mlp.fc1"}, ".mlp.fc2"},
    };
    owl_tower *tower = vl_inventory_allocate(inventory, 1, sizeof *tower);
    tower->base = (vl_tower){1, reserve, arrange, forward, backward};
    tower->config = config;

    tower->embedding = vl_inventory_add_layer(inventory, VL_TOWER, NULL, "vision_model.embeddings");
    tower->embedding->row_keys = &tower->patch_keys;
    tower->class_token = vl_inventory_add_rows(inventory, ".cls_token", 1, sizes->width);
    tower->positions =
        vl_inventory_add_rows(inventory, ".position_embedding", sizes->position_rows, sizes->width);
    vl_linear_declare_patches(&tower->patch_embedding, inventory, ".patch_embed", sizes->width, 0,
                              sizes->patch_size, false);
    vl_norm_declare(&tower->first_norm, inventory, ".pre_layernorm", sizes->width, norm);
    tower->blocks = vl_vit_declare_blocks(inventory, sizes, design, &tower->row_keys);
    tower->end.layer = vl_inventory_add_layer(inventory, VL_TOWER, NULL, "vision_model.post_layernorm");
    vl_norm_declare(&tower->end.norm, inventory, tower->end.layer->name, sizes->width, norm);
    tower->abstractor = vl_abstractor_declare(inventory, config);
    return &tower->base;
}
