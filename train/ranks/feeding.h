/* The ranks of a run, as their feeds know them. */
#pragma once

#include "shared/feed/feed.h"
#include "train/ranks/ranks.h"

/* All ranks together: vl_feed_open(), with a warning if the launcher leaves the child too few CPUs. */
vl_status vl_ranks_open_feed(vl_ranks *ranks, const vl_settings *settings, const atomic_bool *stop,
                             vl_feed **out, vl_error *err);
