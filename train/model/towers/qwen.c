/* The towers of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: patches, blocks, and mergers that make one token of
 * merge x merge patches. The second has windows. The third has a position embedding, and taps some blocks
 * with mergers of their own (DeepStack). */
#include "kernels/operations/gather.h"
#include "train/model/layers/block.h"
#include "train/model/matrices/embedding.h"
#include "train/model/towers/qwen_grid.h"
#include "train/model/towers/tower.h"

typedef struct {
    vl_norm_kind norm;
    bool patch_bias;
    const char *up_names[2], *down_name;
    const char *merger_norm_name, *merger_up_name, *merger_down_name;
} tower_design;

typedef struct {
    vl_layer *layer;
    int block; /* whose output it reads */
    vl_mlp mlp;
    vl_tensor saved_x;
} merger;

typedef struct {
    vl_tower base;
    const vl_model_config *config;
    vl_layer *embedding;
    vl_linear patch_embedding;
    vl_embedding position_embedding;
    vl_block *blocks;
    merger *mergers; /* one for each set of features */
    vl_qwen_grid grid;
    vl_tensor saved_patches;
    int64_t rows;
} qwen_tower;

static void reserve(vl_tower *base, vl_staging *stage, vl_batch_size size)
{
    qwen_tower *tower = (qwen_tower *)base;
    tower->rows = size.patches;
    vl_qwen_grid_reserve(&tower->grid, &tower->config->tower, stage, size);
}

static void arrange(vl_tower *base, const vl_batch *batch, int32_t *feature_rows)
{
    qwen_tower *tower = (qwen_tower *)base;
    vl_qwen_grid_fill(&tower->grid, &tower->config->tower, batch, feature_rows);
}

static vl_lookup position_lookup(const qwen_tower *tower)
{
    return (vl_lookup){VL_POSITION_TAPS, tower->grid.taps.device, tower->grid.tap_scales.device};
}

static vl_tensor embed_forward(qwen_tower *tower, vl_runner *run, const vl_batch *batch)
{
    vl_visit visit = vl_enter(run, tower->embedding, VL_FORWARD);
    vl_life life =
        vl_linear_needs_input(&tower->patch_embedding) ? vl_kept_until(run, VL_KEEP_INPUT) : VL_SCRATCH;
    vl_tensor patches = vl_take(run, tower->rows, tower->patch_embedding.inputs, life);
    vl_tensor x = vl_take(run, tower->rows, tower->config->tower.width, VL_KEPT);
    if (tower->config->tower.window_size) {
        vl_tensor unsorted = vl_take(run, patches.rows, patches.columns, VL_SCRATCH);
        vl_batch_patches(batch, run, tower->config, unsorted);
        vl_op_gather_rows(run->k, vl_into(patches), unsorted, tower->grid.sources.device, NULL);
    } else {
        vl_batch_patches(batch, run, tower->config, patches);
    }
    vl_linear_forward(run, &tower->patch_embedding, x, patches, VL_NONE);
    if (tower->position_embedding.weight)
        vl_embedding_forward(run, &tower->position_embedding, vl_onto(x), position_lookup(tower));
    tower->saved_patches = vl_if_kept(run, patches);
    vl_leave(run, visit);
    return x;
}

static void embed_backward(qwen_tower *tower, vl_runner *run, vl_tensor dx)
{
    if (!vl_has_backward(run, tower->embedding))
        return;
    vl_visit visit = vl_enter(run, tower->embedding, VL_BACKWARD);
    vl_linear_backward(run, &tower->patch_embedding, VL_NONE, dx, tower->saved_patches);
    if (tower->position_embedding.weight)
        vl_embedding_backward(run, &tower->position_embedding, dx, position_lookup(tower));
    vl_leave(run, visit);
}

