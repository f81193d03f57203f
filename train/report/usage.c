#include "train/report/usage.h"

#include "shared/base/memory.h"
#include "shared/files/files.h"

#include <pthread.h>
#include <stdlib.h>

/* More than the driver takes for kernels that it loads on first use. */
enum { MOST_DRIVER_BYTES = VL_GIB };

typedef struct {
    void *memory;
    int64_t bytes;
} block;

typedef struct {
    vl_kernels table; /* first, so that the table leads to its counter */
    vl_kernels *inner;
    pthread_mutex_t lock;
    VL_LIST(block) blocks;
    int64_t bytes, most_bytes;
} counter;

static vl_status allocate(const vl_kernels *k, vl_memory kind, int64_t bytes, void **out, vl_error *err)
{
    counter *c = (counter *)k;
    VL_TRY(c->inner->allocate(c->inner, kind, bytes, out, err));
    if (kind != VL_DEVICE_MEMORY)
        return VL_OK;
    pthread_mutex_lock(&c->lock);
    VL_PUSH(&c->blocks, (block){*out, bytes});
    c->bytes += bytes;
    c->most_bytes = VL_MAX(c->most_bytes, c->bytes);
    pthread_mutex_unlock(&c->lock);
    return VL_OK;
}

static void release(const vl_kernels *k, vl_memory kind, void *memory)
{
    counter *c = (counter *)k;
    pthread_mutex_lock(&c->lock);
    for (size_t i = 0; i < c->blocks.count; i++) {
        if (c->blocks.items[i].memory == memory) {
            c->bytes -= c->blocks.items[i].bytes;
            c->blocks.items[i] = c->blocks.items[--c->blocks.count];
            break;
        }
    }
    pthread_mutex_unlock(&c->lock);
    c->inner->release(c->inner, kind, memory);
}

static void destroy(vl_kernels *k)
{
    counter *c = (counter *)k;
    c->inner->destroy(c->inner);
    pthread_mutex_destroy(&c->lock);
    free(c->blocks.items);
    free(c);
}

vl_kernels *vl_counting_kernels(vl_kernels *inner)
{
    counter *c = vl_allocate(1, sizeof *c);
    c->inner = inner;
    c->table = *inner;
    c->table.allocate = allocate;
    c->table.release = release;
    c->table.destroy = destroy;
    pthread_mutex_init(&c->lock, NULL);
    return &c->table;
}

/* getrusage() would count what the parent had before the exec. */
static int64_t host_peak_bytes(void)
{
    int64_t kib = vl_file_number("/proc/self/status", "VmHWM:");
    return VL_MAX(kib, 0) * VL_KIB;
}

vl_memory_usage vl_measure_usage(const vl_kernels *counting, int64_t free_at_start)
{
    const counter *c = (const counter *)counting;
    if (!counting->is_gpu)
        return (vl_memory_usage){c->most_bytes, host_peak_bytes()};
    /* The driver tells only what is free on the whole card. */
    int64_t by_driver = free_at_start - counting->free_bytes(counting) - c->bytes;
    bool shared = by_driver < -64LL * VL_MIB || by_driver > MOST_DRIVER_BYTES;
    int64_t allocated = c->most_bytes + VL_CUDA_WORKSPACE_BYTES;
    return (vl_memory_usage){allocated, allocated + (shared ? 0 : VL_MAX(by_driver, 0)), shared};
}
