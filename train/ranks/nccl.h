/* The table of collectives over NCCL 2.14 or newer. The library is loaded here, so one GPU needs none. */
#pragma once

#include "train/ranks/collectives.h"

/* Changes the environment, so it must come before any thread is started. */
void vl_nccl_set_defaults(void);

vl_status vl_nccl_open(vl_ranks *ranks, const vl_kernels *kernels, vl_collectives **out, vl_error *err);
