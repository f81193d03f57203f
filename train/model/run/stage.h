/* Arrays that the host fills and the device reads: one block of pinned memory, and its twin on the device. */
#pragma once

#include "kernels/operations/attention.h"
#include "kernels/operations/recurrence.h"
#include "shared/base/memory.h"

typedef struct {
    char *host, *device;
    int64_t used;
} vl_staging;

typedef struct {
    void *host, *device;
} vl_staged;

static inline vl_staged vl_stage_take(vl_staging *stage, int64_t count, size_t size)
{
    vl_staged array = {stage->host + stage->used, stage->device + stage->used};
    stage->used += vl_round_up(count * (int64_t)size, 256);
    return array;
}

/* Until they are filled, there count as many as there is room for, which is what a rehearsal needs. */
typedef struct {
    vl_staged items;
    int count;
} vl_spans;

static inline vl_spans vl_stage_spans(vl_staging *stage, int64_t most)
{
    return (vl_spans){vl_stage_take(stage, most, sizeof(vl_attention_span)), (int)most};
}

static inline void vl_spans_add(vl_spans *spans, vl_attention_span span)
{
    ((vl_attention_span *)spans->items.host)[spans->count++] = span;
}

/* Adds rows that attend to each other. */
static inline void vl_spans_add_rows(vl_spans *spans, int32_t first, int32_t rows)
{
    vl_spans_add(spans, (vl_attention_span){first, rows, first, rows});
}

/* The same rows as a recurrent layer takes them, in two waves. Each group's prompt ends in a slot of its own,
 * from which its answers go on. In generation there is only the first wave, and the slots are the cache's. */
enum { VL_FIRST_WAVE, VL_ANSWER_WAVE, VL_WAVES };

typedef struct {
    vl_spans waves[VL_WAVES]; /* of vl_recurrent_span */
    vl_staged answer_slots;   /* int32 for each answer: its `initial` */
} vl_sequences;

static inline vl_sequences vl_stage_sequences(vl_staging *stage, int64_t samples, int64_t answers)
{
    vl_sequences sequences;
    sequences.waves[VL_FIRST_WAVE] =
        (vl_spans){vl_stage_take(stage, samples, sizeof(vl_recurrent_span)), (int)samples};
    sequences.waves[VL_ANSWER_WAVE] =
        (vl_spans){vl_stage_take(stage, answers, sizeof(vl_recurrent_span)), (int)answers};
    sequences.answer_slots = vl_stage_take(stage, answers, sizeof(int32_t));
    return sequences;
}

static inline void vl_sequences_add(vl_sequences *sequences, int wave, vl_recurrent_span span)
{
    vl_spans *spans = &sequences->waves[wave];
    if (wave == VL_ANSWER_WAVE)
        ((int32_t *)sequences->answer_slots.host)[spans->count] = span.initial;
    ((vl_recurrent_span *)spans->items.host)[spans->count++] = span;
}
