#include "prep/serve/server.h"

#include "prep/serve/workers.h"
#include "shared/base/log.h"
#include "shared/base/pool.h"
#include "shared/data/media_digest.h"
#include "shared/files/files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* ThreadSanitizer cannot see that libzmq's queue orders a send before the release of its frame. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define HAND_OVER(object) __tsan_release(object)
#define TAKE_OVER(object) __tsan_acquire(object)
#else
#define HAND_OVER(object) (void)(object)
#define TAKE_OVER(object) (void)(object)
#endif

enum { REQUESTS_PER_TURN = 64, TICK_MS = 1000 };
static const double report_period_seconds = 10, child_report_period_seconds = 60, saturated_share = 0.9;

typedef struct {
    void *socket;
    vl_workers *workers;
    int threads;
    bool is_child;
    uint64_t data_id, media_id;
    vl_buffer summary;
    double reported_at;
    int64_t refusals; /* since then, with the last one's cause */
    vl_error refusal;
} server;

static void note_refusal(server *s, const vl_error *cause)
{
    s->refusals++;
    s->refusal = *cause;
}

/* False if the peer is gone, or has stopped reading. A trainer that is still there will ask again. */
static bool begin_message(server *s, const vl_peer *peer)
{
    if (vl_socket_send(s->socket, (vl_frame){peer->bytes, peer->size}, true))
        return true;
    vl_workers_forget(s->workers, peer);
    return false;
}

static void send_reply(server *s, const vl_peer *peer, const vl_reply *reply)
{
    if (!begin_message(s, peer))
        return;
    vl_buffer header = {0};
    vl_reply_write(reply, &header);
    vl_socket_send(s->socket, (vl_frame){header.data, header.size}, false);
    vl_buffer_free(&header);
}

static void release_frame(void *bytes, void *answer)
{
    (void)bytes;
    TAKE_OVER(answer);
    vl_worker_result_release(answer);
}

/* Without a copy: ZeroMQ holds the answer until it has sent the bytes. */
static void send_frame(server *s, vl_worker_result *answer, void *bytes, size_t size, bool more)
{
    zmq_msg_t frame;
    vl_worker_result_hold(answer);
    HAND_OVER(answer);
    VL_ASSERT(zmq_msg_init_data(&frame, bytes, size, release_frame, answer) == 0);
    while (zmq_msg_send(&frame, s->socket, ZMQ_DONTWAIT | (more ? ZMQ_SNDMORE : 0)) < 0 && errno == EINTR)
        continue;
    zmq_msg_close(&frame);
}

static void send_answer(server *s, vl_worker_result *answer)
{
    if (answer->reply.kind == VL_REFUSAL)
        note_refusal(s, &answer->reply.refusal);
    if (!begin_message(s, &answer->peer))
        return;
    const vl_pack *pack = &answer->reply.pack;
    int64_t media_left = 0;
    for (int32_t i = 0; i < pack->count; i++)
        media_left += pack->entries[i].sample.media_count;
    send_frame(s, answer, answer->header.data, answer->header.size, media_left > 0);
    for (int32_t i = 0; i < pack->count; i++) {
        const vl_sample *sample = &pack->entries[i].sample;
        for (int32_t m = 0; m < sample->media_count; m++)
            send_frame(s, answer, sample->media[m].pixels, (size_t)vl_medium_bytes(&sample->media[m]),
                       --media_left > 0);
    }
}

static vl_status serve_request(server *s, const vl_peer *peer, vl_request *request, vl_error *err)
{
    int32_t unanswered = vl_workers_unanswered(s->workers, peer);
    if (request->kind == VL_STATE)
        send_reply(
            s, peer,
            &(vl_reply){VL_STATE, request->id, .state = {s->data_id, s->threads, unanswered, s->media_id}});
    else if (request->kind == VL_SUMMARY)
        send_reply(s, peer, &(vl_reply){VL_SUMMARY, request->id, .summary = s->summary});
    else if (request->data_id != s->data_id || !vl_media_ids_agree(request->media_id, s->media_id))
        return vl_fail(err, VL_IO, "it now serves other data");
    else if (unanswered >= VL_MAX_UNANSWERED)
        return vl_fail(err, VL_IO, "a connection may wait for at most %d packs", VL_MAX_UNANSWERED);
    else
        vl_workers_add(s->workers, peer, request);
    return VL_OK;
}

/* The socket puts the peer's name before the peer's frames. */
static void serve_message(server *s, const vl_message *message)
{
    vl_peer peer;
    if (message->count < 2 || message->items[0].size > sizeof peer.bytes)
        return;
    peer.size = (uint8_t)message->items[0].size;
    memcpy(peer.bytes, message->items[0].data, peer.size);

    vl_request request;
    vl_reply refusal = {VL_REFUSAL};
    vl_frame frame = message->count == 2 ? message->items[1] : (vl_frame){0};
    if (vl_request_read(frame, &request, &refusal.refusal) != VL_OK ||
        serve_request(s, &peer, &request, &refusal.refusal) != VL_OK) {
        refusal.id = request.id;
        note_refusal(s, &refusal.refusal);
        send_reply(s, &peer, &refusal);
    }
    vl_request_free(&request);
}

