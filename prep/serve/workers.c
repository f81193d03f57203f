#include "prep/serve/workers.h"

#include "prep/index/planner.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>

typedef struct connection connection;

typedef struct job {
    vl_worker_result answer; /* first, so that an answer is its job */
    vl_workers *workers;
    connection *from;
    vl_request request;
    enum { NEW, PLANNING, PLANNED } state;
    int32_t started, finished; /* samples */
    int64_t bytes;
    double ready_at;
    atomic_int holders;
    TAILQ_ENTRY(job) link;
} job;

TAILQ_HEAD(job_list, job);

struct connection {
    vl_peer peer;
    struct job_list open; /* with work that no thread has begun */
    int32_t unanswered, jobs;
    int64_t ready_bytes;
    TAILQ_ENTRY(connection) link;
};

struct vl_workers {
    const vl_sample_source *source;
    vl_worker_settings settings;
    pthread_t *threads;
    pthread_mutex_t lock;
    pthread_cond_t work;
    TAILQ_HEAD(, connection) connections; /* the next to be served is first */
    struct job_list ready;
    vl_work_done done;
    bool stopping;
};

/* The work itself, without the lock. */

static vl_status plan(const vl_index *index, const vl_address *address, vl_pack *pack, vl_error *err)
{
    VL_TRY(vl_plan(index, address, pack, err));
    int64_t tokens = 0, patches = 0;
    for (int32_t i = 0; i < pack->count; i++) {
        tokens += index->sizes[pack->entries[i].sample.record].tokens;
        patches += index->sizes[pack->entries[i].sample.record].patches;
    }
    if (tokens <= VL_MAX_PACK_TOKENS && patches <= VL_MAX_PACK_PATCHES)
        return VL_OK;
    vl_pack_free(pack);
    return vl_fail(err, VL_USAGE,
                   "a pack of %" PRId64 " tokens and %" PRId64
                   " patches is over the limit of %d and %d; lower --pack_tokens",
                   tokens, patches, VL_MAX_PACK_TOKENS, VL_MAX_PACK_PATCHES);
}

static vl_status prepare(const vl_workers *workers, const vl_address *address, vl_pack_entry *entry,
                         vl_error *err)
{
    int64_t record = entry->sample.record;
    if (workers->settings.decode_log >= 0)
        dprintf(workers->settings.decode_log, "%s %" PRId64 " %" PRId64 " %" PRId64 "\n",
                address->split == VL_TRAIN_SPLIT ? "train" : "eval", address->epoch, entry->ordinal, record);
    vl_sample sample = {0};
    vl_draw draw = {address->split, address->seed, address->epoch};
    VL_TRY(vl_sample_source_get(workers->source, record, draw, &sample, err));
    entry->sample = sample;
    if (sample.fault)
        entry->loss_weight = entry->loss_share = 0;
    else
        vl_entry_reweigh(workers->source->index, address, entry);
    return VL_OK;
}

static void encode(job *j)
{
    vl_reply *reply = &j->answer.reply;
    reply->id = j->request.id;
    reply->kind = reply->refusal.status == VL_OK ? VL_PACK : VL_REFUSAL;
    if (reply->kind == VL_REFUSAL)
        vl_pack_free(&reply->pack);
    vl_reply_write(reply, &j->answer.header);
    j->bytes = vl_pack_bytes(&reply->pack);
}

/* The queues. These functions are called with the lock; those that do work let go of it meanwhile. */

static double begin_stage(vl_workers *workers)
{
    pthread_mutex_unlock(&workers->lock);
    return vl_seconds();
}

static void end_stage(vl_workers *workers, vl_stage stage, double started)
{
    double seconds = vl_seconds() - started;
    pthread_mutex_lock(&workers->lock);
    workers->done.seconds[stage] += seconds;
}

static void finish(vl_workers *workers, job *j)
{
    double started = begin_stage(workers);
    encode(j);
    end_stage(workers, VL_ENCODING, started);
    j->ready_at = vl_seconds();
    j->from->ready_bytes += j->bytes;
    workers->done.packs++;
    workers->done.samples += j->answer.reply.pack.count;
    workers->done.bytes += j->bytes;
    TAILQ_INSERT_TAIL(&workers->ready, j, link);
    eventfd_write(workers->settings.ready_event, 1);
}

