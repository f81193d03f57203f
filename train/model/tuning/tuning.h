/* The tuning options, and what they make of a declared model: what trains, what gets an adapter, what is
 * quantised. */
#pragma once

#include "shared/options/settings.h"
#include "train/model/run/inventory.h"

/* Fills in the options that others imply, and refuses those that contradict each other. */
vl_status vl_tuning_settle(vl_settings *settings, vl_error *err);

/* Also tells each layer whether a gradient passes through it. Refuses a name that matches no module. */
vl_status vl_choose_trained(vl_inventory *inventory, const vl_tuning_options *tuning, bool has_added_tokens,
                            vl_error *err);
/* The same adapters, and nothing trained. What the options would train of a frozen decoder, such as an
 * adapter's modules_to_save, stays unquantised, as it was in training. */
vl_status vl_choose_frozen(vl_inventory *inventory, const vl_tuning_options *tuning, vl_error *err);
