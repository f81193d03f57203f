/* How runs of rows, one run for each picture, are laid into longer runs: a class token before the patches,
 * say. */
#pragma once

#include "kernels/operations/gather.h"
#include "train/model/run/run.h"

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
