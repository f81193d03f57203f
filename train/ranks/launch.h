/* This process's place in the run, from the launcher's environment: torchrun, else mpirun, else an srun step.
 */
#pragma once

#include "shared/base/error.h"
#include "train/ranks/node.h"

typedef struct {
    const char *launcher; /* "torchrun", "mpirun", "srun", or NULL for a process on its own */
    int rank, size;
    int local_rank;    /* on its node */
    int local_size;    /* if the launcher does not say, 0 until the ranks have met */
    char address[256]; /* of rank 0's node; empty if the launcher does not say */
    char job[256];     /* the same for all ranks of this launch, and unlike that of others */
    vl_node node;      /* zero until the ranks have met */
} vl_launch;

/* Refuses an environment that names a size but leaves the rank or the local rank open. */
vl_status vl_launch_read(vl_launch *launch, vl_error *err);

/* From now on, ends this process if the torchrun or mpirun that started it dies, since nothing else would. */
void vl_launch_follow(const vl_launch *launch);

/* Which of the visible GPUs this rank takes. Warns if some go unused, and refuses if there are too few. */
vl_status vl_launch_pick_gpu(const vl_launch *launch, int visible, int *gpu, vl_error *err);
