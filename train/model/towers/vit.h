/* The parts that vision transformers (ViT) share. */
#pragma once

#include "kernels/operations/gather.h"
#include "train/model/feed_forward/mlp.h"
#include "train/model/matrices/embedding.h"
#include "train/model/mixers/attention.h"
#include "train/model/run/batch.h"

/* Declares a convolution whose stride is its kernel: outputs x 3 x time x side x side, or without time if 0.
 */
void vl_linear_declare_patches(vl_linear *linear, vl_inventory *inventory, const char *name, int64_t outputs,
                               int64_t time, int64_t side, bool bias);

/* x = projection(patches) + positions. The tower declares the parts, and may leave out the last. */
typedef struct {
    vl_layer *layer;
    vl_linear projection;
    vl_embedding positions;
    struct {
        vl_tensor patches;
        vl_lookup places;
    } saved;
} vl_patch_embedding;

/* Returns x, kept. The optional `order`, on the device, gives each row's patch. */
vl_tensor vl_patch_embedding_forward(vl_runner *run, vl_patch_embedding *self, const vl_batch *batch,
                                     const vl_model_config *config, const int32_t *order, vl_lookup places);
void vl_patch_embedding_backward(vl_runner *run, vl_patch_embedding *self, vl_tensor dx);

/* What differs between towers' blocks: the names, the kind of norm and the order of heads. The rest of the
 * designs comes from the configuration. */
typedef struct {
    const char *prefix;
    vl_norm_kind norm;
    vl_attention_design attention;
    vl_mlp_design mlp;
} vl_vit_design;

/* The inventory owns the result. */
vl_block *vl_vit_declare_blocks(vl_inventory *inventory, const vl_tower_config *config, vl_vit_design design,
                                const vl_staged *row_keys);

/* Gives each of a picture's `rows` rows its key for dropout. */
void vl_fill_row_keys(vl_staged keys, int32_t picture, int32_t rows, uint64_t key);

/* How runs of rows, one run for each picture, are laid into longer runs: a class token before the patches,
 * say. */
typedef struct {
    int32_t rows;   /* in a short run */
    int32_t stride; /* rows in a long run */
    int32_t offset; /* of the short run in the long one */
    bool shared;    /* all pictures take the same short run, as of a learned tensor */
    vl_staged indices;
} vl_row_map;

static inline vl_row_map vl_row_map_reserve(vl_staging *stage, int64_t pictures, vl_row_map map)
{
    map.indices = vl_stage_take(stage, pictures * map.stride, sizeof(int32_t));
    return map;
}

static inline void vl_row_map_fill(const vl_row_map *map, int32_t picture)
{
    int32_t *indices = (int32_t *)map->indices.host + (int64_t)picture * map->stride;
    int32_t first = map->shared ? 0 : picture * map->rows;
    for (int32_t i = 0; i < map->stride; i++)
        indices[i] = i >= map->offset && i < map->offset + map->rows ? first + i - map->offset : -1;
}

static inline void vl_row_map_forward(const vl_runner *run, const vl_row_map *map, vl_accumulator long_runs,
                                      vl_tensor short_runs)
{
    vl_op_gather_rows(run->k, long_runs, short_runs, map->indices.device, NULL);
}

/* Does nothing without a `d_short_runs`, which is what a frozen tensor has. */
static inline void vl_row_map_backward(const vl_runner *run, const vl_row_map *map,
                                       vl_accumulator d_short_runs, vl_tensor d_long_runs)
{
    if (d_short_runs.tensor.data)
        vl_op_scatter_rows(run->k, d_short_runs, d_long_runs, map->indices.device, NULL);
}
