#include "train/checkpoint/snapshot.h"

#include "shared/base/log.h"
#include "shared/base/thread.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* The driver launches nothing while it pins, so blocks are small and the training gets a turn after each. */
enum { BLOCK_BYTES = 64 * VL_MIB, PAUSE_MS = 20, ALIGNMENT = 64 };

struct vl_snapshot {
    const vl_kernels *k;
    const vl_chunks *chunks;
    char **places; /* of each chunk */
    VL_LIST(void *) blocks;
    pthread_t thread;
    atomic_bool ready, cancelled;
};

static int64_t room_for(const vl_snapshot *snapshot, size_t chunk)
{
    return vl_round_up(vl_chunk_bytes(&snapshot->chunks->items[chunk]), ALIGNMENT);
}

/* Pins a block for the chunks from `*next` on, and moves that past them. */
static bool pin_block(vl_snapshot *snapshot, size_t *next)
{
    int64_t bytes = 0;
    size_t end = *next;
    while (end < snapshot->chunks->count && bytes + room_for(snapshot, end) <= BLOCK_BYTES)
        bytes += room_for(snapshot, end++);
    void *block = NULL;
    vl_error err;
    if (snapshot->k->allocate(snapshot->k, VL_PINNED_MEMORY, bytes, &block, &err) != VL_OK) {
        vl_log("note: training will wait while checkpoints are written: %s", err.message);
        return false;
    }
    VL_PUSH(&snapshot->blocks, block);
    for (char *place = block; *next < end; place += room_for(snapshot, (*next)++))
        snapshot->places[*next] = place;
    return true;
}

static void release_blocks(vl_snapshot *snapshot)
{
    while (snapshot->blocks.count)
        snapshot->k->release(snapshot->k, VL_PINNED_MEMORY, snapshot->blocks.items[--snapshot->blocks.count]);
}

static void *pin(void *context)
{
    vl_snapshot *snapshot = context;
    for (size_t next = 0; next < snapshot->chunks->count;) {
        if (next)
            vl_sleep_ms(PAUSE_MS);
        if (snapshot->cancelled || !pin_block(snapshot, &next)) {
            release_blocks(snapshot);
            return NULL;
        }
    }
    snapshot->ready = true;
    return NULL;
}

vl_snapshot *vl_snapshot_create(const vl_kernels *k, const vl_chunks *chunks)
{
    vl_snapshot *snapshot = vl_allocate(1, sizeof *snapshot);
    snapshot->k = k;
    snapshot->chunks = chunks;
    snapshot->places = vl_allocate(chunks->count, sizeof *snapshot->places);
    snapshot->thread = vl_thread_start(pin, snapshot);
    return snapshot;
}

void vl_snapshot_destroy(vl_snapshot *snapshot)
{
    if (!snapshot)
        return;
    snapshot->cancelled = true;
    pthread_join(snapshot->thread, NULL);
    release_blocks(snapshot);
    free(snapshot->blocks.items);
    free(snapshot->places);
    free(snapshot);
}

bool vl_snapshot_ready(const vl_snapshot *snapshot)
{
    return snapshot->ready;
}

vl_status vl_snapshot_take(vl_snapshot *snapshot, size_t count, vl_error *err)
{
    const vl_kernels *k = snapshot->k;
    VL_TRY(k->host_wait(k, NULL, err));
    for (size_t i = 0; i < count; i++) {
        const vl_chunk *chunk = &snapshot->chunks->items[i];
        k->copy(k, VL_DOWNLOAD_STREAM, snapshot->places[i], vl_chunk_view(chunk).data, vl_chunk_bytes(chunk));
    }
    return k->host_wait(k, NULL, err);
}

void *vl_snapshot_values(const vl_snapshot *snapshot, size_t chunk)
{
    return snapshot->places[chunk];
}
