#include "train/state/sharding.h"

#include <stdlib.h>

enum { SLOTS = 2 };

typedef struct {
    char *memory;
    vl_unit *unit; /* whose current weights it has, or is getting */
} weight_slot;

typedef VL_LIST(vl_unit *) unit_order;

struct vl_gatherer {
    const vl_store *store;
    vl_event **gathered; /* for each unit */
    weight_slot slots[SLOTS];
    int last_slot;
    unit_order orders[2]; /* of the latest forward-only pass, and of the latest training pass */
    unit_order *order;    /* the one that this pass follows and corrects; NULL between passes */
    size_t place;
};

int64_t vl_gatherer_bytes(const vl_parameters *parameters, const vl_state_plan *plan)
{
    return plan->stage >= 3 ? SLOTS * vl_largest_unit_bytes(parameters, VL_WEIGHTS) : 0;
}

vl_gatherer *vl_gatherer_create(const vl_store *store, void *memory)
{
    const vl_kernels *k = store->k;
    vl_gatherer *gatherer = vl_allocate(1, sizeof *gatherer);
    gatherer->store = store;
    gatherer->gathered = vl_allocate(store->parameters->units.count, sizeof *gatherer->gathered);
    for (size_t u = 0; u < store->parameters->units.count; u++)
        gatherer->gathered[u] = k->event_create(k);
    int64_t slot_bytes = vl_gatherer_bytes(store->parameters, &store->plan) / SLOTS;
    for (int i = 0; i < SLOTS; i++)
        gatherer->slots[i].memory = (char *)memory + i * slot_bytes;
    return gatherer;
}

void vl_gatherer_destroy(vl_gatherer *gatherer)
{
    if (!gatherer)
        return;
    const vl_kernels *k = gatherer->store->k;
    for (size_t u = 0; u < gatherer->store->parameters->units.count; u++)
        k->event_destroy(k, gatherer->gathered[u]);
    for (size_t i = 0; i < VL_COUNT(gatherer->orders); i++)
        free(gatherer->orders[i].items);
    free(gatherer->gathered);
    free(gatherer);
}

/* Starts behind all compute that is queued, which may write the shards or read the old weights. */
static void gather(vl_gatherer *gatherer, vl_unit *unit, vl_flat_kind first_kind)
{
    const vl_kernels *k = gatherer->store->k;
    const vl_collectives *c = gatherer->store->collectives;
    vl_store_order_streams(gatherer->store, VL_COMPUTE_STREAM, VL_COLLECTIVE_STREAM);
    for (vl_flat_kind kind = first_kind; kind < VL_FLAT_KINDS; kind++) {
        vl_flat *flat = &unit->flats[kind];
        if (!flat->elements)
            continue;
        vl_tensor shard = vl_holding_view(&flat->arrays[VL_WEIGHTS], flat->shard);
        c->all_gather(c, flat->weights, shard.data, shard.columns * (int64_t)vl_dtype_size(shard.dtype));
    }
    k->event_record(k, gatherer->gathered[unit->index], VL_COLLECTIVE_STREAM);
}

static void empty_slot(weight_slot *slot)
{
    for (vl_flat_kind kind = 0; slot->unit && kind < VL_FLAT_KINDS; kind++)
        slot->unit->flats[kind].weights = NULL;
    slot->unit = NULL;
}

/* False if both slots are held by other units. */
static bool bring_to_slot(vl_gatherer *gatherer, vl_unit *unit)
{
    for (int i = 0; i < SLOTS; i++)
        if (gatherer->slots[i].unit == unit)
            return true;
    for (int i = 1; i <= SLOTS; i++) {
        int index = (gatherer->last_slot + i) % SLOTS;
        weight_slot *slot = &gatherer->slots[index];
        if (slot->unit && slot->unit->holds)
            continue;
        empty_slot(slot);
        slot->unit = unit;
        char *memory = slot->memory;
        for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++) {
            unit->flats[kind].weights = memory;
            memory += vl_flat_whole_bytes(&unit->flats[kind], VL_WEIGHTS);
        }
        gather(gatherer, unit, VL_FROZEN_FLAT);
        gatherer->last_slot = index;
        return true;
    }
    return false;
}

static void gather_ahead(vl_gatherer *gatherer)
{
    if (gatherer->order && gatherer->place < gatherer->order->count)
        bring_to_slot(gatherer, gatherer->order->items[gatherer->place]);
}

static void note_in_order(vl_gatherer *gatherer, vl_unit *unit)
{
    if (!gatherer->order)
        return;
    if (gatherer->place == gatherer->order->count)
        VL_PUSH(gatherer->order, unit);
    gatherer->order->items[gatherer->place++] = unit;
}

void vl_gatherer_begin_pass(vl_gatherer *gatherer)
{
    if (gatherer->store->plan.stage >= 3)
        gatherer->order = &gatherer->orders[gatherer->store->pass.training];
    gatherer->place = 0;
}

void vl_gatherer_end_pass(vl_gatherer *gatherer)
{
    if (gatherer->order)
        gatherer->order->count = gatherer->place;
    gatherer->order = NULL;
}

void vl_gatherer_acquire(vl_gatherer *gatherer, vl_unit *unit)
{
    if (gatherer->store->plan.stage >= 3) {
        bool has_slot = bring_to_slot(gatherer, unit);
        VL_ASSERT(has_slot);
        note_in_order(gatherer, unit);
        gather_ahead(gatherer);
    }
    const vl_kernels *k = gatherer->store->k;
    k->stream_wait(k, VL_COMPUTE_STREAM, gatherer->gathered[unit->index]);
}

void vl_gatherer_release(vl_gatherer *gatherer)
{
    gather_ahead(gatherer);
}

void vl_gatherer_share(vl_gatherer *gatherer, vl_unit *unit)
{
    if (gatherer->store->plan.stage < 3) {
        gather(gatherer, unit, VL_LARGE_FLAT);
        return;
    }
    for (int i = 0; i < SLOTS; i++)
        if (gatherer->slots[i].unit == unit)
            empty_slot(&gatherer->slots[i]);
}
