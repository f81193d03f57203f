#include "train/ranks/collectives.h"

#include "shared/base/log.h"
#include "train/ranks/watch.h"

#include <dlfcn.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The part of NCCL's binary interface that is used here, so that building needs no NCCL either. */
enum { SUCCESS = 0, INVALID_USAGE = 5, IN_PROGRESS = 7 };
enum { SUM = 0, UINT8 = 1, FLOAT32 = 7, BFLOAT16 = 9 };
enum { OLDEST_VERSION = 21400 };

typedef struct {
    char bytes[128];
} unique_id;

/* ncclConfig_t as its oldest version has it. NCCL gives defaults to the fields that came later. */
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, next_field;
} configuration;

typedef struct {
    int (*get_version)(int *version);
    int (*get_unique_id)(unique_id *id);
    int (*init)(void **comm, int size, unique_id id, int rank, configuration *config);
    int (*get_async_error)(void *comm, int *result);
    const char *(*get_error_string)(int result);
    const char *(*get_last_error)(void *comm);
    int (*finalize)(void *comm);
    int (*destroy)(void *comm);
    int (*abort)(void *comm);
    int (*all_reduce)(const void *from, void *to, size_t count, int type, int op, void *comm, void *stream);
    int (*reduce_scatter)(const void *from, void *to, size_t count, int type, int op, void *comm,
                          void *stream);
    int (*all_gather)(const void *from, void *to, size_t count, int type, void *comm, void *stream);
} library;

enum { CLOSING_SECONDS = 10, WARM_UP_BYTES = VL_MIB, MOST_MARKS = 1024 };

/* An event just before a collective. It passes when this GPU has done its own part and awaits the others. */
typedef struct {
    vl_event *event;
    int64_t call;
} mark;

/* The communicator does not block, and `lock` keeps calls apart: only so may the watch's thread abort it. */
typedef struct {
    library api;
    const vl_kernels *kernels;
    vl_watch *watch;
    void *stream;
    pthread_mutex_t lock;
    void *comm;
    bool in_call;     /* the caller then asks for the result itself */
    vl_event *latest; /* behind the last collective */
    mark marks[MOST_MARKS];
    size_t marks_made, marks_passed;
} nccl;

/* NCCL would otherwise connect each algorithm, and take device memory for it, at the first message of a size
 * that suits it: in a step, when the plan has given the memory away. */
void vl_nccl_set_defaults(void)
{
    setenv("NCCL_RUNTIME_CONNECT", "0", false);
}

static vl_status load(library *api, int *version, vl_error *err)
{
    void *handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return vl_fail(
            err, VL_FAILED,
            "more than one GPU needs NCCL: %s; install libnccl2, or add its folder to LD_LIBRARY_PATH",
            dlerror());
    const struct {
        const char *name;
        void *place;
    } symbols[] = {
        {"ncclGetVersion", &api->get_version},
        {"ncclGetUniqueId", &api->get_unique_id},
        {"ncclCommInitRankConfig", &api->init},
        {"ncclCommGetAsyncError", &api->get_async_error},
        {"ncclGetErrorString", &api->get_error_string},
        {"ncclGetLastError", &api->get_last_error},
        {"ncclCommFinalize", &api->finalize},
        {"ncclCommDestroy", &api->destroy},
        {"ncclCommAbort", &api->abort},
        {"ncclAllReduce", &api->all_reduce},
        {"ncclReduceScatter", &api->reduce_scatter},
        {"ncclAllGather", &api->all_gather},
    };
    for (size_t i = 0; i < VL_COUNT(symbols); i++) {
        void *function = dlsym(handle, symbols[i].name);
        if (!function)
            return vl_fail(err, VL_FAILED, "libnccl.so.2 lacks %s; install NCCL 2.14 or newer",
                           symbols[i].name);
        memcpy(symbols[i].place, &function, sizeof function);
    }
    api->get_version(version);
    return VL_OK;
}

static vl_status explain(const nccl *n, int result, vl_error *err)
{
    if (result == SUCCESS)
        return VL_OK;
    return vl_fail(err, VL_FAILED, "NCCL: %s: %s", n->api.get_error_string(result),
                   n->api.get_last_error(NULL));
}

/* With the lock held. */
static int current_result(const nccl *n)
{
    int result = SUCCESS;
    int asked = n->api.get_async_error(n->comm, &result);
    return asked == SUCCESS ? result : asked;
}