/* The socket takes its connections in turn. */
static void serve_messages(server *s, vl_intake *intake)
{
    vl_intake_measure(intake);
    vl_message message = {0};
    for (size_t i = 0; i < REQUESTS_PER_TURN + intake->count && vl_socket_receive(s->socket, 3, &message);
         i++) {
        vl_intake_note(intake, &message);
        serve_message(s, &message);
        vl_message_free(&message);
    }
    if (vl_intake_enforce(intake))
        note_refusal(
            s, &(vl_error){VL_USAGE, "a message was longer than any request, so its sender was cut off"});
}

/* A child shares the trainer's terminal, so it speaks only when it is what limits the run. */
static void report(server *s)
{
    static const char *const stages[VL_STAGES] = {"planning", "preparing samples", "encoding", "sending"};
    double seconds = vl_seconds() - s->reported_at;
    vl_work_done done = vl_workers_done(s->workers);
    double busy = (done.seconds[VL_PLANNING] + done.seconds[VL_PREPARING] + done.seconds[VL_ENCODING]) /
                  (seconds * s->threads);
    int slowest = 0;
    for (int stage = 1; stage < VL_STAGES; stage++)
        slowest = done.seconds[stage] > done.seconds[slowest] ? stage : slowest;
    if (done.packs > 0 && (!s->is_child || busy > saturated_share))
        vl_log("prep: %.1f samples/s, %s/s; %" PRId64
               " packs queued; %d threads, %.0f%% busy; slowest stage: %s, %.1f ms a pack",
               (double)done.samples / seconds, vl_size((double)done.bytes / seconds).text, done.queued_packs,
               s->threads, 100 * VL_MIN(busy, 1), stages[slowest],
               1e3 * done.seconds[slowest] / (double)done.packs);
    if (s->refusals > 0 && !s->is_child)
        vl_warn("refused %" PRId64 " requests; the last: %s", s->refusals, s->refusal.message);
    s->refusals = 0;
    s->reported_at += seconds;
}

static void run(server *s, vl_listener *listener, int ready_event, int stop)
{
    enum { STOP, READY, REQUEST, CONNECTION, GATE };
    zmq_pollitem_t waits[] = {[STOP] = {NULL, stop, ZMQ_POLLIN},
                              [READY] = {NULL, ready_event, ZMQ_POLLIN},
                              [REQUEST] = {s->socket, 0, ZMQ_POLLIN},
                              [CONNECTION] = {listener->intake.monitor.events, -1, ZMQ_POLLIN},
                              [GATE] = {listener->gate, 0, ZMQ_POLLIN}};
    while (!waits[STOP].revents) {
        zmq_poll(waits, listener->gate ? GATE + 1 : GATE,
                 listener->intake.count ? VL_INTAKE_PERIOD_MS : TICK_MS);
        vl_listener_admit(listener);
        eventfd_t events;
        eventfd_read(ready_event, &events);
        for (vl_worker_result *answer; (answer = vl_workers_take(s->workers));
             vl_worker_result_release(answer))
            send_answer(s, answer);
        serve_messages(s, &listener->intake);
        if (vl_seconds() - s->reported_at >=
            (s->is_child ? child_report_period_seconds : report_period_seconds))
            report(s);
    }
    if (!s->is_child)
        report(s);
}

vl_status vl_server_run(const vl_settings *settings, const vl_sample_source *source, vl_listener *listener,
                        int stop, vl_error *err)
{
    const char *log_path = settings->service.decode_log;
    int decode_log = log_path ? open(log_path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666) : -1;
    if (log_path && decode_log < 0)
        return vl_fail_errno(err, "open", log_path);
    int ready_event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    VL_ASSERT(ready_event >= 0);

    server s = {.socket = listener->socket,
                .threads = settings->data.threads > 0 ? (int)settings->data.threads : vl_cpu_count(),
                .is_child = settings->service.parent_fd >= 0,
                .data_id = vl_data_id(&source->index->summary),
                .media_id = vl_media_id(source->index->summary.media_digest),
                .reported_at = vl_seconds()};
    vl_summary_write(&source->index->summary, &s.summary);
    int64_t budget_bytes = settings->service.prefetch_mib * VL_MIB;
    s.workers =
        vl_workers_start(source, &(vl_worker_settings){s.threads, budget_bytes, ready_event, decode_log});
    run(&s, listener, ready_event, stop);

    vl_workers_stop(s.workers);
    vl_listener_close(listener); /* releases the answers that it still holds */
    vl_workers_free(s.workers);
    vl_buffer_free(&s.summary);
    close(ready_event);
    if (decode_log >= 0)
        close(decode_log);
    return VL_OK;
}
