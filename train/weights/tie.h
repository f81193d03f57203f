/* Whether the head is the embedding, where config.json leaves that to the weights' files. */
#pragma once

#include "shared/model/config.h"
#include "shared/model/safetensors.h"

/* A folder that is tied only in text_config, and stores a head all the same, is untied where transformers
 * would use that head. Call it before the model is declared. A folder without weights stays as it is. */
vl_status vl_tie_settle(const char *folder, vl_model_config *config, vl_error *err);

/* Whether a stored head only repeats the stored embedding. */
vl_status vl_head_repeats_table(const vl_stored_tensor *head, const vl_stored_tensor *table, bool *repeats,
                                vl_error *err);
