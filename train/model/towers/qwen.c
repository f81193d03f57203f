/* The towers of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: patches, blocks, and mergers that make one token of
 * merge x merge patches. The second has windows. The third has a position embedding, and taps some blocks
 * with mergers of their own (DeepStack). */
#include "train/model/layers/rotary.h"
#include "train/model/run/batch.h"
#include "train/model/towers/tower.h"
#include "train/model/towers/vit.h"

#include <math.h>

/* Where each patch of a batch lies. The tower's rows go window by window, if there are
 * windows, and the merge x merge patches of one token always stay together. */

enum { VL_POSITION_TAPS = 4 };

typedef struct {
    vl_spans frames, windows;
    vl_rotary rotary;
    vl_staged positions;               /* float, 2 x patches: row and column */
    vl_staged sources;                 /* int32 for each row: its patch as the pixels give them */
    vl_staged patch_keys, merged_keys; /* uint64 for each row, before and after merging */
    vl_staged taps, tap_scales; /* int32 and float, VL_POSITION_TAPS x patches: in the position embedding */
} qwen_grid;

static void qwen_grid_reserve(qwen_grid *grid, const vl_tower_config *tower, vl_staging *stage,
                              vl_batch_size size)
{
    int64_t taps = tower->position_rows ? VL_POSITION_TAPS * size.patches : 0;
    grid->frames = vl_stage_spans(stage, size.features);
    grid->windows = vl_stage_spans(stage, size.features);
    vl_rotary_reserve(&grid->rotary, stage, tower->head_size);
    grid->positions = vl_stage_take(stage, 2 * size.patches, sizeof(float));
    grid->sources = vl_stage_take(stage, size.patches, sizeof(int32_t));
    grid->patch_keys = vl_stage_take(stage, size.patches, sizeof(uint64_t));
    grid->merged_keys = vl_stage_take(stage, size.features, sizeof(uint64_t));
    grid->taps = vl_stage_take(stage, taps, sizeof(int32_t));
    grid->tap_scales = vl_stage_take(stage, taps, sizeof(float));
}

typedef struct {
    qwen_grid *grid;
    const vl_tower_config *tower;
    int64_t patches; /* in the batch */
    int32_t *feature_rows;
    const vl_batch_medium *medium;
    int32_t first_row; /* the medium's */
    int32_t row;       /* the next to fill */
} filling;

/* The two entries, of `side`, that place `index` of `size` lies between, corners aligned. */
typedef struct {
    int32_t entries[2];
    float scales[2];
} neighbours;

static neighbours interpolate(int32_t index, int32_t size, int32_t side)
{
    float place = (float)index * (float)(side - 1) / (float)VL_MAX(size - 1, 1);
    int32_t below = VL_MIN((int32_t)place, side - 1);
    float beyond = place - (float)below;
    return (neighbours){{below, VL_MIN(below + 1, side - 1)}, {1 - beyond, beyond}};
}

static void fill_taps(const filling *at, int32_t y, int32_t x)
{
    int32_t side = (int32_t)sqrt(at->tower->position_rows);
    neighbours down = interpolate(y, at->medium->grid.rows, side);
    neighbours across = interpolate(x, at->medium->grid.columns, side);
    for (int tap = 0; tap < VL_POSITION_TAPS; tap++) {
        int64_t place = tap * at->patches + at->row;
        ((int32_t *)at->grid->taps.host)[place] = down.entries[tap / 2] * side + across.entries[tap % 2];
        ((float *)at->grid->tap_scales.host)[place] = down.scales[tap / 2] * across.scales[tap % 2];
    }
}

