/* The towers of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: patches, blocks, and mergers that make one token of
 * merge x merge patches. The second has windows. The third has a position embedding, and taps some blocks
 * with mergers of their own (DeepStack). */
#include "train/model/towers/qwen_grid.h"
#include "train/model/towers/tower.h"
#include "train/model/towers/vit.h"

typedef struct {
    vl_norm_kind norm;
    bool patch_bias;
    const char *up_names[2], *down_name;
    const char *merger_norm_name, *merger_up_name, *merger_down_name;
} tower_design;

typedef struct {
    vl_layer *layer;
    int block; /* whose output it reads */
    vl_mlp *mlp;
    vl_tensor saved_x;
} merger;

typedef struct {
    vl_tower base;
    const vl_model_config *config;
    vl_patch_embedding embedding;
    vl_block *blocks;
    merger *mergers; /* one for each set of features */
    vl_qwen_grid grid;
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

static void merge_forward(qwen_tower *tower, vl_runner *run, merger *merging, vl_tensor features, vl_tensor x)
{
    vl_visit visit = vl_enter(run, merging->layer, VL_FORWARD);
    int next = merging->block + 1;
    bool overwritten = next < tower->config->tower.layers && !vl_has_backward(run, tower->blocks[next].layer);
    merging->saved_x = vl_reshape(x, merging->mlp->up.inputs);
    if (overwritten && vl_has_backward(run, merging->layer)) {
        vl_tensor shared = merging->saved_x;
        merging->saved_x = vl_take(run, shared.rows, shared.columns, VL_KEPT);
        vl_copy(run, merging->saved_x, shared);
    }
    vl_mlp_forward(run, merging->mlp, features, merging->saved_x, VL_NONE);
    vl_leave(run, visit);
}

/* Sets dx, or adds to it. */
static void merge_backward(vl_runner *run, merger *merging, vl_accumulator dx, vl_tensor d_features)
{
    if (!vl_has_backward(run, merging->layer))
        return;
    vl_visit visit = vl_enter(run, merging->layer, VL_BACKWARD);
    vl_tensor merged =
        merging->layer->trained_below ? vl_reshape(dx.tensor, merging->saved_x.columns) : VL_NONE;
    vl_mlp_backward(run, merging->mlp, merged, d_features, merging->saved_x, dx.empty ? VL_NONE : merged);
    vl_leave(run, visit);
}

static void forward(vl_tower *base, vl_runner *run, const vl_batch *batch, const vl_features *features)
{
    qwen_tower *tower = (qwen_tower *)base;
    const vl_tower_config *config = &tower->config->tower;
    const vl_qwen_grid *grid = &tower->grid;
    vl_block_context context = {.angles =
                                    vl_rotary_angles(run, &grid->rotary, grid->positions, 2, tower->rows)};
    vl_lookup places = {VL_POSITION_TAPS, grid->taps.device, grid->tap_scales.device};

    vl_tensor x = vl_patch_embedding_forward(run, &tower->embedding, batch, tower->config,
                                             config->window_size ? grid->sources.device : NULL, places);
    for (int i = 0; i < config->layers; i++) {
        context.spans = vl_layer_listed(&config->full_attention, i) ? grid->frames : grid->windows;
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
    vl_tensor dx =
        tower->mergers[0].layer->trained_below ? vl_take_gradient(run, tower->rows, config->width) : VL_NONE;

    merge_backward(run, &tower->mergers[0], vl_into(dx), gradients->sets[0]);
    for (int i = config->layers - 1; i >= 0; i--) {
        bool merged = i == config->layers - 1;
        for (int set = gradients->count - 1; set > 0; set--)
            if (tower->mergers[set].block == i) {
                merge_backward(run, &tower->mergers[set], vl_onto(dx), gradients->sets[set]);
                merged = true;
            }
        vl_block_backward(run, &tower->blocks[i], dx, merged ? vl_piecemeal(dx) : dx);
    }
    vl_patch_embedding_backward(run, &tower->embedding, vl_piecemeal(dx));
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
    merging->layer->row_keys = &tower->grid.merged_keys;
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
    merging->mlp = vl_mlp_declare(inventory, &design);
}

static vl_tower *declare(vl_inventory *inventory, const vl_model_config *config, const tower_design *family)
{
    const vl_tower_config *sizes = &config->tower;
    qwen_tower *tower = vl_inventory_allocate(inventory, 1, sizeof *tower);
    tower->base = (vl_tower){1 + sizes->deepstack.count, reserve, arrange, forward, backward};
    tower->config = config;

    tower->embedding.layer = vl_inventory_add_layer(inventory, VL_TOWER, NULL, "model.visual");
    tower->embedding.layer->row_keys = &tower->grid.patch_keys;
    vl_linear_declare_patches(&tower->embedding.projection, inventory, ".patch_embed.proj", sizes->width,
                              sizes->temporal_patch_size, sizes->patch_size, family->patch_bias);
    if (sizes->position_rows)
        vl_embedding_declare(&tower->embedding.positions, inventory, ".pos_embed", sizes->position_rows,
                             sizes->width);
    vl_vit_design design = {
        "model.visual.blocks",
        family->norm,
        {.norm_name = ".norm1", .qkv_names = {".attn.qkv"}, .out_name = ".attn.proj"},
        {".norm2", {family->up_names[0], family->up_names[1]}, family->down_name},
    };
    tower->blocks = vl_vit_declare_blocks(inventory, sizes, design, &tower->grid.patch_keys);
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
