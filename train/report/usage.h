/* How much memory a run really takes, to set beside its plan. */
#pragma once

#include "kernels/kernels.h"

/* A table that counts the device memory taken through it. Takes `inner` over. */
vl_kernels *vl_counting_kernels(vl_kernels *inner);

typedef struct {
    int64_t allocated; /* the most device memory at any time, with a GPU's workspace */
    /* On a GPU, also what the driver has taken since the start; on the CPU, the whole process's. */
    int64_t peak;
    bool shared; /* another process took or freed memory on the card, so `peak` is only `allocated` */
} vl_memory_usage;

/* `free_at_start` is what the table's free_bytes() gave before anything was allocated. */
vl_memory_usage vl_measure_usage(const vl_kernels *counting, int64_t free_at_start);
