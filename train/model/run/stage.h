/* Arrays that the host fills and the device reads: one block of pinned memory, and its twin on the device. */
#pragma once

#include "kernels/operations/attention.h"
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
