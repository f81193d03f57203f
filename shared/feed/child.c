#include "shared/feed/child.h"

#include "shared/base/log.h"
#include "shared/files/files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* Linux takes 128 KiB in one argument, and as little as that in all of them. */
enum { CHILD_FD = 3, FLAGS_FD = 4, LONGEST_ARGUMENT = 8 * VL_KIB };
enum { PARTING_SECONDS = 10 };

static void choose_address(const vl_feed_ranks *ranks, vl_child *child)
{
    uint64_t secret[2];
    VL_ASSERT(getentropy(secret, sizeof secret) == 0);
    if (ranks->size > 1) {
        vl_buffer all = {0};
        ranks->concatenate(ranks->context, &all, secret, sizeof secret);
        memcpy(secret, all.data + (size_t)ranks->first_on_node * sizeof secret, sizeof secret);
        vl_buffer_free(&all);
    }
    snprintf(child->address, sizeof child->address, "ipc://@vltune-%016" PRIx64 "%016" PRIx64, secret[0],
             secret[1]);
}

/* Such as a list of thousands of files. */
static void set_long_flags_aside(vl_child *child)
{
    vl_strings *arguments = &child->arguments;
    size_t kept = 0;
    for (size_t i = 0; i < arguments->count; i++) {
        char *word = arguments->items[i];
        if (strlen(word) <= LONGEST_ARGUMENT) {
            arguments->items[kept++] = word;
            continue;
        }
        vl_buffer_append(&child->long_flags, word, strlen(word) + 1);
        free(word);
    }
    arguments->count = kept;
    if (child->long_flags.size)
        vl_strings_take(arguments, vl_format("--flags_fd=%d", FLAGS_FD));
}

void vl_child_plan(const vl_settings *settings, const vl_feed_setup *setup, vl_child *child)
{
    const vl_feed_ranks *ranks = &setup->ranks;
    *child = (vl_child){.ours = ranks->rank == ranks->first_on_node, .cpus = ranks->cpus};
    choose_address(ranks, child);

    vl_strings *arguments = &child->arguments;
    vl_strings_take(arguments, setup->prep_program ? vl_copy_text(setup->prep_program)
                                                   : vl_path_beside_program("vltune-prep"));
    vl_strings_add(arguments, "serve");
    vl_settings_to_flags(settings, VL_MODEL_OPTIONS, VL_PRESET, arguments);
    /* A cache need not have been built with a recipe's defaults. */
    vl_settings_to_flags(settings, VL_DATA_OPTIONS, settings->service.lmdb ? VL_BY_USER : VL_PRESET,
                         arguments);
    vl_strings_take(arguments, vl_format("--bind=%s", child->address));
    vl_strings_take(arguments, vl_format("--parent_fd=%d", CHILD_FD));
    if (settings->service.lmdb)
        vl_strings_take(arguments, vl_format("--lmdb=%s", settings->service.lmdb));
    if (settings->service.decode_log)
        vl_strings_take(arguments, vl_format("--decode_log=%s", settings->service.decode_log));
    set_long_flags_aside(child);
}

/* The child starts with these signals blocked and leaves them so: a terminal or a scheduler sends them to
 * every process of the job, and the trainer still needs packs to reach the edge of a step. */
static int spawn(vl_child *child, int childs_end, int flags_file)
{
    static const int spared[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2};
    sigset_t blocked;
    sigemptyset(&blocked);
    for (size_t i = 0; i < VL_COUNT(spared); i++)
        sigaddset(&blocked, spared[i]);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, childs_end, CHILD_FD);
    posix_spawn_file_actions_adddup2(&actions, flags_file, FLAGS_FD);

    char **words = vl_allocate(child->arguments.count + 1, sizeof *words);
    memcpy(words, child->arguments.items, child->arguments.count * sizeof *words);
    /* It takes its CPUs from the thread that starts it. */
    cpu_set_t own;
    bool widened = sched_getaffinity(0, sizeof own, &own) == 0 &&
                   sched_setaffinity(0, sizeof child->cpus, &child->cpus) == 0;
    int fault = posix_spawn(&child->pid, words[0], &actions, &attributes, words, environ);
    if (widened)
        sched_setaffinity(0, sizeof own, &own);
    free(words);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return fault;
}

static vl_status start_with(vl_child *child, int flags_file, vl_error *err)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return vl_fail(err, VL_IO, "cannot make a socket for vltune-prep: %s", strerror(errno));
    int fault = spawn(child, ends[1], flags_file);
    close(ends[1]);
    child->socket = ends[0];
    if (!fault)
        return VL_OK;
    close(ends[0]);
    child->pid = 0;
    return vl_fail(err, VL_FAILED, "%s: cannot start it: %s%s", child->arguments.items[0], strerror(fault),
                   fault == ENOENT ? "; install it beside this program, or pass --prep" : "");
}

vl_status vl_child_start(vl_child *child, vl_error *err)
{
    static const char name[] = "the flags for vltune-prep";
    int first = memfd_create("flags", MFD_CLOEXEC);
    if (first < 0)
        return vl_fail_errno(err, "create", name);
    int file =
        fcntl(first, F_DUPFD_CLOEXEC, FLAGS_FD); /* CHILD_FD is replaced before this one is passed on */
    close(first);
    vl_status status = vl_write_at(file, name, child->long_flags.data, child->long_flags.size, 0, err);
    if (status == VL_OK)
        status = start_with(child, file, err);
    close(file);
    return status;
}

static int wait_for_end(vl_child *child)
{
    shutdown(child->socket, SHUT_RDWR); /* a fork of this process may hold it too */
    close(child->socket);
    int how = 0;
    for (double deadline = vl_seconds() + PARTING_SECONDS; waitpid(child->pid, &how, WNOHANG) == 0;
         vl_sleep_ms(2))
        if (vl_seconds() > deadline) {
            kill(child->pid, SIGKILL);
            break; /* it may be stuck in the kernel, on a dead mount */
        }
    child->pid = 0;
    return how;
}

bool vl_child_reap(vl_child *child, vl_error *err)
{
    char report[1 + sizeof err->message] = "";
    while (recv(child->socket, report, sizeof report - 1, 0) < 0 && errno == EINTR)
        continue;
    int how = wait_for_end(child);
    if (report[0] > VL_OK && report[0] <= VL_IO)
        vl_error_set(err, (vl_status)report[0], "%s", report + 1);
    else if (WIFSIGNALED(how))
        vl_error_set(err, VL_IO, "vltune-prep was ended by signal %d (%s)", WTERMSIG(how),
                     strsignal(WTERMSIG(how)));
    else
        vl_error_set(err, VL_FAILED, "vltune-prep ended with status %d", WEXITSTATUS(how));
    return !report[0] && WIFSIGNALED(how);
}

void vl_child_close(vl_child *child)
{
    if (child->pid)
        wait_for_end(child);
    vl_strings_free(&child->arguments);
    vl_buffer_free(&child->long_flags);
}
