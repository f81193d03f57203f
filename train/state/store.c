#include "train/state/store.h"

#include "kernels/operations/add.h"
#include "shared/base/log.h"
#include "shared/base/random.h"
#include "train/state/sharding.h"

#include <stdlib.h>
#include <string.h>

enum { SQUARES_BYTES = 256, ARRAY_ALIGNMENT = 256, MOST_LANE_ELEMENTS = 1 << 23 };

static bool is_on_host(const vl_state_plan *plan, const vl_flat *flat, vl_array array)
{
    return (array == VL_WEIGHTS ? flat->on_host : plan->offload && array >= VL_MASTER) &&
           vl_layout_is_separate(flat, array);
}

bool vl_store_is_on_host(const vl_store *store, const vl_flat *flat, vl_array array)
{
    return is_on_host(&store->plan, flat, array);
}

static int64_t own_bytes(const vl_flat *flat, vl_array array)
{
    const vl_holding *holding = &flat->arrays[array];
    int64_t entries =
        vl_layout_is_separate(flat, array) ? vl_holding_entries(holding, holding->held).count : 0;
    return vl_round_up(entries * (int64_t)vl_dtype_size(holding->dtype), ARRAY_ALIGNMENT);
}

static int64_t lane_elements(const vl_parameters *parameters, const vl_state_plan *plan)
{
    int64_t most = 0;
    for (size_t u = 0; plan->offload && u < parameters->units.count; u++)
        for (vl_flat_kind kind = VL_LARGE_FLAT; kind < VL_FLAT_KINDS; kind++)
            most = VL_MAX(most, parameters->units.items[u]->flats[kind].owned.count);
    return VL_MIN(most, MOST_LANE_ELEMENTS);
}

static int lane_arrays(const vl_state_plan *plan)
{
    int count = 1; /* the master */
    for (int i = 0; plan->optimizer && i < VL_MAX_STATE_ARRAYS; i++)
        count += plan->optimizer->arrays[i] || plan->optimizer->coded[i].name;
    return count;
}

static int64_t lanes_bytes(const vl_parameters *parameters, const vl_state_plan *plan)
{
    return lane_elements(parameters, plan) * VL_OFFLOAD_LANES * lane_arrays(plan) * (int64_t)sizeof(float);
}

static vl_store_bytes count_bytes(const vl_parameters *parameters, const vl_state_plan *plan)
{
    vl_store_bytes bytes = {0};
    for (size_t u = 0; u < parameters->units.count; u++) {
        for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++) {
            const vl_flat *flat = &parameters->units.items[u]->flats[kind];
            *(flat->on_host ? &bytes.host_weights : &bytes.weights) += own_bytes(flat, VL_WEIGHTS);
            bytes.gradients += own_bytes(flat, VL_GRADIENT);
            for (vl_array array = VL_MASTER; array < VL_ARRAYS; array++)
                *(is_on_host(plan, flat, array) ? &bytes.host : &bytes.optimizer) += own_bytes(flat, array);
        }
    }
    bytes.host += bytes.host_weights;
    bytes.buffers = SQUARES_BYTES + lanes_bytes(parameters, plan) + vl_gatherer_bytes(parameters, plan) +
                    vl_reducer_bytes(parameters, plan);
    return bytes;
}

vl_store_bytes vl_store_measure(vl_parameters *parameters, const vl_state_plan *plan)
{
    vl_layout_arrange(parameters, plan, 0);
    return count_bytes(parameters, plan);
}

static void *take(char **memory, int64_t bytes)
{
    void *taken = *memory;
    *memory += bytes;
    return taken;
}

static void give_addresses(const vl_store *store, vl_flat *flat, char **device, char **host)
{
    if (!flat->elements)
        return;
    for (vl_array array = 0; array < VL_ARRAYS; array++)
        if (vl_layout_is_separate(flat, array))
            flat->arrays[array].data =
                take(vl_store_is_on_host(store, flat, array) ? host : device, own_bytes(flat, array));
    if (vl_flat_trained(flat) && !vl_layout_is_separate(flat, VL_MASTER))
        flat->arrays[VL_MASTER].data = vl_holding_view(&flat->arrays[VL_WEIGHTS], flat->owned).data;
    flat->weights = store->plan.stage < 3 ? flat->arrays[VL_WEIGHTS].data : NULL;
    flat->gradient = store->plan.stage < 2 ? flat->arrays[VL_GRADIENT].data : NULL;
}

static void divide_memory(vl_store *store)
{
    const vl_parameters *parameters = store->parameters;
    const vl_state_plan *plan = &store->plan;
    char *device = store->device_memory, *host = store->host_memory;
    for (size_t u = 0; u < parameters->units.count; u++)
        for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++)
            give_addresses(store, &parameters->units.items[u]->flats[kind], &device, &host);
    store->squares = take(&device, SQUARES_BYTES);
    store->lane_elements = lane_elements(parameters, plan);
    store->lane_arrays = lane_arrays(plan);
    store->lanes = take(&device, lanes_bytes(parameters, plan));
    if (plan->stage >= 1)
        store->gatherer = vl_gatherer_create(store, take(&device, vl_gatherer_bytes(parameters, plan)));
    if (plan->ranks > 1 && plan->optimizer)
        store->reducer = vl_reducer_create(store, take(&device, vl_reducer_bytes(parameters, plan)));
}

