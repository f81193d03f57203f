/* What the CPU table's operations share. Private to kernels/cpu. Work is cut by the sizes alone, never by
 * the number of threads, so that results do not depend on it. */
#pragma once

#include "kernels/kernels.h"
#include "shared/base/memory.h"
#include "shared/base/pool.h"

typedef struct {
    float *values;
    size_t capacity;
} vl_cpu_room;

typedef struct {
    vl_pool *pool;
    vl_cpu_room *rooms; /* one for each worker */
} vl_cpu;

static inline vl_pool *vl_cpu_pool(const vl_kernels *k)
{
    return ((vl_cpu *)k->state)->pool;
}

/* `count` floats that belong to the pool's worker until it asks again. They hold anything. */
static inline float *vl_cpu_scratch(const vl_kernels *k, int worker, int64_t count)
{
    vl_cpu_room *room = &((vl_cpu *)k->state)->rooms[worker];
    room->values = vl_grow(room->values, &room->capacity, (size_t)count + 1, sizeof(float));
    return room->values;
}

/* out = scale * a * b + keep * out, in float32, on the calling thread. With `keep` 0, `out` is not read. */
void vl_cpu_multiply(vl_tensor out, vl_tensor a, bool transpose_a, vl_tensor b, bool transpose_b, float scale,
                     float keep);

void vl_cpu_attention(const vl_kernels *k, const vl_attention *attention);
void vl_cpu_attention_backward(const vl_kernels *k, const vl_attention *attention,
                               const vl_attention_gradients *gradients);