/* Adds the patches of the token at (y, x) of a frame, counted in tokens. */
static void add_token(filling *at, int32_t frame, int32_t y, int32_t x)
{
    qwen_grid *grid = at->grid;
    int32_t merge = at->tower->merge_size, group = merge * merge;
    int32_t token = (frame * (at->medium->grid.rows / merge) + y) * (at->medium->grid.columns / merge) + x;
    at->feature_rows[at->first_row / group + token] = at->row / group;
    ((uint64_t *)grid->merged_keys.host)[at->row / group] = vl_random(at->medium->key, (uint64_t)token);

    for (int32_t i = 0; i < group; i++, at->row++) {
        int32_t patch = token * group + i, patch_y = y * merge + i / merge, patch_x = x * merge + i % merge;
        ((int32_t *)grid->sources.host)[at->row] = at->first_row + patch;
        ((uint64_t *)grid->patch_keys.host)[at->row] = vl_random(at->medium->key, (uint64_t)patch);
        ((float *)grid->positions.host)[at->row] = (float)patch_y;
        ((float *)grid->positions.host)[at->patches + at->row] = (float)patch_x;
        if (at->tower->position_rows)
            fill_taps(at, patch_y, patch_x);
    }
}

static void add_frame(filling *at, int32_t frame)
{
    const vl_tower_config *tower = at->tower;
    int32_t rows = at->medium->grid.rows / tower->merge_size,
            columns = at->medium->grid.columns / tower->merge_size;
    int32_t side = tower->window_size ? VL_MAX(tower->window_size / tower->patch_size / tower->merge_size, 1)
                                      : VL_MAX(rows, columns);
    int32_t frame_start = at->row;
    for (int32_t top = 0; top < rows; top += side) {
        for (int32_t left = 0; left < columns; left += side) {
            int32_t window_start = at->row;
            for (int32_t y = top; y < VL_MIN(top + side, rows); y++)
                for (int32_t x = left; x < VL_MIN(left + side, columns); x++)
                    add_token(at, frame, y, x);
            vl_spans_add_rows(&at->grid->windows, window_start, at->row - window_start);
        }
    }
    vl_spans_add_rows(&at->grid->frames, frame_start, at->row - frame_start);
}

static void qwen_grid_fill(qwen_grid *grid, const vl_tower_config *tower, const vl_batch *batch,
                           int32_t *feature_rows)
{
    int steps = grid->rotary.pairs / 2;
    for (int pair = 0; pair < grid->rotary.pairs; pair++)
        vl_rotary_set(&grid->rotary, pair, pair / steps, tower->rotary_base, pair % steps, steps);

    filling at = {grid, tower, batch->size.patches, feature_rows};
    grid->frames.count = grid->windows.count = 0;
    for (size_t i = 0; i < batch->media.count; i++) {
        at.medium = &batch->media.items[i];
        at.first_row = at.row;
        for (int32_t frame = 0; frame < at.medium->grid.time; frame++)
            add_frame(&at, frame);
    }
}

/* The tower itself */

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
    qwen_grid grid;
    int64_t rows;
} qwen_tower;

static void reserve(vl_tower *base, vl_staging *stage, vl_batch_size size)
{
    qwen_tower *tower = (qwen_tower *)base;
    tower->rows = size.patches;
    qwen_grid_reserve(&tower->grid, &tower->config->tower, stage, size);
}

static void arrange(vl_tower *base, const vl_batch *batch, int32_t *feature_rows)
{
    qwen_tower *tower = (qwen_tower *)base;
    qwen_grid_fill(&tower->grid, &tower->config->tower, batch, feature_rows);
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
    vl_tensor whole = merging->layer->trained_below ? dx.tensor : VL_NONE, dense = vl_take_dense(run, whole);
    if (!dx.empty)
        vl_copy(run, dense, whole);
    vl_tensor merged = vl_reshape(dense, merging->saved_x.columns);
    vl_mlp_backward(run, merging->mlp, merged, d_features, merging->saved_x, dx.empty ? VL_NONE : merged);
    vl_copy(run, whole, dense);
    vl_leave(run, visit);
}

static void forward(vl_tower *base, vl_runner *run, const vl_batch *batch, const vl_features *features)
{
    qwen_tower *tower = (qwen_tower *)base;
    const vl_tower_config *config = &tower->config->tower;
    const qwen_grid *grid = &tower->grid;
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
    vl_tensor dx = tower->mergers[0].layer->trained_below
                       ? vl_block_take_gradient(run, &tower->blocks[config->layers - 1], tower->rows)
                       : VL_NONE;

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
