/* The planner: which records make the pack at an address. A pure function, safe from any thread. */
#pragma once

#include "prep/index/index.h"

enum { VL_MAX_STEP_SAMPLES = 1 << 15 };

/* Fills `pack` with its pass count and entries. Of each entry's sample only `record` is set: the caller
 * prepares the rest, and zeroes the weight and share of a sample that comes back with a fault.
 *
 * Any address is safe. One that makes no sense, or whose limits a sample of the step exceeds, gives
 * VL_USAGE. A pass beyond the step's last gives an empty pack, so that a trainer may ask ahead. */
vl_status vl_plan(const vl_index *index, const vl_address *address, vl_pack *pack, vl_error *err);

/* For an entry whose sample has been prepared. One with boxes that move may have fewer labels than the index
 * counts, and its weight or share then follows, so that the step's loss stays a mean. */
void vl_entry_reweigh(const vl_index *index, const vl_address *address, vl_pack_entry *entry);
