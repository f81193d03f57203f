/* Which modules the options name. */
#pragma once

#include "shared/options/groups/tuning.h"
#include "train/model/run/inventory.h"

/* Sets `matches`, one for each module, as peft does: a plain name is the end of a module's, in whole words,
 * and anything else is a regular expression for all of it. An expression in which peft would find nothing is
 * tried on the ends too. `flag` is for the message. */
vl_status vl_match_modules(const vl_inventory *inventory, const char *flag, const char *pattern,
                           bool *matches, vl_error *err);

/* Sets `targets`, which start false, for each module that gets an adapter. */
vl_status vl_find_targets(const vl_inventory *inventory, const vl_tuning_options *tuning, bool *targets,
                          vl_error *err);

static inline bool vl_is_visual(const vl_module *module)
{
    return module->layer->part == VL_TOWER || module->layer->part == VL_MERGER;
}

/* A linear layer of a decoder block, or its experts. */
static inline bool vl_is_projection(const vl_module *module)
{
    return (module->linear || module->stack) && module->layer->part == VL_DECODER &&
           module->layer->from_top > 0;
}
