#include "train/model/towers/qwen_grid.h"

#include <math.h>

void vl_qwen_grid_reserve(vl_qwen_grid *grid, const vl_tower_config *tower, vl_staging *stage,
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
    vl_qwen_grid *grid;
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
    vl_qwen_grid *grid = at->grid;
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

void vl_qwen_grid_fill(vl_qwen_grid *grid, const vl_tower_config *tower, const vl_batch *batch,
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
