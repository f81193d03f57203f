/* Finds which training members are decoded together, so that the shuffle can keep them near each other. */
#pragma once

#include "prep/index/index.h"
#include "prep/records/container.h"

/* Consecutive records of one block, or of none. */
typedef struct {
    int64_t first_record;
    uint32_t file;
    vl_block_place block;
} vl_record_run;

/* Start from {0}, and free the items. */
typedef VL_LIST(vl_record_run) vl_record_runs;

/* For each usable record, in their order. */
void vl_record_runs_add(vl_record_runs *runs, int64_t record, uint32_t file, vl_block_place block);

/* Fills the blocks of an index that has its members, unless two windows hold all, and notes the windows. */
void vl_blocks_make(const vl_record_runs *runs, int64_t window_bytes, vl_index *index);
