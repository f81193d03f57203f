/* What a feed needs from the program that it runs in. */
#pragma once

#include "shared/base/memory.h"

#include <sched.h>
#include <stdatomic.h>

/* Ranks whose feeds open together, compare their data, and share one child on each node. */
typedef struct {
    int rank, size;
    int first_on_node;
    cpu_set_t cpus; /* of all ranks on this node */
    void *context;
    /* Appends every rank's bytes to `all`, in rank order. */
    void (*concatenate)(void *context, vl_buffer *all, const void *mine, size_t size);
    /* Makes any rank's failure everyone's. */
    vl_status (*agree)(void *context, vl_status status, vl_error *err);
} vl_feed_ranks;

/* Each field may be zero. What it points to must outlive the feed. */
typedef struct {
    vl_feed_ranks ranks;      /* zero for a feed on its own */
    const char *prep_program; /* by default the vltune-prep beside this program */
    const atomic_bool *stop;
} vl_feed_setup;
