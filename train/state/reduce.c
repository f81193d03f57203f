#include "train/state/sharding.h"

#include "kernels/operations/add.h"
#include "shared/base/random.h"

#include <stdlib.h>

enum { SLOTS = 2 };

typedef struct {
    char *memory;
    vl_unit *unit; /* that is writing to it, or whose reduced shard waits in it */
    bool held;
    vl_event *reduced;
} gradient_slot;

typedef struct {
    int releases, releases_last_pass;
    bool reduced; /* in this step */
} unit_progress;

struct vl_reducer {
    const vl_store *store;
    unit_progress *units;
    gradient_slot slots[SLOTS];
    int last_slot;
};

int64_t vl_reducer_bytes(const vl_parameters *parameters, const vl_state_plan *plan)
{
    return plan->stage >= 2 ? SLOTS * vl_largest_unit_bytes(parameters, VL_GRADIENT) : 0;
}

vl_reducer *vl_reducer_create(const vl_store *store, void *memory)
{
    const vl_kernels *k = store->k;
    vl_reducer *reducer = vl_allocate(1, sizeof *reducer);
    reducer->store = store;
    reducer->units = vl_allocate(store->parameters->units.count, sizeof *reducer->units);
    int64_t slot_bytes = vl_reducer_bytes(store->parameters, &store->plan) / SLOTS;
    for (int i = 0; i < SLOTS; i++)
        reducer->slots[i] =
            (gradient_slot){.memory = (char *)memory + i * slot_bytes, .reduced = k->event_create(k)};
    return reducer;
}

void vl_reducer_destroy(vl_reducer *reducer)
{
    if (!reducer)
        return;
    const vl_kernels *k = reducer->store->k;
    for (int i = 0; i < SLOTS; i++)
        k->event_destroy(k, reducer->slots[i].reduced);
    free(reducer->units);
    free(reducer);
}

void vl_unit_forget_gradients(vl_unit *unit)
{
    for (size_t i = 0; i < unit->parameters.count; i++)
        unit->parameters.items[i]->placement->has_gradient = false;
}

void vl_unit_complete_gradients(const vl_kernels *k, vl_unit *unit)
{
    for (size_t i = 0; i < unit->parameters.count; i++) {
        const vl_parameter *parameter = unit->parameters.items[i];
        if (vl_flat_trained(parameter->placement->flat) && !parameter->placement->has_gradient)
            vl_op_zero(k, vl_whole_view(parameter, VL_GRADIENT));
        parameter->placement->has_gradient = true;
    }
}

static vl_tensor shard_in_whole(const vl_flat *flat)
{
    vl_holding whole = {flat->gradient, flat->arrays[VL_GRADIENT].dtype, {0, flat->elements}};
    return vl_holding_view(&whole, flat->shard);
}

static void reduce_in_place(vl_reducer *reducer, vl_unit *unit)
{
    const vl_collectives *c = reducer->store->collectives;
    vl_unit_complete_gradients(reducer->store->k, unit);
    vl_store_order_streams(reducer->store, VL_COMPUTE_STREAM, VL_COLLECTIVE_STREAM);
    for (vl_flat_kind kind = VL_LARGE_FLAT; kind < VL_FLAT_KINDS; kind++) {
        const vl_flat *flat = &unit->flats[kind];
        if (!flat->elements)
            continue;
        vl_tensor shard = shard_in_whole(flat);
        if (reducer->store->plan.stage == 0)
            c->all_reduce(c, flat->gradient, shard.dtype, flat->elements);
        else
            c->reduce_scatter(c, shard.data, flat->gradient, shard.dtype, shard.columns);
    }
}

/* Adds the shard that waits in the slot to the step's sum. This is put off until the slot is needed, so that
 * the compute stream does not stand still for the reduction. */
