/* What the recipes of LLaMA-Factory and ms-swift have in common. */
#pragma once

#include "shared/options/recipes/recipe.h"

/* Both tools start NPROC_PER_NODE x NNODES ranks themselves. This keeps the batch that those would have,
 * however many ranks run here. `least_batch` counts where no accumulation is given, and may be 0. */
vl_status vl_framework_batch(vl_settings *settings, int64_t least_batch, vl_error *err);

/* Takes a --deepspeed that is no file, but one of the tool's own names for a ZeRO stage: `before`, the
 * stage, perhaps "_offload", and `after`. */
vl_status vl_framework_sharding(vl_settings *settings, const char *before, const char *after, vl_error *err);

/* Turns LoRA on, with targets that reach the whole model but for the modules whose names hold a word of
 * `excluded`, which it frees. */
vl_status vl_framework_adapters(vl_settings *settings, vl_strings *excluded, vl_error *err);

/* The tool's mean cross-entropy of the chosen answers joins the preference losses, if its weight is not 0. */
vl_status vl_framework_add_sft_loss(vl_settings *settings, const vl_assignments *written,
                                    const char *weight_key, vl_error *err);
