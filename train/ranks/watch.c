#include "train/ranks/watch.h"

#include "shared/base/log.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

enum { TICK_MS = 100, SOCKET_SECONDS = 5, ABORT_SECONDS = 10 };
static const double longest_silence_seconds = 60, grace_seconds = 2;

typedef enum { ALIVE, STALLED, LEAVING, VERDICT } report_kind;

typedef struct {
    int64_t calls;
    int32_t kind;
    char text[500];
} report;

typedef struct {
    int64_t calls;
    double heard;
    bool stalled, left;
} peer;

struct vl_watch {
    int rank, size;
    double timeout_seconds, silence_seconds;
    pthread_t thread;
    int stop;
    atomic_int_fast64_t calls;
    atomic_bool waiting;

    pthread_mutex_t lock; /* for the next two */
    vl_watched_device device;
    vl_error fault;

    /* The thread's own. Its clock stands still while the process does, so a suspended job goes on later. */
    struct pollfd *sockets; /* one for each rank, then `stop` */
    peer *peers;            /* this rank's too */
    double clock, moved, faulted, next_report;
};

static void tell_all(const vl_watch *watch, const report *message)
{
    for (int rank = 0; rank < watch->size; rank++)
        if (watch->sockets[rank].fd >= 0)
            vl_link_send(watch->sockets[rank].fd, message, sizeof *message);
}

/* Closing a socket with unread bytes resets it, and the peer might then lose what was sent last. */
static void let_peers_read(const vl_watch *watch)
{
    double deadline = vl_seconds() + 1;
    for (int rank = 0; rank < watch->size; rank++)
        if (watch->sockets[rank].fd >= 0)
            shutdown(watch->sockets[rank].fd, SHUT_WR);
    for (int rank = 0; rank < watch->size; rank++) {
        struct pollfd socket = watch->sockets[rank];
        char unread[sizeof(report)];
        while (socket.fd >= 0 && vl_seconds() < deadline)
            if (poll(&socket, 1, TICK_MS) > 0 && recv(socket.fd, unread, sizeof unread, 0) <= 0)
                break;
    }
}

__attribute__((noreturn)) VL_PRINTF(2) static void end_run(vl_watch *watch, const char *format, ...)
{
    report verdict = {.kind = VERDICT};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(verdict.text, sizeof verdict.text, format, arguments);
    va_end(arguments);
    vl_log("error: %s; rank %d stops, and the same command resumes from the last checkpoint", verdict.text,
           watch->rank);
    alarm(ABORT_SECONDS); /* ends the process if the abort hangs */
    tell_all(watch, &verdict);
    let_peers_read(watch);
    pthread_mutex_lock(&watch->lock);
    if (watch->device.abort)
        watch->device.abort(watch->device.context);
    _exit(vl_exit_code(VL_FAILED));
}

static void hear(vl_watch *watch, int rank)
{
    report message;
    if (!vl_link_receive(watch->sockets[rank].fd, &message, sizeof message))
        end_run(watch, "rank %d died", rank);
    message.text[sizeof message.text - 1] = '\0';
    if (message.kind == VERDICT)
        end_run(watch, "%s", message.text);
    watch->peers[rank] =
        (peer){message.calls, watch->clock, message.kind == STALLED, message.kind == LEAVING};
    if (message.kind == LEAVING) {
        shutdown(watch->sockets[rank].fd, SHUT_WR);
        watch->sockets[rank].fd = -1;
    }
}

static void look_at_self(vl_watch *watch)
{
    bool unfinished = false;
    pthread_mutex_lock(&watch->lock);
    if (watch->device.check && watch->fault.status == VL_OK)
        watch->device.check(watch->device.context, &unfinished, &watch->fault);
    vl_error fault = watch->fault;
    pthread_mutex_unlock(&watch->lock);
    if (fault.status == VL_OK)
        watch->faulted = watch->clock;
    else if (watch->clock - watch->faulted > grace_seconds)
        end_run(watch, "rank %d: %s", watch->rank, fault.message);

    peer *self = &watch->peers[watch->rank];
    int64_t calls = atomic_load(&watch->calls);
    if (calls != self->calls || !(unfinished || atomic_load(&watch->waiting)))
        watch->moved = watch->clock;
    *self = (peer){calls, watch->clock, watch->clock - watch->moved > watch->timeout_seconds, false};
}

