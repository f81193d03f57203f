#include "shared/base/pool.h"

#include "shared/base/memory.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

struct vl_pool {
    pthread_t *threads;
    int size;
    pthread_mutex_t turn, lock;
    pthread_cond_t opened, left;
    int named, working;
    uint64_t loop; /* counts loops, so that a thread joins each at most once */
    bool open, closing;
    vl_pool_task *task;
    void *context;
    int64_t count;
    atomic_int_fast64_t next;
};

static int cgroup_cpu_limit(void)
{
    char line[64] = "", *rest;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file)
        return 0;
    bool read = fgets(line, sizeof line, file);
    fclose(file);
    int64_t quota = strtoll(line, &rest, 10), period = strtoll(rest, NULL, 10);
    return read && quota > 0 && period > 0 ? (int)vl_divide_up(quota, period) : 0;
}

int vl_cpu_count(void)
{
    cpu_set_t allowed;
    int count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    int limit = cgroup_cpu_limit();
    return limit ? VL_MIN(limit, count) : count;
}

static void take_items(vl_pool *pool, int worker)
{
    for (int64_t item; (item = atomic_fetch_add(&pool->next, 1)) < pool->count;)
        pool->task(pool->context, item, worker);
}

static void *work(void *argument)
{
    vl_pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    int worker = ++pool->named;
    for (uint64_t joined = 0; !pool->closing;) {
        if (!pool->open || joined == pool->loop) {
            pthread_cond_wait(&pool->opened, &pool->lock);
            continue;
        }
        joined = pool->loop;
        pool->working++;
        pthread_mutex_unlock(&pool->lock);
        take_items(pool, worker);
        pthread_mutex_lock(&pool->lock);
        if (--pool->working == 0)
            pthread_cond_signal(&pool->left);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

vl_pool *vl_pool_create(int threads)
{
    vl_pool *pool = vl_allocate(1, sizeof *pool);
    int wanted = threads > 0 ? threads : vl_cpu_count();
    pool->threads = vl_allocate((size_t)wanted, sizeof *pool->threads);
    pthread_mutex_init(&pool->turn, NULL);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->opened, NULL);
    pthread_cond_init(&pool->left, NULL);
    /* A host that refuses more threads gets a smaller pool. */
    for (pool->size = 1; pool->size < wanted; pool->size++)
        if (pthread_create(&pool->threads[pool->size], NULL, work, pool) != 0)
            break;
    return pool;
}

int vl_pool_size(const vl_pool *pool)
{
    return pool->size;
}

void vl_pool_run(vl_pool *pool, int64_t count, vl_pool_task *task, void *context)
{
    pthread_mutex_lock(&pool->turn);
    pthread_mutex_lock(&pool->lock);
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->next, 0);
    pool->loop++;
    pool->open = count > 1;
    if (pool->open)
        pthread_cond_broadcast(&pool->opened);
    pthread_mutex_unlock(&pool->lock);

    take_items(pool, 0);

    pthread_mutex_lock(&pool->lock);
    pool->open = false;
    while (pool->working > 0)
        pthread_cond_wait(&pool->left, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_mutex_unlock(&pool->turn);
}

typedef struct {
    vl_pool_attempt *attempt;
    void *context;
    vl_error *err; /* belongs to the worker that sets `failed` */
    atomic_bool failed;
} trial;

static void try_item(void *context, int64_t item, int worker)
{
    trial *loop = context;
    vl_error err;
    if (!loop->failed && loop->attempt(loop->context, item, worker, &err) != VL_OK &&
        !atomic_exchange(&loop->failed, true))
        *loop->err = err;
}

vl_status vl_pool_try(vl_pool *pool, int64_t count, vl_pool_attempt *attempt, void *context, vl_error *err)
{
    trial loop = {attempt, context, err};
    vl_pool_run(pool, count, try_item, &loop);
    return loop.failed ? err->status : VL_OK;
}

void vl_pool_destroy(vl_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_cond_broadcast(&pool->opened);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 1; i < pool->size; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_mutex_destroy(&pool->turn);
    pthread_mutex_destroy(&pool->lock);
    pthread_cond_destroy(&pool->opened);
    pthread_cond_destroy(&pool->left);
    free(pool->threads);
    free(pool);
}
