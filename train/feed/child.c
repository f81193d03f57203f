#include "train/feed/child.h"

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
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHILD_FD = 3, PARTING_SECONDS = 10 };

/* Ranks with the same `node` can reach the same abstract socket. */
typedef struct {
    struct {
        char host[72], boot[40];
        uint64_t network, user;
    } node;
    uint64_t secret[2];
} offer;

static offer make_offer(void)
{
    offer mine = {.node.user = geteuid()};
    gethostname(mine.node.host, sizeof mine.node.host - 1);
    FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (boot) {
        if (!fgets(mine.node.boot, sizeof mine.node.boot, boot))
            memset(mine.node.boot, 0, sizeof mine.node.boot);
        fclose(boot);
    }
    struct stat network;
    if (stat("/proc/self/ns/net", &network) == 0)
        mine.node.network = network.st_ino;
    VL_ASSERT(getentropy(mine.secret, sizeof mine.secret) == 0);
    return mine;
}

static offer first_offer_on_node(vl_ranks *ranks, const offer *mine)
{
    if (!ranks)
        return *mine;
    offer *all = vl_allocate((size_t)vl_ranks_launch(ranks)->size, sizeof *all);
    vl_ranks_gather(ranks, all, mine, sizeof *mine);
    const offer *first = all;
    while (memcmp(&first->node, &mine->node, sizeof mine->node) != 0)
        first++;
    offer chosen = *first;
    free(all);
    return chosen;
}

void vl_child_plan(const vl_settings *settings, vl_ranks *ranks, vl_child *child)
{
    offer mine = make_offer(), chosen = first_offer_on_node(ranks, &mine);
    *child = (vl_child){.ours = memcmp(mine.secret, chosen.secret, sizeof mine.secret) == 0};
    snprintf(child->address, sizeof child->address, "ipc://@vltune-%016" PRIx64 "%016" PRIx64,
             chosen.secret[0], chosen.secret[1]);

    vl_strings *arguments = &child->arguments;
    vl_strings_take(arguments, vl_path_beside_program("vltune-prep"));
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
}

/* The child starts with these signals blocked and leaves them so: a terminal or a scheduler sends them to
 * every process of the job, and the trainer still needs packs to reach the edge of a step. */
static int spawn(vl_child *child, int childs_end)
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

    char **words = vl_allocate(child->arguments.count + 1, sizeof *words);
    memcpy(words, child->arguments.items, child->arguments.count * sizeof *words);
    int fault = posix_spawn(&child->pid, words[0], &actions, &attributes, words, environ);
    free(words);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return fault;
}

vl_status vl_child_start(vl_child *child, vl_error *err)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return vl_fail(err, VL_IO, "cannot make a socket for vltune-prep: %s", strerror(errno));
    int fault = spawn(child, ends[1]);
    close(ends[1]);
    child->socket = ends[0];
    if (!fault)
        return VL_OK;
    close(ends[0]);
    child->pid = 0;
    return vl_fail(err, VL_FAILED, "%s: cannot start it: %s; install it beside this program, or pass --prep",
                   child->arguments.items[0], strerror(fault));
}

static int wait_for_end(vl_child *child)
{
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
}