static void empty_slot(vl_reducer *reducer, gradient_slot *slot)
{
    if (!slot->unit)
        return;
    const vl_kernels *k = reducer->store->k;
    unit_progress *progress = &reducer->units[slot->unit->index];
    k->stream_wait(k, VL_COMPUTE_STREAM, slot->reduced);
    for (vl_flat_kind kind = VL_LARGE_FLAT; kind < VL_FLAT_KINDS; kind++) {
        vl_flat *flat = &slot->unit->flats[kind];
        if (!flat->elements)
            continue;
        uint64_t key = vl_random(reducer->store->pass.key ^ flat->key, (uint64_t)progress->releases);
        vl_accumulator sum = {vl_holding_view(&flat->arrays[VL_GRADIENT], flat->shard), !progress->reduced,
                              key};
        vl_op_add(k, sum, shard_in_whole(flat), 1);
        flat->gradient = NULL;
    }
    progress->reduced = true;
    slot->unit = NULL;
}

static gradient_slot *slot_of(vl_reducer *reducer, const vl_unit *unit)
{
    for (int i = 0; i < SLOTS; i++)
        if (reducer->slots[i].unit == unit)
            return &reducer->slots[i];
    return NULL;
}

static void take_slot(vl_reducer *reducer, vl_unit *unit)
{
    gradient_slot *slot = slot_of(reducer, unit);
    if (!slot) {
        int next = (reducer->last_slot + 1) % SLOTS;
        reducer->last_slot = reducer->slots[next].held ? reducer->last_slot : next;
        slot = &reducer->slots[reducer->last_slot];
    }
    VL_ASSERT(!slot->held);
    empty_slot(reducer, slot);
    slot->unit = unit;
    slot->held = true;
    char *memory = slot->memory;
    for (vl_flat_kind kind = VL_LARGE_FLAT; kind < VL_FLAT_KINDS; kind++) {
        unit->flats[kind].gradient = memory;
        memory += vl_flat_whole_bytes(&unit->flats[kind], VL_GRADIENT);
    }
    vl_unit_forget_gradients(unit);
}

void vl_reducer_begin_pass(vl_reducer *reducer)
{
    for (size_t u = 0; u < reducer->store->parameters->units.count; u++) {
        unit_progress *progress = &reducer->units[u];
        progress->releases_last_pass = progress->releases;
        progress->releases = 0;
        progress->reduced = progress->reduced && !reducer->store->pass.first;
    }
}

void vl_reducer_acquire(vl_reducer *reducer, vl_unit *unit)
{
    if (reducer->store->plan.stage >= 2)
        take_slot(reducer, unit);
    else
        VL_ASSERT(!reducer->units[unit->index].reduced);
}

void vl_reducer_release(vl_reducer *reducer, vl_unit *unit)
{
    unit_progress *progress = &reducer->units[unit->index];
    progress->releases++;
    if (reducer->store->plan.stage >= 2) {
        gradient_slot *slot = slot_of(reducer, unit);
        VL_ASSERT(slot);
        reduce_in_place(reducer, unit);
        reducer->store->k->event_record(reducer->store->k, slot->reduced, VL_COLLECTIVE_STREAM);
        slot->held = false;
    } else if (reducer->store->pass.last && progress->releases == progress->releases_last_pass) {
        reduce_in_place(reducer, unit);
        progress->reduced = true;
    }
}

/* For a unit that the passes have not reached, or whose last release could not be foreseen. */
static void finish_unit(vl_reducer *reducer, vl_unit *unit)
{
    if (reducer->store->plan.stage < 2) {
        reduce_in_place(reducer, unit);
        return;
    }
    for (vl_flat_kind kind = VL_LARGE_FLAT; kind < VL_FLAT_KINDS; kind++) {
        const vl_flat *flat = &unit->flats[kind];
        if (flat->elements)
            vl_op_zero(reducer->store->k, vl_holding_view(&flat->arrays[VL_GRADIENT], flat->shard));
    }
}

void vl_reducer_end_pass(vl_reducer *reducer)
{
    for (int i = 1; i <= SLOTS; i++)
        empty_slot(reducer, &reducer->slots[(reducer->last_slot + i) % SLOTS]);
    reducer->last_slot = 0;
    if (!reducer->store->pass.last)
        return;
    const vl_parameters *parameters = reducer->store->parameters;
    for (size_t u = 0; u < parameters->units.count; u++)
        if (vl_unit_trained(parameters->units.items[u]) && !reducer->units[u].reduced)
            finish_unit(reducer, parameters->units.items[u]);
    vl_store_order_streams(reducer->store, VL_COLLECTIVE_STREAM, VL_COMPUTE_STREAM);
}