static void merge_forward(qwen_tower *tower, vl_runner *run, merger *merging, vl_tensor features, vl_tensor x)
{
    vl_visit visit = vl_enter(run, merging->layer, VL_FORWARD);
    int next = merging->block + 1;
    bool overwritten = next < tower->config->tower.layers && !vl_has_backward(run, tower->blocks[next].layer);
    merging->saved_x = vl_reshape(x, merging->mlp.up.inputs);
    if (overwritten && vl_has_backward(run, merging->layer)) {
        vl_tensor shared = merging->saved_x;
        merging->saved_x = vl_take(run, shared.rows, shared.columns, VL_KEPT);
        vl_copy(run, merging->saved_x, shared);
    }
    run->row_keys = tower->grid.merged_keys.device;
    vl_mlp_forward(run, &merging->mlp, features, merging->saved_x, VL_NONE);
    vl_leave(run, visit);
}

/* Sets dx, or adds to it. */
static void merge_backward(qwen_tower *tower, vl_runner *run, merger *merging, vl_accumulator dx,
                           vl_tensor d_features)
{
    if (!vl_has_backward(run, merging->layer))
        return;
    vl_visit visit = vl_enter(run, merging->layer, VL_BACKWARD);
    vl_tensor merged =
        merging->layer->trained_below ? vl_reshape(dx.tensor, merging->saved_x.columns) : VL_NONE;
    run->row_keys = tower->grid.merged_keys.device;
    vl_mlp_backward(run, &merging->mlp, merged, d_features, merging->saved_x, dx.empty ? VL_NONE : merged);
    vl_leave(run, visit);
}

static void forward(vl_tower *base, vl_runner *run, const vl_batch *batch, const vl_features *features)
{
    qwen_tower *tower = (qwen_tower *)base;
    const vl_tower_config *config = &tower->config->tower;
    const vl_qwen_grid *grid = &tower->grid;
    vl_block_context context = {.row_keys = grid->patch_keys.device};
    context.attention.angles = vl_rotary_angles(run, &grid->rotary, grid->positions, 2, tower->rows);

    vl_tensor x = embed_forward(tower, run, batch);
    for (int i = 0; i < config->layers; i++) {
        context.attention.spans = vl_layer_listed(&config->full_attention, i) ? grid->frames : grid->windows;
        x = vl_block_forward(run, &tower->blocks[i], &context, x);
        for (int set = 1; set < features->count; set++)
            if (tower->mergers[set].block == i)
                merge_forward(tower, run, &tower->mergers[set], features->sets[set], x);
    }
    merge_forward(tower, run, &tower->mergers[0], features->sets[0], x);
}

static void backward(vl_tower *base, vl_runner *run, const vl_features *gradients)
{
    qwen_tower *tower = (qwen_tower *)base;
    const vl_tower_config *config = &tower->config->tower;
    vl_tensor dx = tower->mergers[0].layer->trained_below
                       ? vl_take(run, tower->rows, config->width, VL_SCRATCH)
                       : VL_NONE;

    merge_backward(tower, run, &tower->mergers[0], vl_into(dx), gradients->sets[0]);
    vl_tensor measured = vl_with_largest(run, dx, VL_SCRATCH); /* as a block writes it; a merger does not */
    for (int i = config->layers - 1; i >= 0; i--) {
        bool merged = i == config->layers - 1;
        for (int set = gradients->count - 1; set > 0; set--)
            if (tower->mergers[set].block == i) {
                merge_backward(tower, run, &tower->mergers[set], vl_onto(dx), gradients->sets[set]);
                merged = true;
            }
        vl_block_backward(run, &tower->blocks[i], measured, merged ? dx : measured);
    }
    embed_backward(tower, run, dx);
}

static void declare_blocks(qwen_tower *tower, vl_inventory *inventory, const tower_design *family)
{
    const vl_tower_config *config = &tower->config->tower;
    vl_block_design design = {
        .attention = {.norm_name = ".norm1",
                      .qkv_names = {".attn.qkv"},
                      .width = config->width,
                      .heads = config->heads,
                      .key_heads = config->heads,
                      .head_size = config->head_size,
                      .norm = {family->norm, config->norm_epsilon},
                      .bias = true,
                      .out_name = ".attn.proj",
                      .out_bias = true},
        .mlp = {.norm_name = ".norm2",
                .up_names = {family->up_names[0], family->up_names[1]},
                .down_name = family->down_name,
                .width = config->mlp_width,
                .activation = vl_tower_activation(config),
                .bias = true},
    };
    tower->blocks = vl_inventory_allocate(inventory, (size_t)config->layers, sizeof *tower->blocks);
    for (int i = 0; i < config->layers; i++)
        vl_block_declare(&tower->blocks[i], inventory, VL_TOWER, "model.visual.blocks", i, config->layers,
                         &design);
}

