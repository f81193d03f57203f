/* What a rank shares with the others on its node, which the ranks find out for themselves: not every launcher
 * says it, and none says how it has bound them. */
#pragma once

#include <sched.h>
#include <stdint.h>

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
