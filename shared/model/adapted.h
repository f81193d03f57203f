/* A model as an adapter in peft's format changes it, for both programs. `adapter` may be NULL. */
#pragma once

#include "shared/model/config.h"
#include "shared/options/settings.h"

/* If --adapter is given without a model, takes the one that the adapter names, and says so. */
vl_status vl_adapter_find_base(vl_settings *settings, vl_error *err);

/* As vl_model_config_read(), with the adapter's pixel limits, score head, table size and untying. */
vl_status vl_adapted_config_read(const char *folder, const char *adapter, vl_model_config *config,
                                 vl_error *err);

/* Whose tokenizer counts: the adapter's, if it has a tokenizer. */
const char *vl_text_folder(const char *folder, const char *adapter);
/* Whose chat template counts. A processor's goes before a tokenizer's, which may know nothing of pictures,
 * and among equals the adapter's goes first. */
const char *vl_template_folder(const char *folder, const char *adapter);
bool vl_has_template_file(const char *folder); /* a file of its own */
