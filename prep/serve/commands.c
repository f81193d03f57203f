#include "prep/serve/commands.h"

#include "prep/serve/server.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"
#include "shared/files/files.h"
#include "shared/options/program/program.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

enum { PARTING_MS = 5000 };

/* Ends the process once `stop` can be read: at once while it indexes, and else if it has not wound up in
 * time. */
typedef struct {
    int stop, finished;
    atomic_bool serving;
    pthread_t thread;
} guard;

static void *keep_guard(void *argument)
{
    guard *g = argument;
    struct pollfd waits[] = {{g->finished, POLLIN}, {g->stop, POLLIN}};
    while (poll(waits, VL_COUNT(waits), -1) <= 0)
        continue;
    if (poll(waits, 1, atomic_load(&g->serving) ? PARTING_MS : 0) <= 0)
        _exit(0);
    return NULL;
}

/* Before any thread starts, since each inherits the mask. */
static int open_stop_signals(void)
{
    /* A scheduler's warning is for the trainers, which need packs until they have saved. */
    signal(SIGUSR1, SIG_IGN);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    return signalfd(-1, &signals, SFD_CLOEXEC);
}

static vl_status serve(const vl_settings *settings, guard *g, vl_error *err)
{
    vl_listener listener;
    vl_sample_source source = {0};
    vl_status status = vl_listener_open(&settings->service, &listener, err);
    if (status == VL_OK)
        status = vl_sample_source_open(settings, &source, err);
    if (status == VL_OK) {
        atomic_store(&g->serving, true);
        if (settings->service.parent_fd < 0) {
            vl_summary_log(&source.index->summary);
            vl_log("serving at %s%s", listener.address, listener.gate ? ", to the allowed clients only" : "");
            printf("%s\n", listener.address);
            fflush(stdout);
        }
        status = vl_server_run(settings, &source, &listener, g->stop, err);
    }
    vl_listener_close(&listener);
    vl_sample_source_close(&source);
    return status;
}

/* A byte of status, then the message. The trainer prints it, so that the user reads it once. */
static void hand_error_to_parent(int parent, vl_error *err)
{
    vl_buffer report = {0};
    vl_buffer_printf(&report, "%c%s", err->status, err->message);
    if (send(parent, report.data, report.size, MSG_NOSIGNAL) == (ssize_t)report.size)
        err->message[0] = '\0';
    vl_buffer_free(&report);
}

/* Each flag in the file ends with a NUL. */
static vl_status read_long_flags(vl_settings *settings, vl_error *err)
{
    int file = (int)settings->service.flags_fd;
    if (file < 0)
        return VL_OK;
    vl_buffer text = {0};
    vl_strings flags = {0};
    size_t size = (size_t)VL_MAX(lseek(file, 0, SEEK_END), 0);
    vl_status status = vl_read_at(file, "--flags_fd", vl_buffer_extend(&text, size), size, 0, err);
    for (size_t at = 0; status == VL_OK && at < size; at += strlen(text.data + at) + 1)
        vl_strings_add(&flags, text.data + at);
    if (status == VL_OK)
        status = vl_settings_parse(settings, (int)flags.count, flags.items, err);
    vl_strings_free(&flags);
    vl_buffer_free(&text);
    return status;
}

vl_status vl_serve_command(vl_settings *settings, vl_error *err)
{
    int parent = (int)settings->service.parent_fd;
    guard g = {.stop = parent >= 0 ? parent : open_stop_signals(), .finished = eventfd(0, EFD_CLOEXEC)};
    if (g.stop < 0 || g.finished < 0)
        return vl_fail(err, VL_FAILED, "cannot wait for signals: %s", strerror(errno));
    g.thread = vl_thread_start(keep_guard, &g);
    vl_status status = read_long_flags(settings, err);
    if (status == VL_OK)
        status = serve(settings, &g, err);
    eventfd_write(g.finished, 1);
    pthread_join(g.thread, NULL);
    if (status != VL_OK && parent >= 0)
        hand_error_to_parent(parent, err);
    close(g.finished);
    close(g.stop);
    return status;
}

vl_status vl_keygen_command(vl_settings *settings, vl_error *err)
{
    const char *folder = settings->training.output_dir;
    VL_TRY(vl_keys_make(folder, err));
    vl_log("wrote the keys to %s; pass that folder to both programs as --keys\n"
           "a prep host needs server.secret and allowed_clients; a trainer needs client.secret and "
           "server.public",
           folder);
    return VL_OK;
}
