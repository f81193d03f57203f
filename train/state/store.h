/* The memory behind the parameters: weights, gradients and the optimizer's state, whole or sharded. It serves
 * the acquire and release calls of parameters.h, and runs gathers and reductions beside the compute. */
#pragma once

#include "train/ranks/collectives.h"
#include "train/state/layout.h"

/* Of one rank. */
typedef struct {
    int64_t weights, gradients, optimizer;
    int64_t buffers;      /* for whole units where state is sharded, and for offloaded state on its way */
    int64_t host;         /* offloaded state and weights; not on the device */
    int64_t host_weights; /* of those */
} vl_store_bytes;

typedef struct {
    bool training;
    bool first, last; /* in its step: the first forgets the gradients, and the last completes them */
    uint64_t key;     /* of the seed, the step and the pass, for stochastic rounding */
} vl_store_pass;

/* The most that one copy to or from a file moves. */
enum { VL_CHUNK_ELEMENTS = 1 << 20, VL_CHUNK_BYTES = VL_CHUNK_ELEMENTS * sizeof(float) };

/* Offloaded state passes through the device in lanes, each with room for a master and its state. */
enum { VL_OFFLOAD_LANES = 2, VL_OFFLOAD_ARRAYS = VL_ARRAYS - VL_MASTER };

typedef struct vl_store {
    vl_parameters *parameters;
    vl_state_plan plan;
    const vl_kernels *k;
    const vl_collectives *collectives; /* NULL with one rank */
    int rank;
    void *device_memory, *host_memory;
    void *staging;         /* pinned, for one chunk on its way to the host */
    double *squares;       /* on the device, one for each vl_model_part */
    float *lanes;          /* on the device */
    int64_t lane_elements; /* of each array in a lane */
    int lane_arrays;
    struct vl_gatherer *gatherer; /* NULL at stage 0 */
    struct vl_reducer *reducer;   /* NULL with one rank, or without training */
    vl_event *fence;
    vl_store_pass pass;
    uint64_t sums; /* counts the pass's additions to gradients, so that each rounds in its own way */
} vl_store;

/* Arranges the parameters for `plan`, and tells what vl_store_create() would take. */
vl_store_bytes vl_store_measure(vl_parameters *parameters, const vl_state_plan *plan);

/* Allocates everything, as zeros. The arguments must outlive the store. */
vl_status vl_store_create(vl_parameters *parameters, const vl_state_plan *plan, int rank, const vl_kernels *k,
                          const vl_collectives *collectives, vl_store **out, vl_error *err);
void vl_store_destroy(vl_store *store); /* NULL is fine */

/* What is queued on `then` from now on waits for what has been queued on `first`. */
void vl_store_order_streams(const vl_store *store, vl_stream first, vl_stream then);

bool vl_store_is_on_host(const vl_store *store, const vl_flat *flat, vl_array array);

/* Around each pass. Passes of one kind must all acquire the same units in the same order, which lets the
 * store gather ahead and reduce early. Units may also be acquired outside any pass, in any order and in the
 * forward direction, as generation does. After the last pass of a step, the compute stream sees the
 * gradients of the owned elements, summed over passes and ranks. */
void vl_store_begin_pass(vl_store *store, vl_store_pass pass);
void vl_store_end_pass(vl_store *store);

/* After the owned weights of a unit have changed on the compute stream: hands them to the other ranks. */
void vl_store_share_weights(vl_store *store, vl_unit *unit);
