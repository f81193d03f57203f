/* A pass that computes nothing. It measures the arena and counts FLOPs with the code that really runs. */
#pragma once

#include "train/model/run/run.h"

typedef struct {
    vl_kernels k;
    vl_runner run;
    bool has_spans; /* attention's FLOPs are counted only if the batch was filled */
    double flops;
} vl_rehearsal;

/* Gives `rehearsal->run` its kernels and an arena without memory. The rehearsal must not move afterwards. */
void vl_rehearsal_start(vl_rehearsal *rehearsal, vl_dtype dtype);
