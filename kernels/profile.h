/* A table that passes every operation on to another, times it, and marks it for NVIDIA's profilers. */
#pragma once

#include "kernels/kernels.h"
#include "shared/base/memory.h"

/* Takes `inner` over: destroying the result destroys both. */
vl_kernels *vl_profile_kernels(vl_kernels *inner);

/* Waits for the operations queued since the last report, and appends their time by operation and shape, with
 * TFLOP/s or GB/s. With a NULL `out`, only forgets them. Call it after every step. */
vl_status vl_profile_report(const vl_kernels *profiled, vl_buffer *out, vl_error *err);
