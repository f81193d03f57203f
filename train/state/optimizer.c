#include "train/state/optimizer.h"

#include "kernels/operations/add.h"
#include "kernels/operations/optimizer.h"
#include "shared/base/random.h"

#include <stdlib.h>
#include <string.h>

struct vl_optimizer {
    vl_store *store;
    double *squares; /* pinned */
    vl_event *measured;
    vl_event *lane_free[VL_OFFLOAD_LANES];
    int next_lane;
};

vl_status vl_optimizer_create(vl_store *store, vl_optimizer **out, vl_error *err)
{
    const vl_kernels *k = store->k;
    void *squares = NULL;
    VL_TRY(k->allocate(k, VL_PINNED_MEMORY, VL_PARTS * sizeof(double), &squares, err));
    vl_optimizer *optimizer = vl_allocate(1, sizeof *optimizer);
    *optimizer = (vl_optimizer){store, squares, k->event_create(k)};
    for (int lane = 0; lane < VL_OFFLOAD_LANES; lane++)
        optimizer->lane_free[lane] = k->event_create(k);
    *out = optimizer;
    return VL_OK;
}

void vl_optimizer_destroy(vl_optimizer *optimizer)
{
    if (!optimizer)
        return;
    const vl_kernels *k = optimizer->store->k;
    for (int lane = 0; lane < VL_OFFLOAD_LANES; lane++)
        k->event_destroy(k, optimizer->lane_free[lane]);
    k->event_destroy(k, optimizer->measured);
    k->release(k, VL_PINNED_MEMORY, optimizer->squares);
    free(optimizer);
}

static void measure_flat(const vl_store *store, const vl_flat *flat)
{
    for (size_t i = 0; i < flat->ranges.count; i++) {
        const vl_range *range = &flat->ranges.items[i];
        vl_interval elements = vl_intersect(range->elements, flat->shard);
        if (elements.count)
            vl_op_sum_squares(store->k, store->squares + range->part,
                              vl_holding_view(&flat->arrays[VL_GRADIENT], elements));
    }
}

vl_status vl_optimizer_measure(vl_optimizer *optimizer, double squares[VL_PARTS], vl_error *err)
{
    const vl_store *store = optimizer->store;
    const vl_kernels *k = store->k;
    const int64_t bytes = VL_PARTS * sizeof(double);
    vl_op_zero(k, vl_matrix(store->squares, VL_F32, 1, bytes / (int64_t)sizeof(float)));
    for (size_t u = 0; u < store->parameters->units.count; u++)
        for (vl_flat_kind kind = VL_LARGE_FLAT; kind < VL_FLAT_KINDS; kind++)
            measure_flat(store, &store->parameters->units.items[u]->flats[kind]);
    k->copy(k, VL_COMPUTE_STREAM, optimizer->squares, store->squares, bytes);
    k->event_record(k, optimizer->measured, VL_COMPUTE_STREAM);
    VL_TRY(k->host_wait(k, optimizer->measured, err));
    memcpy(squares, optimizer->squares, bytes);
    return VL_OK;
}

static double rate_of(const vl_update *update, const vl_range *range)
{
    if (range->rate == VL_EMBEDDING_RATE)
        return update->embedding_rate;
    return update->learning_rates[range->part] * (range->rate == VL_RAISED_RATE ? update->raised_ratio : 1);
}

static vl_range_update describe(const vl_update *update, const vl_flat *flat, const vl_range *range,
                                vl_interval elements)
{
    vl_range_update part = {
        .master = vl_holding_view(&flat->arrays[VL_MASTER], elements),
        .gradient = vl_holding_view(&flat->arrays[VL_GRADIENT], elements),
        .learning_rate = rate_of(update, range),
        .weight_decay = range->decays ? update->options->weight_decay : 0,
        .number = update->numbers[range->part],
        .gradient_scale = (float)update->gradient_scale,
        .rounding_key = vl_random(update->key, flat->key),
        .first_element = elements.first,
    };
    for (int i = 0; i < VL_MAX_STATE_ARRAYS && flat->arrays[VL_STATE + i].data; i++)
        part.state[i] = vl_holding_view(&flat->arrays[VL_STATE + i], elements);
    if (vl_layout_is_separate(flat, VL_MASTER))
        part.weights = vl_holding_view(&flat->arrays[VL_WEIGHTS], elements);
    return part;
}

