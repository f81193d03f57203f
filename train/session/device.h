/* Opens the rank's device in a thread, since CUDA takes a second or more to start. */
#pragma once

#include "kernels/kernels.h"
#include "shared/options/settings.h"
#include "train/ranks/launch.h"

typedef struct vl_device_opening vl_device_opening;

/* The arguments must stay until the opening is finished, which frees it. */
vl_device_opening *vl_device_start(const vl_settings *settings, const vl_launch *launch);
vl_status vl_device_finish(vl_device_opening *opening, vl_kernels **out, vl_error *err);

/* What the plan may take of the device's memory, before --memory_limit_gib. */
int64_t vl_device_budget(const vl_kernels *k, const vl_launch *launch);
/* This rank's share of the host's free memory. */
int64_t vl_host_free_bytes(const vl_kernels *k, const vl_launch *launch);
