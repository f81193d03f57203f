/* What surrounds every operation: counting its FLOPs, skipping it in a rehearsal, and timing it. */
#pragma once

#include "kernels/kernels.h"
#include "shared/base/memory.h"

/* An operation's entry point runs it between these, unless the first returns false. Its cost is `flops` if
 * arithmetic bounds it, and `bytes` if memory does. Calls with one label share a line of the profile. */
bool vl_begin(const vl_kernels *k, double flops, double bytes, const char *label_format, ...) VL_PRINTF(4);
void vl_end(const vl_kernels *k);

/* For one pass over x, labelled with its width. A flat range's length is left out, as rows are. */
static inline bool vl_begin_pass(const vl_kernels *k, const char *name, vl_tensor x, double bytes)
{
    return x.rows == 1 ? vl_begin(k, 0, bytes, "%s", name)
                       : vl_begin(k, 0, bytes, "%s %d", name, (int)x.columns);
}

/* Times the table's operations from now on, and marks them for NVIDIA's profilers. Stop before the table is
 * destroyed; that does nothing without a start. */
void vl_profile_start(vl_kernels *k);
void vl_profile_stop(vl_kernels *k);

/* Waits for the operations queued since the last report, and appends their time by operation and shape, with
 * TFLOP/s or GB/s. With a NULL `out`, only forgets them. Call it after every step. */
vl_status vl_profile_report(const vl_kernels *k, vl_buffer *out, vl_error *err);
