/* Data sets on the Hugging Face hub. */
#pragma once

#include "shared/data/pack.h"

#define VL_HUB_SCHEME "hf://"

/* As vl_pattern_expand(), for hf://datasets/OWNER/NAME[@REVISION][/PATTERN]. Fetches the files into the hub's
 * cache, and with those that can only name their media, the media below them. */
vl_status vl_hub_data_paths(const char *address, vl_split split, vl_strings *paths, size_t *left_out,
                            vl_error *err);
