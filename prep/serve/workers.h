/* The threads that turn requests into replies. They share the samples of a pack, take the connections in
 * turn, and pass over one that has not taken what is ready for it. All they know of a connection is its open
 * requests. */
#pragma once

#include "prep/serve/source.h"
#include "shared/wire/message.h"

typedef struct vl_workers vl_workers;

/* ZeroMQ's name for a connection. */
typedef struct {
    uint8_t bytes[255], size;
} vl_peer;

/* A finished reply. It counts against its connection's budget until its last holder releases it. */
typedef struct {
    vl_peer peer;
    vl_buffer header;
    vl_reply reply;
} vl_worker_result;

typedef struct {
    int threads;
    int64_t budget_bytes; /* for each connection's finished replies */
    int ready_event;      /* an eventfd, written to when an answer is ready */
    int decode_log;       /* a file, or -1 */
} vl_worker_settings;

vl_workers *vl_workers_start(const vl_sample_source *source, const vl_worker_settings *settings);
void vl_workers_stop(vl_workers *workers);
void vl_workers_free(vl_workers *workers); /* once stopped, and every answer is released */

void vl_workers_add(vl_workers *workers, const vl_peer *peer, vl_request *request); /* takes the request */
int32_t vl_workers_unanswered(vl_workers *workers, const vl_peer *peer);
void vl_workers_forget(vl_workers *workers, const vl_peer *peer); /* drops its requests that have not begun */

/* NULL if none is ready. The caller holds it once; any thread may release it. */
vl_worker_result *vl_workers_take(vl_workers *workers);
void vl_worker_result_hold(vl_worker_result *answer);
void vl_worker_result_release(vl_worker_result *answer);

typedef enum { VL_PLANNING, VL_PREPARING, VL_ENCODING, VL_SENDING, VL_STAGES } vl_stage;

typedef struct {
    int64_t samples, packs, bytes;
    double seconds[VL_STAGES]; /* summed over threads; sending is the time that packs spent in the socket's
                                  queue */
    int64_t queued_packs;      /* now */
} vl_work_done;

vl_work_done vl_workers_done(vl_workers *workers); /* since the last call */
