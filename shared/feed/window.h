/* The stretch of a route that is being pulled: a slot for each pack, in order. A step's number of passes is
 * known only when one of its packs arrives, so a new step gets as many slots as the last one had, and is put
 * right then. */
#pragma once

#include "shared/feed/feed.h"

typedef struct {
    uint64_t ticket; /* the id of its requests; never used again */
    int64_t step;
    vl_address address;
    int askings; /* hosts that owe it */
    double overdue_at;
    int32_t passes; /* 0 while they are a guess */
    bool filled;
    vl_pack pack; /* until it is filled: the best so far, if a host has sent one with a fault */
    VL_LIST(const void *) senders; /* the hosts that have */
    vl_error *refusal;             /* in place of the pack */
} vl_slot;

/* Pointers to slots last until the window next changes. */
typedef struct {
    vl_slot *items;
    size_t count, capacity;
    vl_route route;
    uint64_t *tickets; /* the counter of all windows */
    int64_t steps_begun;
    vl_address next_step;
    int32_t passes;        /* in the last step that was heard of */
    int64_t largest_bytes; /* of a pack so far */
} vl_window;

void vl_window_open(vl_window *window, const vl_route *route, uint64_t *tickets);
void vl_window_close(vl_window *window);

/* The first slot that nobody owes or has sent, if the budget has room for it. The next pack always has room.
 */
vl_slot *vl_window_wanted(vl_window *window, int64_t budget_bytes);
vl_slot *vl_window_find(vl_window *window, uint64_t ticket); /* NULL if it is gone */

/* Takes the pack, or the samples that earlier senders could not read, unless it contradicts another of its
 * step. A slot with a fault left stays unfilled, for other hosts to try. */
vl_status vl_window_fill(vl_window *window, vl_slot *slot, const void *sender, vl_pack *pack, vl_error *err);
bool vl_slot_has_sender(const vl_slot *slot, const void *sender);
/* A sample that the slot has with a fault and `pack` without, or NULL. */
const vl_sample *vl_slot_mended_by(const vl_slot *slot, const vl_pack *pack);

bool vl_window_ready(const vl_window *window); /* the next pack, its refusal, or the route's end */
vl_status vl_window_take(vl_window *window, vl_pack *pack, vl_address *address, vl_error *err);
