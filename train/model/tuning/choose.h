/* Applies the tuning options to a declared model: what trains, what gets an adapter, what is quantised. */
#pragma once

#include "shared/options/groups/tuning.h"
#include "train/model/run/inventory.h"

/* Also tells each layer whether a gradient passes through it. Refuses a name that matches no module. */
vl_status vl_choose_trained(vl_inventory *inventory, const vl_tuning_options *tuning, bool has_added_tokens,
                            vl_error *err);
/* The same adapters, and nothing trained. What the options would train of a frozen decoder, such as an
 * adapter's modules_to_save, stays unquantised, as it was in training. */
vl_status vl_choose_frozen(vl_inventory *inventory, const vl_tuning_options *tuning, vl_error *err);
