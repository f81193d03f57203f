/* Starting from an adapter in peft's format: --adapter. */
#pragma once

#include "shared/model/adapted.h"
#include "shared/options/settings.h"

/* Sets the options that make a model declare exactly the adapter's tensors, and refuses flags that say
 * otherwise. Does nothing without --adapter. Call it before vl_tuning_settle(). */
vl_status vl_adapter_settle(vl_settings *settings, vl_error *err);
