#include "shared/feed/window.h"

#include "shared/wire/message.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_PACKS_AHEAD = 64 };

void vl_window_open(vl_window *window, const vl_route *route, uint64_t *tickets)
{
    *window = (vl_window){.route = *route, .tickets = tickets, .passes = 1};
    vl_address *first = &window->route.first;
    size_t weight_bytes = (size_t)first->class_weight_count * sizeof(double);
    first->class_weights = weight_bytes ? vl_duplicate(first->class_weights, weight_bytes) : NULL;
    window->next_step = *first;
}

static void remove_slots(vl_window *window, size_t first, size_t count)
{
    if (count == 0)
        return;
    for (size_t i = first; i < first + count; i++) {
        vl_pack_free(&window->items[i].pack);
        free(window->items[i].refusal);
        free((void *)window->items[i].senders.items);
    }
    window->count -= count;
    memmove(&window->items[first], &window->items[first + count], (window->count - first) * sizeof(vl_slot));
}

void vl_window_close(vl_window *window)
{
    remove_slots(window, 0, window->count);
    free(window->items);
    free((double *)window->route.first.class_weights);
}

/* For the passes of `step` from the address's on. */
static void insert_slots(vl_window *window, size_t at, size_t count, int64_t step, vl_address address)
{
    window->items = vl_grow(window->items, &window->capacity, window->count + count, sizeof(vl_slot));
    memmove(&window->items[at + count], &window->items[at], (window->count - at) * sizeof(vl_slot));
    window->count += count;
    for (size_t i = at; i < at + count; i++, address.pass++)
        window->items[i] = (vl_slot){.ticket = ++*window->tickets, .step = step, .address = address};
}

static bool begin_step(vl_window *window)
{
    if (window->steps_begun >= window->route.steps)
        return false;
    vl_address *next = &window->next_step;
    if (next->first_sample >= window->route.epoch_samples) {
        next->epoch++;
        next->first_sample = 0;
    }
    next->pass = 0;
    insert_slots(window, window->count, (size_t)window->passes, window->steps_begun++, *next);
    next->first_sample +=
        VL_MAX((int64_t)next->micro_batch * next->accumulation * next->ranks, window->route.stride);
    return true;
}

vl_slot *vl_window_wanted(vl_window *window, int64_t budget_bytes)
{
    /* Until a pack has shown what packs weigh, the first has the hosts to itself. */
    int64_t guess = window->largest_bytes ? window->largest_bytes : budget_bytes, bytes = 0;
    for (size_t i = 0; i < MAX_PACKS_AHEAD && (i == 0 || bytes + guess <= budget_bytes); i++) {
        if (i == window->count && !begin_step(window))
            return NULL;
        vl_slot *slot = &window->items[i];
        if (!slot->filled && slot->askings == 0 && !slot->senders.count)
            return slot;
        bytes += slot->filled ? vl_pack_bytes(&slot->pack) : guess;
    }
    return NULL;
}

vl_slot *vl_window_find(vl_window *window, uint64_t ticket)
{
    for (size_t i = 0; i < window->count; i++)
        if (window->items[i].ticket == ticket)
            return &window->items[i];
    return NULL;
}

/* No pack of the step has been taken yet, so its slots start at pass 0. */
static void correct_step(vl_window *window, const vl_slot *slot, int32_t passes)
{
    vl_slot known = *slot;
    size_t first = (size_t)(slot - window->items) - (size_t)slot->address.pass, guessed = 0;
    while (first + guessed < window->count && window->items[first + guessed].step == known.step)
        guessed++;
    known.address.pass = (int32_t)guessed;
    if (guessed > (size_t)passes)
        remove_slots(window, first + (size_t)passes, guessed - (size_t)passes);
    else
        insert_slots(window, first + guessed, (size_t)passes - guessed, known.step, known.address);
    for (size_t i = first; i < first + (size_t)passes; i++)
        window->items[i].passes = passes;
    window->passes = passes;
}

bool vl_slot_has_sender(const vl_slot *slot, const void *sender)
{
    for (size_t i = 0; i < slot->senders.count; i++)
        if (slot->senders.items[i] == sender)
            return true;
    return false;
}

static bool mends(const vl_pack *pack, const vl_pack *held, int32_t i)
{
    return i < pack->count && pack->entries[i].ordinal == held->entries[i].ordinal &&
           held->entries[i].sample.fault && !pack->entries[i].sample.fault;
}

const vl_sample *vl_slot_mended_by(const vl_slot *slot, const vl_pack *pack)
{
    for (int32_t i = 0; i < slot->pack.count; i++)
        if (mends(pack, &slot->pack, i))
            return &slot->pack.entries[i].sample;
    return NULL;
}

/* Returns whether a fault is left. */
static bool merge(vl_pack *held, vl_pack *pack)
{
    if (!held->passes) {
        *held = *pack;
        *pack = (vl_pack){0};
    }
    bool faulty = false;
    for (int32_t i = 0; i < held->count; i++) {
        if (mends(pack, held, i)) {
            vl_pack_entry worse = held->entries[i];
            held->entries[i] = pack->entries[i];
            pack->entries[i] = worse;
        }
        faulty |= held->entries[i].sample.fault != NULL;
    }
    return faulty;
}

vl_status vl_window_fill(vl_window *window, vl_slot *slot, const void *sender, vl_pack *pack, vl_error *err)
{
    int32_t passes = pack->passes;
    if (slot->passes && slot->passes != passes)
        return vl_fail(err, VL_FAILED, "two packs of a step disagree on its number of passes");
    window->largest_bytes = VL_MAX(window->largest_bytes, vl_pack_bytes(pack));
    slot->filled = !merge(&slot->pack, pack);
    if (!slot->filled)
        VL_PUSH(&slot->senders, sender);
    if (!slot->passes)
        correct_step(window, slot, passes);
    return VL_OK;
}

bool vl_window_ready(const vl_window *window)
{
    return window->count > 0 ? window->items[0].filled : window->steps_begun >= window->route.steps;
}

vl_status vl_window_take(vl_window *window, vl_pack *pack, vl_address *address, vl_error *err)
{
    if (window->count == 0)
        return vl_fail(err, VL_FAILED, "a pack was asked for beyond the last step");
    vl_slot *slot = &window->items[0];
    if (slot->refusal) {
        *err = *slot->refusal;
        return err->status;
    }
    if (address)
        *address = slot->address;
    *pack = slot->pack;
    slot->pack = (vl_pack){0};
    remove_slots(window, 0, 1);
    return VL_OK;
}
