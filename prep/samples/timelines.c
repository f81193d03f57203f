#include "prep/samples/timelines.h"

#include "prep/samples/map.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef enum { UNKNOWN, SCANNING, KNOWN, BAD } scan_state;

typedef struct {
    uint64_t key;
    scan_state state;
    char *bytes; /* the stored timeline, or what is wrong with the file; never changed once set */
    size_t size;
} entry;

struct vl_timelines {
    pthread_mutex_t lock;
    pthread_cond_t scanned;
    vl_map places;
    entry *items;
    size_t count, capacity;
};

vl_timelines *vl_timelines_create(void)
{
    vl_timelines *timelines = vl_allocate(1, sizeof *timelines);
    pthread_mutex_init(&timelines->lock, NULL);
    pthread_cond_init(&timelines->scanned, NULL);
    return timelines;
}

void vl_timelines_destroy(vl_timelines *timelines)
{
    if (!timelines)
        return;
    for (size_t i = 0; i < timelines->count; i++)
        free(timelines->items[i].bytes);
    free(timelines->items);
    vl_map_free(&timelines->places);
    pthread_cond_destroy(&timelines->scanned);
    pthread_mutex_destroy(&timelines->lock);
    free(timelines);
}

/* Valid until the next call. */
static entry *entry_of(vl_timelines *timelines, uint64_t key)
{
    uint32_t place = vl_map_keep_first(&timelines->places, key, (uint32_t)timelines->count);
    if (place == timelines->count)
        VL_PUSH(timelines, (entry){.key = key});
    return &timelines->items[place];
}

/* If the result is UNKNOWN, the caller must scan the file and settle the entry. */
static entry claim(vl_timelines *timelines, uint64_t key)
{
    pthread_mutex_lock(&timelines->lock);
    while (entry_of(timelines, key)->state == SCANNING)
        pthread_cond_wait(&timelines->scanned, &timelines->lock);
    entry found = *entry_of(timelines, key);
    if (found.state == UNKNOWN)
        entry_of(timelines, key)->state = SCANNING;
    pthread_mutex_unlock(&timelines->lock);
    return found;
}

static void settle(vl_timelines *timelines, uint64_t key, scan_state state, const char *bytes, size_t size)
{
    pthread_mutex_lock(&timelines->lock);
    entry *settled = entry_of(timelines, key);
    free(settled->bytes);
    *settled = (entry){key, state, state == UNKNOWN ? NULL : vl_duplicate(bytes, size), size};
    pthread_cond_broadcast(&timelines->scanned);
    pthread_mutex_unlock(&timelines->lock);
}

vl_status vl_timelines_get(vl_timelines *timelines, uint64_t key, vl_source source, bool allow_http,
                           vl_timeline *timeline, vl_error *err)
{
    entry found = claim(timelines, key);
    if (found.state == KNOWN)
        return vl_timeline_load(found.bytes, found.size, timeline, err);
    if (found.state == BAD)
        return vl_fail(err, VL_BAD_DATA, "%s", found.bytes);

    vl_status status = vl_video_scan(source, allow_http, timeline, err);
    if (status != VL_OK) {
        settle(timelines, key, status == VL_BAD_DATA ? BAD : UNKNOWN, err->message, strlen(err->message));
        return status;
    }
    vl_buffer stored = {0};
    vl_timeline_store(timeline, &stored);
    settle(timelines, key, KNOWN, stored.data, stored.size);
    vl_buffer_free(&stored);
    return VL_OK;
}

typedef struct {
    uint64_t key, size;
} stored_head;

void vl_timelines_write(const vl_timelines *timelines, vl_buffer *out)
{
    for (size_t i = 0; i < timelines->count; i++) {
        const entry *video = &timelines->items[i];
        if (video->state != KNOWN)
            continue;
        vl_buffer_append(out, &(stored_head){video->key, video->size}, sizeof(stored_head));
        vl_buffer_append(out, video->bytes, video->size);
    }
}

bool vl_timelines_read(vl_timelines *timelines, const char *bytes, size_t size)
{
    stored_head head;
    while (size >= sizeof head) {
        memcpy(&head, bytes, sizeof head);
        if (head.size > size - sizeof head)
            return false;
        settle(timelines, head.key, KNOWN, bytes + sizeof head, head.size);
        bytes += sizeof head + head.size;
        size -= sizeof head + head.size;
    }
    return size == 0;
}
