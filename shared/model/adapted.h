/* A model as an adapter in peft's format changes it, for both programs. `adapter` may be NULL. */
#pragma once

#include "shared/model/config.h"

/* As vl_model_config_read(), with the adapter's pixel limits, score head, table size and untying. */
vl_status vl_adapted_config_read(const char *folder, const char *adapter, vl_model_config *config,
                                 vl_error *err);

/* Whose tokenizer and chat template count: the adapter's, if it has a tokenizer. */
const char *vl_text_folder(const char *folder, const char *adapter);
