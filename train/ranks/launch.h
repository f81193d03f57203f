/* This process's place in the run, from the launcher's environment: torchrun, else mpirun, else an srun step.
 */
#pragma once

#include "shared/base/error.h"

#include <sched.h>
#include <stdint.h>

/* What a rank shares with the others on its node, which the ranks find out for themselves: not every launcher
 * says it, and none says how it has bound them. */

/* What one rank tells the others. Ranks with the same `node` can reach the same abstract socket. */
typedef struct {
    struct {
        char host[72], boot[40];
        uint64_t network, user;
    } node;
    cpu_set_t cpus;
    uint64_t gpus; /* a hash of which it may use */
} vl_rank_place;

/* The counts include this rank. */
typedef struct {
    int ranks, first_rank;
    cpu_set_t cpus;             /* of all its ranks */
    int cpu_sharers;            /* the ranks that may run on one of this rank's CPUs */
    int gpu_sharers, gpu_place; /* those that see the same GPUs, and this rank's place among them */
} vl_node;

vl_rank_place vl_rank_place_find(void);
vl_node vl_node_of(int rank, const vl_rank_place *all, int count);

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