static vl_status allocate_zeros(vl_store *store, vl_error *err)
{
    const vl_kernels *k = store->k;
    vl_store_bytes bytes = count_bytes(store->parameters, &store->plan);
    int64_t device_bytes = bytes.weights + bytes.gradients + bytes.optimizer + bytes.buffers;
    VL_TRY(k->allocate(k, VL_DEVICE_MEMORY, device_bytes, &store->device_memory, err));
    vl_op_zero(k, vl_matrix(store->device_memory, VL_F32, 1, device_bytes / (int64_t)sizeof(float)));
    VL_TRY(k->allocate(k, VL_PINNED_MEMORY, VL_CHUNK_BYTES, &store->staging, err));
    if (!bytes.host)
        return VL_OK;
    if (k->allocate(k, VL_PINNED_MEMORY, bytes.host, &store->host_memory, err) != VL_OK)
        return vl_error_locate(err, "%s needs %s of host memory",
                               store->plan.offload ? "--offload_optimizer" : "--offload_embedding",
                               vl_size(bytes.host).text);
    memset(store->host_memory, 0, (size_t)bytes.host);
    return VL_OK;
}

vl_status vl_store_create(vl_parameters *parameters, const vl_state_plan *plan, int rank, const vl_kernels *k,
                          const vl_collectives *collectives, vl_store **out, vl_error *err)
{
    VL_ASSERT(plan->ranks > 1 || plan->stage == 0);
    vl_layout_arrange(parameters, plan, rank);
    vl_store *store = vl_allocate(1, sizeof *store);
    *store =
        (vl_store){.parameters = parameters, .plan = *plan, .k = k, .collectives = collectives, .rank = rank};
    store->fence = k->event_create(k);
    vl_status status = allocate_zeros(store, err);
    if (status != VL_OK) {
        vl_store_destroy(store);
        return status;
    }
    divide_memory(store);
    parameters->store = store;
    *out = store;
    return VL_OK;
}

void vl_store_destroy(vl_store *store)
{
    if (!store)
        return;
    vl_gatherer_destroy(store->gatherer);
    vl_reducer_destroy(store->reducer);
    if (store->device_memory)
        store->k->release(store->k, VL_DEVICE_MEMORY, store->device_memory);
    if (store->staging)
        store->k->release(store->k, VL_PINNED_MEMORY, store->staging);
    if (store->host_memory)
        store->k->release(store->k, VL_PINNED_MEMORY, store->host_memory);
    store->k->event_destroy(store->k, store->fence);
    store->parameters->store = NULL;
    free(store);
}

void vl_store_order_streams(const vl_store *store, vl_stream first, vl_stream then)
{
    store->k->event_record(store->k, store->fence, first);
    store->k->stream_wait(store->k, then, store->fence);
}

void vl_store_begin_pass(vl_store *store, vl_store_pass pass)
{
    VL_ASSERT(store->plan.optimizer || !pass.training);
    store->pass = pass;
    store->sums = 0;
    for (size_t u = 0; pass.training && pass.first && u < store->parameters->units.count; u++)
        vl_unit_forget_gradients(store->parameters->units.items[u]);
    if (store->gatherer)
        vl_gatherer_begin_pass(store->gatherer);
    if (store->reducer && pass.training)
        vl_reducer_begin_pass(store->reducer);
}

void vl_store_end_pass(vl_store *store)
{
    if (store->gatherer)
        vl_gatherer_end_pass(store->gatherer);
    if (store->pass.training && store->reducer)
        vl_reducer_end_pass(store->reducer);
    else if (store->pass.training && store->pass.last)
        for (size_t u = 0; u < store->parameters->units.count; u++)
            vl_unit_complete_gradients(store->k, store->parameters->units.items[u]);
    store->pass.training = false;
}

void vl_store_share_weights(vl_store *store, vl_unit *unit)
{
    if (store->gatherer && vl_unit_trained(unit))
        vl_gatherer_share(store->gatherer, unit);
}

void vl_unit_acquire(vl_unit *unit, vl_direction direction)
{
    vl_store *store = unit->owner->store;
    if (unit->holds++ == 0 && store->gatherer)
        vl_gatherer_acquire(store->gatherer, unit);
    if (direction == VL_BACKWARD && !unit->backward && vl_unit_trained(unit)) {
        VL_ASSERT(store->pass.training);
        unit->backward = true;
        if (store->reducer)
            vl_reducer_acquire(store->reducer, unit);
    }
}

void vl_unit_release(vl_unit *unit)
{
    vl_store *store = unit->owner->store;
    VL_ASSERT(unit->holds > 0);
    if (--unit->holds > 0)
        return;
    if (store->gatherer)
        vl_gatherer_release(store->gatherer);
    if (unit->backward && store->reducer)
        vl_reducer_release(store->reducer, unit);
    unit->backward = false;
}

vl_tensor vl_weights(const vl_parameter *parameter)
{
    VL_ASSERT(parameter->placement->unit->holds > 0 && !parameter->quantised);
    return vl_whole_view(parameter, VL_WEIGHTS);
}

vl_quantised vl_quantised_weights(const vl_parameter *parameter, int piece)
{
    VL_ASSERT(parameter->placement->unit->holds > 0 && parameter->quantised);
    vl_quantised matrix = vl_quantised_form(parameter, piece);
    matrix.data = (char *)parameter->placement->flat->weights + vl_quantised_interval(parameter, piece).first;
    return matrix;
}

vl_accumulator vl_gradient(const vl_parameter *parameter)
{
    struct vl_placement *placement = parameter->placement;
    if (!vl_flat_trained(placement->flat))
        return (vl_accumulator){0};
    VL_ASSERT(placement->unit->backward);
    vl_store *store = placement->unit->owner->store;
    vl_accumulator gradient = {vl_whole_view(parameter, VL_GRADIENT), .empty = !placement->has_gradient};
    if (gradient.tensor.dtype == VL_BF16)
        gradient.rounding_key = vl_random(store->pass.key, store->sums++);
    placement->has_gradient = true;
    return gradient;
}