static void judge(vl_watch *watch)
{
    int last = watch->rank, first = watch->rank;
    bool stalled = false;
    for (int rank = 0; rank < watch->size; rank++) {
        const peer *other = &watch->peers[rank];
        if (watch->sockets[rank].fd >= 0 && watch->clock - other->heard > watch->silence_seconds)
            end_run(watch, "rank %d has been silent for %s", rank, vl_duration(watch->silence_seconds).text);
        last = other->calls < watch->peers[last].calls ? rank : last;
        first = other->calls > watch->peers[first].calls ? rank : first;
        stalled |= other->stalled;
    }
    for (int rank = 0; rank < watch->size; rank++)
        if (watch->peers[rank].left && watch->peers[rank].calls < watch->peers[first].calls)
            end_run(watch, "rank %d left the run early", rank);
    if (!stalled || (watch->rank != 0 && !watch->peers[0].left))
        return;
    vl_phrase limit = vl_duration(watch->timeout_seconds);
    if (watch->rank == 0 && watch->peers[last].calls < watch->peers[first].calls)
        end_run(watch, "rank %d hangs: the others have waited for it for %s (--ddp_timeout)", last,
                limit.text);
    end_run(watch, "a collective has not finished within %s (--ddp_timeout): a GPU or the network hangs",
            limit.text);
}

static void *keep_watch(void *argument)
{
    vl_watch *watch = argument;
    const peer *self = &watch->peers[watch->rank];
    while (!watch->sockets[watch->size].revents) {
        double before = vl_seconds();
        int ready = poll(watch->sockets, (nfds_t)watch->size + 1, TICK_MS);
        double passed = vl_seconds() - before;
        watch->clock += VL_MIN(passed, 2e-3 * TICK_MS);
        for (int rank = 0; ready > 0 && rank < watch->size; rank++)
            if (watch->sockets[rank].revents)
                hear(watch, rank);
        look_at_self(watch);
        if (watch->clock >= watch->next_report) {
            tell_all(watch, &(report){.calls = self->calls, .kind = self->stalled ? STALLED : ALIVE});
            watch->next_report = watch->clock + VL_MIN(watch->silence_seconds / 8, 1);
        }
        judge(watch);
    }
    tell_all(watch, &(report){.calls = atomic_load(&watch->calls), .kind = LEAVING});
    let_peers_read(watch);
    return NULL;
}

vl_watch *vl_watch_start(const vl_launch *launch, const vl_link *links, double timeout_seconds)
{
    vl_watch *watch = vl_allocate(1, sizeof *watch);
    watch->rank = launch->rank;
    watch->size = launch->size;
    watch->timeout_seconds = timeout_seconds;
    /* Below the time limit, so that a frozen rank is named for its silence. */
    watch->silence_seconds = VL_MIN(timeout_seconds * 0.75, longest_silence_seconds);
    watch->peers = vl_allocate((size_t)launch->size, sizeof *watch->peers);
    watch->sockets = vl_allocate((size_t)launch->size + 1, sizeof *watch->sockets);
    for (int rank = 0; rank < launch->size; rank++) {
        watch->sockets[rank] = (struct pollfd){links[rank].sockets[VL_WATCH_CHANNEL], POLLIN};
        if (watch->sockets[rank].fd >= 0)
            vl_link_tune(watch->sockets[rank].fd, SOCKET_SECONDS);
    }
    watch->stop = eventfd(0, EFD_CLOEXEC);
    watch->sockets[launch->size] = (struct pollfd){watch->stop, POLLIN};
    pthread_mutex_init(&watch->lock, NULL);
    VL_ASSERT(watch->stop >= 0);
    VL_ASSERT(pthread_create(&watch->thread, NULL, keep_watch, watch) == 0);
    return watch;
}

void vl_watch_stop(vl_watch *watch)
{
    if (!watch)
        return;
    eventfd_write(watch->stop, 1);
    pthread_join(watch->thread, NULL);
    close(watch->stop);
    pthread_mutex_destroy(&watch->lock);
    free(watch->sockets);
    free(watch->peers);
    free(watch);
}

void vl_watch_enter(vl_watch *watch)
{
    atomic_fetch_add(&watch->calls, 1);
    atomic_store(&watch->waiting, true);
}

void vl_watch_exit(vl_watch *watch)
{
    atomic_store(&watch->waiting, false);
}

void vl_watch_device(vl_watch *watch, const vl_watched_device *device)
{
    pthread_mutex_lock(&watch->lock);
    watch->device = device ? *device : (vl_watched_device){0};
    pthread_mutex_unlock(&watch->lock);
}

void vl_watch_give_up(vl_watch *watch, const char *cause)
{
    pthread_mutex_lock(&watch->lock);
    vl_error_set(&watch->fault, VL_FAILED, "%s", cause);
    pthread_mutex_unlock(&watch->lock);
    for (;;)
        pause();
}
