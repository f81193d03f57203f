/* Which modules get an adapter. */
#pragma once

#include "shared/options/groups/tuning.h"
#include "train/model/run/inventory.h"

/* Sets `targets`, one for each module of the inventory, which start false. */
vl_status vl_find_targets(const vl_inventory *inventory, const vl_tuning_options *tuning, bool *targets,
                          vl_error *err);

static inline bool vl_is_visual(const vl_module *module)
{
    return module->layer->part == VL_TOWER || module->layer->part == VL_MERGER;
}

/* A linear layer of a decoder block. */
static inline bool vl_is_projection(const vl_module *module)
{
    return module->linear && module->layer->part == VL_DECODER && module->layer->from_top > 0;
}
