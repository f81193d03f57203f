#include "train/rewards/judge.h"

#include "shared/base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LONGEST_LINE = VL_MIB, POLL_MS = 100, PARTING_SECONDS = 2 };

struct vl_judge {
    pid_t pid; /* also of its process group, which the terminal's signals so do not reach */
    int input, output;
    double timeout_seconds;
    const atomic_bool *stop;
    vl_buffer unread;
    bool has_failed;
};

static int spawn(char *const *words, int input, int output, pid_t *pid)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    sigset_t ignored;
    sigemptyset(&ignored);
    sigaddset(&ignored, SIGPIPE);
    sigaddset(&ignored, SIGXFSZ);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &ignored);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
    int fault = posix_spawnp(pid, words[0], &actions, &attributes, words, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return fault;
}

vl_status vl_judge_start(char *const *words, double timeout_seconds, const atomic_bool *stop, vl_judge **out,
                         vl_error *err)
{
    int input[2] = {-1, -1}, output[2] = {-1, -1};
    pid_t pid = 0;
    int fault = pipe2(input, O_CLOEXEC) != 0 || pipe2(output, O_CLOEXEC) != 0
                    ? errno
                    : spawn(words, input[0], output[1], &pid);
    close(input[0]);
    close(output[1]);
    if (fault) {
        close(input[1]);
        close(output[0]);
        return vl_fail(err, VL_FAILED, "cannot start %s: %s", words[0], strerror(fault));
    }
    fcntl(input[1], F_SETFL, O_NONBLOCK);
    *out = vl_duplicate(&(vl_judge){pid, input[1], output[0], timeout_seconds, stop}, sizeof **out);
    return VL_OK;
}

/* Gives it a moment to end. It is not reaped, so that its group's number stays its own. */
static siginfo_t await_end(const vl_judge *judge)
{
    siginfo_t end = {0};
    double deadline = vl_seconds() + PARTING_SECONDS;
    while (waitid(P_PID, (id_t)judge->pid, &end, WEXITED | WNOHANG | WNOWAIT) == 0 && !end.si_pid &&
           vl_seconds() < deadline)
        vl_sleep_ms(5);
    return end;
}

void vl_judge_end(vl_judge *judge)
{
    if (!judge)
        return;
    close(judge->input);
    close(judge->output);
    if (!judge->has_failed)
        await_end(judge);
    kill(-judge->pid, SIGKILL);
    waitpid(judge->pid, NULL, 0);
    vl_buffer_free(&judge->unread);
    free(judge);
}

static vl_status explain_end(const vl_judge *judge, vl_error *err)
{
    siginfo_t end = await_end(judge);
    if (*judge->stop)
        return vl_fail(err, VL_STOPPED, "Stopped by a signal");
    if (!end.si_pid)
        return vl_fail(err, VL_FAILED, "it closed its output before it had replied");
    return vl_fail(err, VL_FAILED, "it ended with %s %d before it had replied, and what it said stands above",
                   end.si_code == CLD_EXITED ? "status" : "signal", end.si_status);
}

static vl_status take_reply(const char *line, size_t size, json_t *replies, vl_error *err)
{
    json_t *reply = json_loadb(line, size, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL);
    if (json_array_append_new(replies, reply) != 0)
        return vl_fail(err, VL_FAILED,
                       "it printed '%.*s', which is not JSON; its other output belongs on standard error",
                       (int)VL_MIN(size, 200), line);
    const char *error = json_string_value(json_object_get(reply, "error"));
    return error ? vl_fail(err, VL_FAILED, "%.1200s", error) : VL_OK;
}

static vl_status receive(vl_judge *judge, json_t *replies, vl_error *err)
{
    char bytes[16 * VL_KIB];
    ssize_t size = read(judge->output, bytes, sizeof bytes);
    if (size <= 0)
        return size < 0 && errno == EINTR ? VL_OK : explain_end(judge, err);
    vl_buffer *unread = &judge->unread;
    vl_buffer_append(unread, bytes, (size_t)size);
    size_t taken = 0;
    for (const char *end; (end = memchr(unread->data + taken, '\n', unread->size - taken));
         taken = (size_t)(end - unread->data) + 1)
        VL_TRY(take_reply(unread->data + taken, (size_t)(end - unread->data) - taken, replies, err));
    memmove(unread->data, unread->data + taken, unread->size - taken);
    vl_buffer_truncate(unread, unread->size - taken);
    return unread->size > LONGEST_LINE ? vl_fail(err, VL_FAILED, "it printed a line of over a megabyte")
                                       : VL_OK;
}

static vl_status exchange(vl_judge *judge, const vl_buffer *lines, size_t count, json_t *replies,
                          vl_error *err)
{
    size_t sent = 0;
    bool is_deaf = false; /* its output then tells why */
    for (double heard_at = vl_seconds(); json_array_size(replies) < count;) {
        if (*judge->stop)
            return vl_fail(err, VL_STOPPED, "Stopped by a signal");
        if (vl_seconds() - heard_at > judge->timeout_seconds)
            return vl_fail(
                err, VL_FAILED,
                "it gave no reply for %g s, after %zu of %zu; a program must flush each line, and a slow one "
                "needs a higher --reward_timeout",
                judge->timeout_seconds, json_array_size(replies), count);
        struct pollfd ends[] = {{judge->output, POLLIN},
                                {sent < lines->size && !is_deaf ? judge->input : -1, POLLOUT}};
        poll(ends, VL_COUNT(ends), POLL_MS);
        size_t before = json_array_size(replies);
        if (ends[0].revents)
            VL_TRY(receive(judge, replies, err));
        if (json_array_size(replies) > before)
            heard_at = vl_seconds();
        if (json_array_size(replies) && !sent && lines->size)
            return vl_fail(err, VL_FAILED, "it printed a line that replies to no answer");
        ssize_t size = ends[1].revents ? write(judge->input, lines->data + sent, lines->size - sent) : 0;
        is_deaf |= size < 0 && errno == EPIPE;
        sent += (size_t)VL_MAX(size, 0);
    }
    if (json_array_size(replies) > count || sent < lines->size)
        return vl_fail(err, VL_FAILED, "it printed more lines than it had read; each answer gets one");
    return VL_OK;
}

vl_status vl_judge_ask(vl_judge *judge, const vl_buffer *lines, size_t count, json_t *replies, vl_error *err)
{
    vl_status status = exchange(judge, lines, count, replies, err);
    judge->has_failed |= status != VL_OK;
    return status;
}