/* Waits until NCCL has taken a call; only then is its work on the stream. */
static int settle(nccl *n, int result, double deadline)
{
    for (double started = vl_seconds(); result == IN_PROGRESS && vl_seconds() < deadline;) {
        if (vl_seconds() - started < 0.01)
            sched_yield();
        else
            vl_sleep_ms(1);
        pthread_mutex_lock(&n->lock);
        result = current_result(n);
        pthread_mutex_unlock(&n->lock);
    }
    return result;
}

/* With the lock held. 0 if the device has come to every collective. */
static int64_t first_unreached(nccl *n)
{
    for (; n->marks_passed < n->marks_made; n->marks_passed++) {
        const mark *oldest = &n->marks[n->marks_passed % MOST_MARKS];
        if (!n->kernels->event_passed(n->kernels, oldest->event))
            return oldest->call;
    }
    return 0;
}

static void add_mark(nccl *n, int64_t call)
{
    first_unreached(n);
    if (n->marks_made - n->marks_passed == MOST_MARKS)
        return;
    mark *next = &n->marks[n->marks_made++ % MOST_MARKS];
    *next = (mark){next->event ? next->event : n->kernels->event_create(n->kernels), call};
    n->kernels->event_record(n->kernels, next->event, VL_COLLECTIVE_STREAM);
}

static nccl *begin_call(const vl_collectives *c)
{
    nccl *n = c->state;
    int64_t call = vl_watch_enter(n->watch);
    pthread_mutex_lock(&n->lock);
    add_mark(n, call);
    n->in_call = true;
    return n;
}

static void finish_call(nccl *n, int result)
{
    pthread_mutex_unlock(&n->lock);
    vl_error err;
    if (explain(n, settle(n, result, INFINITY), &err) != VL_OK) /* the watch bounds this wait */
        vl_watch_give_up(n->watch, err.message);
    pthread_mutex_lock(&n->lock);
    n->kernels->event_record(n->kernels, n->latest, VL_COLLECTIVE_STREAM);
    n->in_call = false;
    pthread_mutex_unlock(&n->lock);
    vl_watch_exit(n->watch);
}

static int type_of(vl_dtype dtype)
{
    VL_ASSERT(dtype == VL_F32 || dtype == VL_BF16);
    return dtype == VL_F32 ? FLOAT32 : BFLOAT16;
}

static void all_reduce(const vl_collectives *c, void *values, vl_dtype dtype, int64_t count)
{
    nccl *n = begin_call(c);
    finish_call(n, n->api.all_reduce(values, values, (size_t)count, type_of(dtype), SUM, n->comm, n->stream));
}

static void reduce_scatter(const vl_collectives *c, void *shard, const void *whole, vl_dtype dtype,
                           int64_t count)
{
    nccl *n = begin_call(c);
    finish_call(n,
                n->api.reduce_scatter(whole, shard, (size_t)count, type_of(dtype), SUM, n->comm, n->stream));
}

static void all_gather(const vl_collectives *c, void *whole, const void *shard, int64_t bytes)
{
    nccl *n = begin_call(c);
    finish_call(n, n->api.all_gather(shard, whole, (size_t)bytes, UINT8, n->comm, n->stream));
}

/* Never waits for the lock: a call that is stuck inside NCCL may hold it. */
static vl_status check(void *context, vl_device_progress *progress, vl_error *err)
{
    nccl *n = context;
    if (pthread_mutex_trylock(&n->lock) != 0)
        return VL_OK;
    int result = n->in_call ? IN_PROGRESS : current_result(n);
    *progress = (vl_device_progress){!n->kernels->event_passed(n->kernels, n->latest), first_unreached(n)};
    vl_status status = result == IN_PROGRESS ? VL_OK : explain(n, result, err);
    pthread_mutex_unlock(&n->lock);
    return status;
}

/* Keeps the lock, since the process ends next. */
static void abort_for_good(void *context)
{
    nccl *n = context;
    pthread_mutex_lock(&n->lock);
    n->api.abort(n->comm);
}

/* The others may be gone, or waiting for a call that this rank will never make. */
static void close_communicator(nccl *n)
{
    double deadline = vl_seconds() + CLOSING_SECONDS;
    while (!n->kernels->event_passed(n->kernels, n->latest) && vl_seconds() < deadline)
        vl_sleep_ms(1);
    if (vl_seconds() < deadline && current_result(n) == SUCCESS &&
        settle(n, n->api.finalize(n->comm), deadline) == SUCCESS)
        n->api.destroy(n->comm);
    else
        n->api.abort(n->comm);
}

