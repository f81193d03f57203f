#include "prep/records/block_cache.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/queue.h>

/* Decoding takes up to twice a block's size besides. */
enum { LOADS_AT_ONCE = 3 };

typedef struct cached_block {
    vl_decoded_block block; /* first, so that a block is its entry */
    const void *file;
    int64_t number;
    enum { EMPTY, LOADING, LOADED } state;
    char *fault;
    int32_t users;
    TAILQ_ENTRY(cached_block) link;
} entry;

struct vl_block_cache {
    pthread_mutex_t lock;
    pthread_cond_t loaded;
    void *tree;
    TAILQ_HEAD(, cached_block) by_use; /* the latest is last */
    int64_t budget, bytes, largest;
    int32_t loads;
};

static int compare(const void *first, const void *second)
{
    const entry *a = first, *b = second;
    if (a->file != b->file)
        return (uintptr_t)a->file < (uintptr_t)b->file ? -1 : 1;
    return (a->number > b->number) - (a->number < b->number);
}

static void free_entry(void *item)
{
    entry *old = item;
    if (old->block.value)
        old->block.free(old->block.value);
    free(old->fault);
    free(old);
}

vl_block_cache *vl_block_cache_create(int64_t bytes)
{
    vl_block_cache *cache = vl_allocate(1, sizeof *cache);
    cache->budget = bytes;
    pthread_mutex_init(&cache->lock, NULL);
    pthread_cond_init(&cache->loaded, NULL);
    TAILQ_INIT(&cache->by_use);
    return cache;
}

void vl_block_cache_destroy(vl_block_cache *cache)
{
    if (!cache)
        return;
    tdestroy(cache->tree, free_entry);
    pthread_cond_destroy(&cache->loaded);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

/* These are called with the lock. */

static entry *use(vl_block_cache *cache, const vl_block_request *request)
{
    entry key = {.file = request->file, .number = request->number},
          **known = tfind(&key, &cache->tree, compare);
    entry *used = known ? *known : vl_duplicate(&key, sizeof key);
    if (known)
        TAILQ_REMOVE(&cache->by_use, used, link);
    else
        VL_ASSERT(tsearch(used, &cache->tree, compare));
    TAILQ_INSERT_TAIL(&cache->by_use, used, link);
    used->users++;
    return used;
}

static void count_bytes(vl_block_cache *cache, entry *changed, int64_t bytes)
{
    cache->bytes += bytes - changed->block.bytes;
    cache->largest = VL_MAX(cache->largest, bytes);
    changed->block.bytes = bytes;
    for (entry *old = TAILQ_FIRST(&cache->by_use), *next;
         old && cache->bytes - cache->largest > cache->budget; old = next) {
        next = TAILQ_NEXT(old, link);
        if (old->users)
            continue;
        cache->bytes -= old->block.bytes;
        TAILQ_REMOVE(&cache->by_use, old, link);
        tdelete(old, &cache->tree, compare);
        free_entry(old);
    }
}

/* Lets go of the lock meanwhile. */
static vl_status load(vl_block_cache *cache, const vl_block_request *request, entry *wanted, vl_error *err)
{
    wanted->state = LOADING;
    cache->loads++;
    count_bytes(cache, wanted, request->estimated_bytes);
    pthread_mutex_unlock(&cache->lock);
    vl_decoded_block block = {.bytes = request->estimated_bytes};
    vl_status status = request->load(request->context, &block, err);
    pthread_mutex_lock(&cache->lock);

    cache->loads--;
    wanted->state = status == VL_OK || status == VL_BAD_DATA ? LOADED : EMPTY;
    wanted->fault = status == VL_BAD_DATA ? vl_copy_text(err->message) : NULL;
    count_bytes(cache, wanted, status == VL_OK ? block.bytes : 0);
    if (status == VL_OK)
        wanted->block = block;
    pthread_cond_broadcast(&cache->loaded);
    return status;
}

vl_status vl_block_acquire(vl_block_cache *cache, const vl_block_request *request,
                           const vl_decoded_block **out, vl_error *err)
{
    pthread_mutex_lock(&cache->lock);
    entry *wanted = use(cache, request);
    while (wanted->state == LOADING || (wanted->state == EMPTY && cache->loads == LOADS_AT_ONCE))
        pthread_cond_wait(&cache->loaded, &cache->lock);
    vl_status status = VL_OK;
    if (wanted->state == EMPTY)
        status = load(cache, request, wanted, err);
    else if (wanted->fault)
        status = vl_fail(err, VL_BAD_DATA, "%s", wanted->fault);
    wanted->users -= status != VL_OK;
    pthread_mutex_unlock(&cache->lock);
    *out = status == VL_OK ? &wanted->block : NULL;
    return status;
}

void vl_block_release(vl_block_cache *cache, const vl_decoded_block *block)
{
    pthread_mutex_lock(&cache->lock);
    ((entry *)block)->users--;
    pthread_mutex_unlock(&cache->lock);
}
