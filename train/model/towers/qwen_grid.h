/* Where each patch of a batch lies, for the Qwen towers. The tower's rows go window by window, if there are
 * windows, and the merge x merge patches of one token always stay together. */
#pragma once

#include "train/model/layers/rotary.h"
#include "train/model/run/batch.h"

enum { VL_POSITION_TAPS = 4 };

typedef struct {
    vl_spans frames, windows;
    vl_rotary rotary;
    vl_staged positions;               /* float, 2 x patches: row and column */
    vl_staged sources;                 /* int32 for each row: its patch as the pixels give them */
    vl_staged patch_keys, merged_keys; /* uint64 for each row, before and after merging */
    vl_staged taps, tap_scales; /* int32 and float, VL_POSITION_TAPS x patches: in the position embedding */
} vl_qwen_grid;

void vl_qwen_grid_reserve(vl_qwen_grid *grid, const vl_tower_config *tower, vl_staging *stage,
                          vl_batch_size size);
void vl_qwen_grid_fill(vl_qwen_grid *grid, const vl_tower_config *tower, const vl_batch *batch,
                       int32_t *feature_rows);
