/* How to use a finished run's model as it was trained. */
#pragma once

#include "train/weights/export.h"

/* Prints the `vllm serve` line that matches the training, after the merge that an adapter may need first. */
void vl_report_serving(const vl_settings *settings, const vl_export *export);
