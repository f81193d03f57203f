/* Threads that share the items of a loop. */
#pragma once

#include "shared/base/error.h"

#include <stdint.h>

typedef struct vl_pool vl_pool;

/* `worker` is below the pool's size, and no two calls of one loop run with the same `worker` at once. */
typedef void vl_pool_task(void *context, int64_t item, int worker);

int vl_cpu_count(void); /* the CPUs that this process may use, by affinity and cgroup quota */

vl_pool *vl_pool_create(int threads); /* 0 means vl_cpu_count(); the caller's thread counts as one */
int vl_pool_size(const vl_pool *pool);
/* Runs items 0 to count - 1, started in order, and returns when all are done. Loops of several threads
 * take turns; a task must not start one on the same pool. */
void vl_pool_run(vl_pool *pool, int64_t count, vl_pool_task *task, void *context);
/* The same for tasks that can fail. Gives the first failure, after which no more items start. */
typedef vl_status vl_pool_attempt(void *context, int64_t item, int worker, vl_error *err);
vl_status vl_pool_try(vl_pool *pool, int64_t count, vl_pool_attempt *attempt, void *context, vl_error *err);
void vl_pool_destroy(vl_pool *pool);
