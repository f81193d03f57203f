/* Models by their name on the Hugging Face hub, kept in the cache that huggingface_hub keeps. */
#pragma once

#include "shared/model/folder.h"

bool vl_is_hub_name(const char *name); /* "owner/model" */

/* A revision that the cache knows stays at its commit, and is completed from there; one that is complete
 * needs no network. Follows HF_HUB_CACHE, HF_HOME, HF_HUB_OFFLINE, HF_ENDPOINT and HF_TOKEN. */
vl_status vl_hub_fetch(const vl_model_options *options, vl_model_files files, char **folder, vl_error *err);
