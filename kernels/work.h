/* What the operations of a rehearsal would ask of a device. A rehearsing table gathers it in a profile. */
#pragma once

#include "kernels/kernels.h"

typedef struct {
    double matmul_flops, fp8_flops;
    double attention_flops, attention_backward_flops; /* the backward pass counts as two forward ones */
    double bytes;                                     /* of the operations that memory bounds */
    double calls;
} vl_work;

/* Adds the operations since vl_profile_start() to `work`. */
void vl_profile_add_work(const vl_kernels *k, vl_work *work);
