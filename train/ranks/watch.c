#include "train/ranks/watch.h"

#include "shared/base/log.h"
#include "shared/base/thread.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

enum { TICK_MS = 100, SOCKET_SECONDS = 5, ABORT_SECONDS = 10, PATIENCE = 10 };
static const double longest_silence_seconds = 60, grace_seconds = 2;

typedef enum { ALIVE, LEAVING, VERDICT } report_kind;

/* A host runs ahead of its GPU, so only `reached` tells which rank the others wait for. */
typedef struct {
    int64_t calls, reached;
    double overrun_limit; /* the seconds that it has waited in vain; 0 within the limit */
} standing;

typedef struct {
    standing standing;
    int32_t kind;
    char text[500];
} report;

typedef struct {
    standing standing;
    double heard;
    bool left;
} peer;

struct vl_watch {
    int rank, size;
    double timeout_seconds, silence_seconds;
    pthread_t thread, device_thread;
    int stop;
    atomic_int_fast64_t calls;
    atomic_bool waiting, patient;

    pthread_mutex_t device_lock; /* taken before `lock` */
    vl_watched_device device;

    pthread_mutex_t lock; /* for the next two */
    vl_device_progress progress;
    vl_error fault;

    /* The thread's own. Its clock stands still while the process does, so a suspended job goes on later. */
    struct pollfd *sockets; /* one for each rank, then `stop` */
    peer *peers;            /* this rank's too */
    double clock, moved, faulted, next_report;
    bool was_patient;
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
    pthread_mutex_lock(&watch->device_lock);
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
    watch->peers[rank] = (peer){message.standing, watch->clock, message.kind == LEAVING};
    if (message.kind == LEAVING) {
        shutdown(watch->sockets[rank].fd, SHUT_WR);
        watch->sockets[rank].fd = -1;
    }
}

/* In a thread of its own: the driver may hold a question up for minutes, as when it pins much memory, and the
 * other ranks would take that for silence. */
static void *look_at_device(void *argument)
{
    vl_watch *watch = argument;
    vl_device_progress progress = {0};
    while (poll(&(struct pollfd){watch->stop, POLLIN}, 1, TICK_MS) <= 0) {
        vl_error fault = {VL_OK};
        pthread_mutex_lock(&watch->device_lock);
        if (watch->device.check)
            watch->device.check(watch->device.context, &progress, &fault);
        else
            progress = (vl_device_progress){0};
        pthread_mutex_unlock(&watch->device_lock);

        pthread_mutex_lock(&watch->lock);
        watch->progress = progress;
        if (watch->fault.status == VL_OK)
            watch->fault = fault;
        pthread_mutex_unlock(&watch->lock);
    }
    return NULL;
}

static void look_at_self(vl_watch *watch)
{
    pthread_mutex_lock(&watch->lock);
    vl_device_progress progress = watch->progress;
    vl_error fault = watch->fault;
    pthread_mutex_unlock(&watch->lock);
    if (fault.status == VL_OK)
        watch->faulted = watch->clock;
    else if (watch->clock - watch->faulted > grace_seconds)
        end_run(watch, "rank %d: %s", watch->rank, fault.message);

    peer *self = &watch->peers[watch->rank];
    int64_t calls = atomic_load(&watch->calls);
    bool waits = progress.unfinished || atomic_load(&watch->waiting), patient = atomic_load(&watch->patient);
    if (!waits || calls != self->standing.calls || patient != watch->was_patient)
        watch->moved = watch->clock;
    watch->was_patient = patient;
    double limit = watch->timeout_seconds * (patient ? PATIENCE : 1);
    self->heard = watch->clock;
    self->standing = (standing){calls, progress.first_unreached ? progress.first_unreached - 1 : calls,
                                watch->clock - watch->moved > limit ? limit : 0};
}

static void judge(vl_watch *watch)
{
    int last = watch->rank;
    standing most = {0};
    for (int rank = 0; rank < watch->size; rank++) {
        const peer *other = &watch->peers[rank];
        if (watch->sockets[rank].fd >= 0 && watch->clock - other->heard > watch->silence_seconds)
            end_run(watch, "rank %d has been silent for %s", rank, vl_duration(watch->silence_seconds).text);
        last = other->standing.reached < watch->peers[last].standing.reached ? rank : last;
        most.calls = VL_MAX(most.calls, other->standing.calls);
        most.reached = VL_MAX(most.reached, other->standing.reached);
        most.overrun_limit = VL_MAX(most.overrun_limit, other->standing.overrun_limit);
    }
    for (int rank = 0; rank < watch->size; rank++)
        if (watch->peers[rank].left && watch->peers[rank].standing.calls < most.calls)
            end_run(watch, "rank %d left the run early", rank);
    if (most.overrun_limit == 0 || (watch->rank != 0 && !watch->peers[0].left))
        return;
    vl_phrase limit = vl_duration(most.overrun_limit);
    const standing *behind = &watch->peers[last].standing;
    if (watch->rank == 0 && behind->reached < most.reached)
        end_run(watch, "%srank %d hangs: the others have waited for it for %s (--ddp_timeout)",
                behind->reached < behind->calls ? "the GPU of " : "", last, limit.text);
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
            tell_all(watch, &(report){self->standing, ALIVE});
            watch->next_report = watch->clock + VL_MIN(watch->silence_seconds / 8, 1);
        }
        judge(watch);
    }
    int64_t calls = atomic_load(&watch->calls);
    tell_all(watch, &(report){{calls, calls}, LEAVING});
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
    pthread_mutex_init(&watch->device_lock, NULL);
    VL_ASSERT(watch->stop >= 0);
    watch->device_thread = vl_thread_start(look_at_device, watch);
    watch->thread = vl_thread_start(keep_watch, watch);
    return watch;
}

void vl_watch_stop(vl_watch *watch)
{
    if (!watch)
        return;
    eventfd_write(watch->stop, 1);
    pthread_join(watch->thread, NULL);
    pthread_join(watch->device_thread, NULL);
    close(watch->stop);
    pthread_mutex_destroy(&watch->device_lock);
    pthread_mutex_destroy(&watch->lock);
    free(watch->sockets);
    free(watch->peers);
    free(watch);
}

int64_t vl_watch_enter(vl_watch *watch)
{
    atomic_store(&watch->waiting, true);
    return atomic_fetch_add(&watch->calls, 1) + 1;
}

void vl_watch_exit(vl_watch *watch)
{
    atomic_store(&watch->waiting, false);
}

void vl_watch_be_patient(vl_watch *watch, bool patient)
{
    atomic_store(&watch->patient, patient);
}

void vl_watch_device(vl_watch *watch, const vl_watched_device *device)
{
    pthread_mutex_lock(&watch->device_lock);
    watch->device = device ? *device : (vl_watched_device){0};
    pthread_mutex_unlock(&watch->device_lock);
}

void vl_watch_give_up(vl_watch *watch, const char *cause)
{
    pthread_mutex_lock(&watch->lock);
    vl_error_set(&watch->fault, VL_FAILED, "%s", cause);
    pthread_mutex_unlock(&watch->lock);
    for (;;)
        pause();
}