static void destroy(vl_collectives *c)
{
    nccl *n = c->state;
    vl_watch_device(n->watch, NULL);
    if (n->comm)
        close_communicator(n);
    n->kernels->event_destroy(n->kernels, n->latest);
    for (size_t i = 0; i < MOST_MARKS && n->marks[i].event; i++)
        n->kernels->event_destroy(n->kernels, n->marks[i].event);
    pthread_mutex_destroy(&n->lock);
    free(n);
    free(c);
}

static vl_status connect_ranks(nccl *n, vl_ranks *ranks, unique_id id, vl_error *err)
{
    const vl_launch *launch = vl_ranks_launch(ranks);
    configuration config = {sizeof config, 0xcafebeef, OLDEST_VERSION, .blocking = 0, .next_field = INT_MIN};
    vl_watch_enter(n->watch);
    int result = n->api.init(&n->comm, launch->size, id, launch->rank, &config);
    result = settle(n, result == SUCCESS ? IN_PROGRESS : result, INFINITY);
    vl_watch_exit(n->watch);
    if (explain(n, result, err) == VL_OK)
        return VL_OK;
    /* The same code stands for a missing interface, a failed plug-in and a wrong variable. */
    if (result == INVALID_USAGE && strstr(err->message, "Duplicate GPU"))
        return vl_error_advise(err, "each rank needs a GPU of its own");
    return vl_error_advise(err, "NCCL_DEBUG=INFO shows more");
}

/* Whatever NCCL still loads or allocates at its first use must come before memory is planned. */
static vl_status warm_up(const vl_collectives *c, vl_ranks *ranks, vl_error *err)
{
    const vl_kernels *k = ((const nccl *)c->state)->kernels;
    const vl_launch *launch = vl_ranks_launch(ranks);
    int64_t count = WARM_UP_BYTES / sizeof(float);
    void *whole = NULL;
    vl_status status = k->allocate(k, VL_DEVICE_MEMORY, (int64_t)launch->size * WARM_UP_BYTES, &whole, err);
    status = vl_ranks_agree(ranks, status, err);
    if (status == VL_OK) {
        float *shard = (float *)whole + launch->rank * count;
        c->all_reduce(c, whole, VL_F32, 1);
        c->all_reduce(c, whole, VL_F32, count * launch->size);
        c->reduce_scatter(c, shard, whole, VL_F32, count);
        c->all_gather(c, whole, shard, WARM_UP_BYTES);
        status = vl_ranks_agree(ranks, k->host_wait(k, NULL, err), err);
    }
    if (whole)
        k->release(k, VL_DEVICE_MEMORY, whole);
    return status;
}

static vl_status start(vl_collectives *c, vl_ranks *ranks, vl_error *err)
{
    nccl *n = c->state;
    int version = 0;
    unique_id id = {0};
    vl_status status = load(&n->api, &version, err);
    if (status == VL_OK && vl_ranks_launch(ranks)->rank == 0)
        status = explain(n, n->api.get_unique_id(&id), err);
    VL_TRY(vl_ranks_agree(ranks, status, err));
    snprintf(c->name, sizeof c->name, "NCCL %d.%d.%d", version / 10000, version / 100 % 100, version % 100);
    vl_ranks_broadcast(ranks, &id, sizeof id);
    /* The others may wait inside NCCL for this rank, so a failure here cannot be agreed on. */
    if (connect_ranks(n, ranks, id, err) != VL_OK)
        vl_watch_give_up(n->watch, err->message);
    vl_watch_device(n->watch, &(vl_watched_device){n, check, abort_for_good});
    return warm_up(c, ranks, err);
}

vl_status vl_nccl_open(vl_ranks *ranks, const vl_kernels *kernels, vl_collectives **out, vl_error *err)
{
    nccl *n = vl_allocate(1, sizeof *n);
    n->kernels = kernels;
    n->watch = vl_ranks_watch(ranks);
    n->stream = kernels->stream_handle(kernels, VL_COLLECTIVE_STREAM);
    n->latest = kernels->event_create(kernels); /* also makes the GPU this thread's, which NCCL takes */
    pthread_mutex_init(&n->lock, NULL);
    vl_collectives *c = vl_allocate(1, sizeof *c);
    *c = (vl_collectives){"NCCL", n, destroy, all_reduce, reduce_scatter, all_gather};
    vl_status status = start(c, ranks, err);
    if (status == VL_OK)
        *out = c;
    else
        destroy(c);
    return status;
}
