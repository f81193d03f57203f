/* What the operations that carry a state along a sample have in common: convolution.h and delta_rule.h.
 *
 * Rows outside every span may hold anything, and are not written. */
#pragma once

#include "kernels/profile.h"

enum { VL_NO_SLOT = -1 };

/* One sample, or a part of one: a prompt, an answer that goes on from it, or one new token. Spans are in
 * order and share no row, and each has at least one. A span may end in the slot that it starts from, but not
 * in one that another span of the call starts from or ends in. So answers go in a later call than their
 * prompt. */
typedef struct {
    int32_t first, rows;
    int32_t initial; /* the slot whose state it starts from; zeros for VL_NO_SLOT */
    int32_t final;   /* the slot that gets its last state, or VL_NO_SLOT */
} vl_recurrent_span;

typedef struct {
    int count;
    const vl_recurrent_span *spans; /* on the device */
    const vl_recurrent_span
        *host_spans;  /* the same, read only during the call; a graph replays it with other slots */
    vl_tensor states; /* float32, a row for each slot; absent if no span names one */
} vl_recurrence;

/* Both are float32 and optional. A backward pass needs the initial states as the forward pass found them. */
typedef struct {
    vl_tensor final;   /* given, a row for each slot; absent means zeros */
    vl_tensor initial; /* a row for each span, overwritten; with zeros for one that starts from no slot */
} vl_state_gradients;

static inline int32_t vl_longest_recurrence(const vl_recurrence *recurrence)
{
    int32_t longest = 0;
    for (int i = 0; i < recurrence->count; i++)
        longest = VL_MAX(longest, recurrence->host_spans[i].rows);
    return longest;
}

/* Only a rehearsal that counts has real spans. */
static inline double vl_recurrent_rows(const vl_kernels *k, const vl_recurrence *recurrence)
{
    double rows = 0;
    for (int i = 0; (k->flops || k->profile) && i < recurrence->count; i++)
        rows += recurrence->host_spans[i].rows;
    return rows;
}
