/* A tower: all that turns a batch's pixels into the rows that the decoder takes. Each family has its own,
 * which starts with this struct and belongs to the inventory. */
#pragma once

#include "train/model/run/batch.h"
#include "train/model/run/inventory.h"

enum { VL_MAX_FEATURE_SETS = 1 + VL_MAX_LISTED_LAYERS };

/* Set 0 stands in for the media tokens' embeddings. Set i is added to them after decoder layer i - 1. */
typedef struct {
    int count;
    vl_tensor sets[VL_MAX_FEATURE_SETS];
} vl_features;

typedef struct vl_tower vl_tower;

struct vl_tower {
    int feature_sets;
    /* Takes the tower's own arrays from the stage. */
    void (*reserve)(vl_tower *tower, vl_staging *stage, vl_batch_size size);
    /* Fills them, and tells which row of the features each media token takes. */
    void (*arrange)(vl_tower *tower, const vl_batch *batch, int32_t *feature_rows);
    void (*forward)(vl_tower *tower, vl_runner *run, const vl_batch *batch, const vl_features *features);
    void (*backward)(vl_tower *tower, vl_runner *run, const vl_features *gradients);
};

/* Declares the tower that the family names. `config` must outlive it. */
typedef vl_tower *vl_tower_declarer(vl_inventory *inventory, const vl_model_config *config);
vl_tower_declarer vl_tower_declare;

/* The rows of the table in tower.c. */
vl_tower_declarer vl_qwen2_tower_declare, vl_qwen2_5_tower_declare, vl_qwen3_tower_declare,
    vl_owl_tower_declare, vl_siglip_tower_declare;