/* The last merger normalises each patch, and a DeepStack merger all the patches of a token together. */
static void declare_merger(qwen_tower *tower, vl_inventory *inventory, const tower_design *family, int set)
{
    const vl_tower_config *config = &tower->config->tower;
    int64_t width = (int64_t)config->width * config->merge_size * config->merge_size;
    merger *merging = &tower->mergers[set];
    merging->block = set ? config->deepstack.items[set - 1] : config->layers - 1;
    merging->layer = set ? vl_inventory_add_layer(inventory, VL_MERGER, NULL,
                                                  "model.visual.deepstack_merger_list.%d", set - 1)
                         : vl_inventory_add_layer(inventory, VL_MERGER, NULL, "model.visual.merger");
    merging->layer->source = tower->blocks[merging->block].layer;
    vl_mlp_design design = {
        .norm_name = family->merger_norm_name,
        .up_names = {family->merger_up_name},
        .down_name = family->merger_down_name,
        .norm_width = set ? width : config->width,
        .inputs = width,
        .width = width,
        .outputs = config->output_width,
        .norm = {family->norm, config->norm_epsilon},
        .activation = VL_GELU,
        .bias = true,
    };
    vl_mlp_declare(&merging->mlp, inventory, &design);
}

static vl_tower *declare(vl_inventory *inventory, const vl_model_config *config, const tower_design *family)
{
    const vl_tower_config *sizes = &config->tower;
    qwen_tower *tower = vl_inventory_allocate(inventory, 1, sizeof *tower);
    tower->base = (vl_tower){1 + sizes->deepstack.count, reserve, arrange, forward, backward};
    tower->config = config;

    tower->embedding = vl_inventory_add_layer(inventory, VL_TOWER, NULL, "model.visual");
    vl_linear_declare_patches(&tower->patch_embedding, inventory, ".patch_embed.proj", sizes->width,
                              sizes->temporal_patch_size, sizes->patch_size, family->patch_bias);
    if (sizes->position_rows)
        vl_embedding_declare(&tower->position_embedding, inventory, ".pos_embed", sizes->position_rows,
                             sizes->width);
    declare_blocks(tower, inventory, family);
    tower->mergers =
        vl_inventory_allocate(inventory, (size_t)tower->base.feature_sets, sizeof *tower->mergers);
    for (int set = 0; set < tower->base.feature_sets; set++)
        declare_merger(tower, inventory, family, set);
    return &tower->base;
}

vl_tower *vl_qwen2_tower_declare(vl_inventory *inventory, const vl_model_config *config)
{
    static const tower_design design = {VL_LAYER_NORM, false,    {".mlp.fc1"}, ".mlp.fc2",
                                        ".ln_q",       ".mlp.0", ".mlp.2"};
    return declare(inventory, config, &design);
}

vl_tower *vl_qwen2_5_tower_declare(vl_inventory *inventory, const vl_model_config *config)
{
    static const tower_design design = {VL_RMS_NORM,      false,   {".mlp.gate_proj", ".mlp.up_proj"},
                                        ".mlp.down_proj", ".ln_q", ".mlp.0",
                                        ".mlp.2"};
    return declare(inventory, config, &design);
}

vl_tower *vl_qwen3_tower_declare(vl_inventory *inventory, const vl_model_config *config)
{
    static const tower_design design = {VL_LAYER_NORM, true,          {".mlp.linear_fc1"}, ".mlp.linear_fc2",
                                        ".norm",       ".linear_fc1", ".linear_fc2"};
    return declare(inventory, config, &design);
}
