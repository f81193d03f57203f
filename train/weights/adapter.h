/* Starting from an adapter in peft's format: --adapter. */
#pragma once

#include "shared/model/adapted.h"
#include "shared/options/settings.h"

/* Sets the options that make a model declare exactly the adapter's tensors, and refuses flags that say
 * otherwise. Does nothing without --adapter. Call it before vl_tuning_settle(). For a `frozen` model, every
 * weight that the adapter holds in full joins --modules_to_save, and so stays unquantised. */
vl_status vl_adapter_settle(vl_settings *settings, bool frozen, vl_error *err);