static void run_plan(vl_workers *workers, job *j)
{
    vl_reply *reply = &j->answer.reply;
    j->state = PLANNING;
    double started = begin_stage(workers);
    vl_status status = plan(workers->source->index, &j->request.address, &reply->pack, &reply->refusal);
    end_stage(workers, VL_PLANNING, started);
    j->state = PLANNED;
    if (status == VL_OK && reply->pack.count > 0) {
        pthread_cond_broadcast(&workers->work);
        return;
    }
    TAILQ_REMOVE(&j->from->open, j, link);
    finish(workers, j);
}

static void run_sample(vl_workers *workers, job *j)
{
    vl_reply *reply = &j->answer.reply;
    vl_pack_entry *entry = &reply->pack.entries[j->started++];
    if (j->started == reply->pack.count)
        TAILQ_REMOVE(&j->from->open, j, link);
    if (reply->refusal.status == VL_OK) {
        vl_error err;
        double started = begin_stage(workers);
        vl_status status = prepare(workers, &j->request.address, entry, &err);
        end_stage(workers, VL_PREPARING, started);
        if (status != VL_OK)
            reply->refusal = err;
    }
    if (++j->finished == reply->pack.count)
        finish(workers, j);
}

static job *next_job(vl_workers *workers)
{
    for (connection *c = TAILQ_FIRST(&workers->connections); c; c = TAILQ_NEXT(c, link))
        for (job *j = TAILQ_FIRST(&c->open); j; j = TAILQ_NEXT(j, link))
            if (j->state == PLANNED || (j->state == NEW && c->ready_bytes < workers->settings.budget_bytes)) {
                TAILQ_REMOVE(&workers->connections, c, link);
                TAILQ_INSERT_TAIL(&workers->connections, c, link);
                return j;
            }
    return NULL;
}

