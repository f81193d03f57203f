/* The feed for another trainer: batches as the arrays that transformers' models take. This is the interface
 * of libvltune-feed.so, which scripts/python/vltune/_client.py mirrors. One thread at a time uses a client.
 */
#pragma once

#include "shared/base/error.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct vl_client vl_client;

typedef struct {
    const char *prep_program;
    const atomic_bool *stop; /* as for a feed */
    int32_t rank, ranks;
    int32_t ranks_on_node; /* each starts a child of its own, and by default takes its share of the CPUs */
    bool evaluates;        /* on the evaluation split, in its order */
} vl_client_setup;

typedef struct {
    const char *name, *dtype; /* as in a dump, except that pixels have 8 bits and are not normalised */
    int32_t axes;
    const int64_t *shape;
    const void *values;
} vl_named_array;

typedef struct {
    vl_named_array *items;
    size_t count, capacity;
} vl_named_arrays;

/* Takes the trainer's flags, and waits until the data is indexed. What `setup` points to must outlive it.
 * It calls vl_tune_allocator(), which holds for the whole process. */
vl_status vl_client_open(int count, char *const *flags, const vl_client_setup *setup, vl_client **out,
                         vl_error *err);
void vl_client_close(vl_client *client);

/* JSON: the epoch's samples, the batch size, a name for the order, and what pads and normalises a batch. */
const char *vl_client_describe(const vl_client *client);

/* From `sample` on, the ranks take a batch each in turn. Call it before an epoch's first batch too. */
vl_status vl_client_seek(vl_client *client, int64_t epoch, int64_t sample, vl_error *err);

/* The arrays come sample by sample, and last until the next call. There are none if the batch's records were
 * skipped, or if the epoch has no sample left for this rank. */
vl_status vl_client_next(vl_client *client, vl_named_arrays *out, vl_error *err);
