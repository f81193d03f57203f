/* The table of operations on device memory across ranks: NCCL for GPUs, and sockets for the CPU. They queue
 * on VL_COLLECTIVE_STREAM; order them against other streams with events. The CPU's have finished on return.
 * Every rank makes the same calls, with the same counts, in the same order. They report no error: a failure
 * ends the run as ranks.h says, so a host_wait behind one cannot hang. */
#pragma once

#include "kernels/kernels.h"
#include "train/ranks/ranks.h"

typedef struct vl_collectives vl_collectives;

/* Sums take VL_F32 or VL_BF16. `count` and `bytes` are those of one rank's shard; `whole` holds a shard for
 * each rank, and `shard` may be this rank's place in it. */
struct vl_collectives {
    char name[64]; /* "NCCL 2.28.9" */
    void *state;
    void (*destroy)(vl_collectives *c); /* before the kernels and the ranks */

    void (*all_reduce)(const vl_collectives *c, void *values, vl_dtype dtype, int64_t count);
    void (*reduce_scatter)(const vl_collectives *c, void *shard, const void *whole, vl_dtype dtype,
                           int64_t count);
    void (*all_gather)(const vl_collectives *c, void *whole, const void *shard, int64_t bytes);
};

/* All ranks call it together; one rank alone gets NULL. NCCL takes device memory of its own here, so ask for
 * free_bytes afterwards. */
vl_status vl_collectives_open(vl_ranks *ranks, const vl_kernels *kernels, vl_collectives **out,
                              vl_error *err);

/* The table of collectives over NCCL 2.14 or newer. The library is loaded here, so one GPU needs none. */

/* Changes the environment, so it must come before any thread is started. */
void vl_nccl_set_defaults(void);

vl_status vl_nccl_open(vl_ranks *ranks, const vl_kernels *kernels, vl_collectives **out, vl_error *err);