static void *work(void *argument)
{
    vl_workers *workers = argument;
    pthread_mutex_lock(&workers->lock);
    while (!workers->stopping) {
        job *j = next_job(workers);
        if (!j)
            pthread_cond_wait(&workers->work, &workers->lock);
        else if (j->state == NEW)
            run_plan(workers, j);
        else
            run_sample(workers, j);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static connection *find_connection(vl_workers *workers, const vl_peer *peer)
{
    for (connection *c = TAILQ_FIRST(&workers->connections); c; c = TAILQ_NEXT(c, link))
        if (c->peer.size == peer->size && memcmp(c->peer.bytes, peer->bytes, peer->size) == 0)
            return c;
    return NULL;
}

static void leave_connection(vl_workers *workers, connection *c, int32_t jobs)
{
    c->jobs -= jobs;
    if (c->jobs > 0)
        return;
    TAILQ_REMOVE(&workers->connections, c, link);
    free(c);
}

static void free_job(job *j)
{
    vl_reply_free(&j->answer.reply);
    vl_buffer_free(&j->answer.header);
    vl_request_free(&j->request);
    free(j);
}

static void drop_open_jobs(vl_workers *workers, connection *c, bool begun_too)
{
    int32_t dropped = 0;
    for (job *j = TAILQ_FIRST(&c->open), *next; j; j = next) {
        next = TAILQ_NEXT(j, link);
        if (j->state != NEW && !begun_too)
            continue;
        TAILQ_REMOVE(&c->open, j, link);
        free_job(j);
        dropped++;
    }
    c->unanswered -= dropped;
    leave_connection(workers, c, dropped);
}

vl_workers *vl_workers_start(const vl_sample_source *source, const vl_worker_settings *settings)
{
    vl_workers *workers = vl_allocate(1, sizeof *workers);
    workers->source = source;
    workers->settings = *settings;
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->work, NULL);
    TAILQ_INIT(&workers->connections);
    TAILQ_INIT(&workers->ready);
    workers->threads = vl_allocate((size_t)settings->threads, sizeof *workers->threads);
    /* A host that refuses more threads serves with fewer. */
    workers->threads[0] = vl_thread_start(work, workers);
    int started = 1;
    while (started < settings->threads &&
           pthread_create(&workers->threads[started], NULL, work, workers) == 0)
        started++;
    workers->settings.threads = started;
    return workers;
}

void vl_workers_stop(vl_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    workers->stopping = true;
    pthread_cond_broadcast(&workers->work);
    pthread_mutex_unlock(&workers->lock);
    for (int i = 0; i < workers->settings.threads; i++)
        pthread_join(workers->threads[i], NULL);
}

void vl_workers_free(vl_workers *workers)
{
    for (vl_worker_result *answer; (answer = vl_workers_take(workers));)
        vl_worker_result_release(answer);
    for (connection *c = TAILQ_FIRST(&workers->connections), *next; c; c = next) {
        next = TAILQ_NEXT(c, link);
        drop_open_jobs(workers, c, true);
    }
    pthread_mutex_destroy(&workers->lock);
    pthread_cond_destroy(&workers->work);
    free(workers->threads);
    free(workers);
}

void vl_workers_add(vl_workers *workers, const vl_peer *peer, vl_request *request)
{
    job *j = vl_allocate(1, sizeof *j);
    j->answer.peer = *peer;
    j->workers = workers;
    j->request = *request;
    *request = (vl_request){0};
    atomic_init(&j->holders, 1);

    pthread_mutex_lock(&workers->lock);
    j->from = find_connection(workers, peer);
    if (!j->from) {
        j->from = vl_allocate(1, sizeof *j->from);
        j->from->peer = *peer;
        TAILQ_INIT(&j->from->open);
        TAILQ_INSERT_TAIL(&workers->connections, j->from, link);
    }
    j->from->jobs++;
    j->from->unanswered++;
    TAILQ_INSERT_TAIL(&j->from->open, j, link);
    pthread_cond_signal(&workers->work);
    pthread_mutex_unlock(&workers->lock);
}

int32_t vl_workers_unanswered(vl_workers *workers, const vl_peer *peer)
{
    pthread_mutex_lock(&workers->lock);
    const connection *c = find_connection(workers, peer);
    int32_t count = c ? c->unanswered : 0;
    pthread_mutex_unlock(&workers->lock);
    return count;
}

void vl_workers_forget(vl_workers *workers, const vl_peer *peer)
{
    pthread_mutex_lock(&workers->lock);
    connection *c = find_connection(workers, peer);
    if (c)
        drop_open_jobs(workers, c, false);
    pthread_mutex_unlock(&workers->lock);
}

vl_worker_result *vl_workers_take(vl_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    job *j = TAILQ_FIRST(&workers->ready);
    if (j) {
        TAILQ_REMOVE(&workers->ready, j, link);
        j->from->unanswered--;
    }
    pthread_mutex_unlock(&workers->lock);
    return j ? &j->answer : NULL;
}

void vl_worker_result_hold(vl_worker_result *answer)
{
    atomic_fetch_add(&((job *)answer)->holders, 1);
}

void vl_worker_result_release(vl_worker_result *answer)
{
    job *j = (job *)answer;
    if (atomic_fetch_sub(&j->holders, 1) > 1)
        return;
    vl_workers *workers = j->workers;
    pthread_mutex_lock(&workers->lock);
    workers->done.seconds[VL_SENDING] += vl_seconds() - j->ready_at;
    if (j->from->ready_bytes >= workers->settings.budget_bytes)
        pthread_cond_broadcast(&workers->work);
    j->from->ready_bytes -= j->bytes;
    leave_connection(workers, j->from, 1);
    pthread_mutex_unlock(&workers->lock);
    free_job(j);
}

vl_work_done vl_workers_done(vl_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    vl_work_done done = workers->done;
    workers->done = (vl_work_done){0};
    for (const connection *c = TAILQ_FIRST(&workers->connections); c; c = TAILQ_NEXT(c, link))
        done.queued_packs += c->unanswered;
    pthread_mutex_unlock(&workers->lock);
    return done;
}
