/* Starting from an adapter in peft's format: --adapter. */
#pragma once

#include "shared/model/config.h"
#include "shared/options/settings.h"

/* Sets the options that make a model declare exactly the adapter's tensors, and refuses flags that say
 * otherwise. Does nothing without --adapter. Call it before vl_tuning_settle(). */
vl_status vl_adapter_settle(vl_settings *settings, vl_error *err);

/* As vl_model_config_read(), with what the adapter changed: pixel limits, a head, the size of the tables.
 * `adapter` may be NULL. */
vl_status vl_adapted_config_read(const char *folder, const char *adapter, vl_model_config *config,
                                 vl_error *err);