/* The state goes up, is updated on the device, and goes down again while the other lane's comes up. */
static void update_in_lane(vl_optimizer *optimizer, const vl_training_options *options, const vl_flat *flat,
                           vl_range_update part)
{
    const vl_store *store = optimizer->store;
    const vl_kernels *k = store->k;
    int lane = optimizer->next_lane;
    optimizer->next_lane = (lane + 1) % VL_OFFLOAD_LANES;
    float *places = store->lanes + store->lane_elements * lane * store->lane_arrays;
    void *homes[VL_OFFLOAD_ARRAYS] = {0};
    int64_t bytes[VL_OFFLOAD_ARRAYS] = {0};

    k->stream_wait(k, VL_UPLOAD_STREAM, optimizer->lane_free[lane]);
    for (int i = 0; i < VL_OFFLOAD_ARRAYS; i++) {
        if (!vl_store_is_on_host(store, flat, VL_MASTER + i))
            continue;
        vl_tensor *array = i ? &part.state[i - 1] : &part.master;
        homes[i] = array->data;
        bytes[i] = (int64_t)vl_bytes_of(*array);
        array->data = places + i * store->lane_elements;
        k->copy(k, VL_UPLOAD_STREAM, array->data, homes[i], bytes[i]);
    }
    vl_store_order_streams(optimizer->store, VL_UPLOAD_STREAM, VL_COMPUTE_STREAM);
    store->plan.optimizer->update(k, options, &part);
    vl_store_order_streams(optimizer->store, VL_COMPUTE_STREAM, VL_DOWNLOAD_STREAM);
    for (int i = 0; i < VL_OFFLOAD_ARRAYS; i++)
        if (homes[i])
            k->copy(k, VL_DOWNLOAD_STREAM, homes[i], places + i * store->lane_elements, bytes[i]);
    k->event_record(k, optimizer->lane_free[lane], VL_DOWNLOAD_STREAM);
}

static void update_range(vl_optimizer *optimizer, const vl_update *update, const vl_flat *flat,
                         const vl_range *range)
{
    const vl_store *store = optimizer->store;
    if (!update->numbers[range->part])
        return;
    vl_interval owned = vl_intersect(range->elements, flat->owned);
    int64_t most = store->plan.offload ? store->lane_elements : owned.count;
    for (int64_t done = 0; done < owned.count; done += most) {
        vl_interval elements = {owned.first + done, VL_MIN(most, owned.count - done)};
        vl_range_update part = describe(update, flat, range, elements);
        if (store->plan.offload)
            update_in_lane(optimizer, update->options, flat, part);
        else
            store->plan.optimizer->update(store->k, update->options, &part);
    }
}

void vl_optimizer_update(vl_optimizer *optimizer, const vl_update *update)
{
    vl_store *store = optimizer->store;
    if (store->plan.offload) /* the last update's state must be home before it is read again */
        vl_store_order_streams(optimizer->store, VL_DOWNLOAD_STREAM, VL_UPLOAD_STREAM);
    for (size_t u = 0; u < store->parameters->units.count; u++) {
        vl_unit *unit = store->parameters->units.items[u];
        for (vl_flat_kind kind = VL_LARGE_FLAT; kind < VL_FLAT_KINDS; kind++)
            for (size_t i = 0; i < unit->flats[kind].ranges.count; i++)
                update_range(optimizer, update, &unit->flats[kind], &unit->flats[kind].ranges.items[i]);
        vl_store_share_weights(store, unit);
    }
}
