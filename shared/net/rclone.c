#include "shared/net/rclone.h"
#include "shared/files/files.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NO_SUCH_FOLDER = 3, NOT_STARTED = 127 }; /* exit statuses */
static const char S3_SCHEME[] = "s3://";

bool vl_is_s3_address(const char *path)
{
    return vl_starts_with(path, S3_SCHEME);
}

char *vl_remote_join(const char *remote, const char *name)
{
    return vl_format("%s%s%s", remote, vl_ends_with(remote, "/") || vl_ends_with(remote, ":") ? "" : "/",
                     name);
}

static void add_place(vl_strings *words, const char *path)
{
    if (!vl_is_s3_address(path)) {
        vl_strings_add(words, path);
        return;
    }
    const char *endpoint = vl_environment("AWS_ENDPOINT_URL_S3", vl_environment("AWS_ENDPOINT_URL", NULL));
    const char *region = vl_environment("AWS_REGION", vl_environment("AWS_DEFAULT_REGION", NULL));
    vl_buffer place = {0};
    vl_buffer_printf(&place, ":s3,env_auth,no_check_bucket,provider=%s", endpoint ? "Other" : "AWS");
    if (endpoint)
        vl_buffer_printf(&place, ",endpoint='%s'", endpoint);
    if (region)
        vl_buffer_printf(&place, ",region='%s'", region);
    vl_buffer_printf(&place, ":%s", path + strlen(S3_SCHEME));
    vl_strings_take(words, place.data);
}

/* rclone gets a process group of its own, so that the Ctrl-C that asks for a last checkpoint does not cut its
 * upload off. It ends with the thread that started it, which posix_spawn cannot arrange; fork would copy
 * every pinned page. */
static pid_t spawn(char *const *words, int output, int messages)
{
    // NOLINTBEGIN(*vfork,*Vfork): until it is replaced, the child only makes system calls
    pid_t child = vfork();
    if (child == 0) {
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        dup2(output, STDOUT_FILENO);
        dup2(messages, STDERR_FILENO);
        execvp(words[0], words);
        _exit(NOT_STARTED);
    }
    // NOLINTEND(*vfork,*Vfork)
    return child;
}

static int run_child(char *const *words, int output, int messages)
{
    pid_t child = spawn(words, output, messages);
    int how = 0;
    while (child > 0 && waitpid(child, &how, 0) < 0 && errno == EINTR)
        continue;
    return child < 0 ? NOT_STARTED : WIFEXITED(how) ? WEXITSTATUS(how) : 128 + WTERMSIG(how);
}

/* Adds the file's lines, and closes it. */
static void take_lines(int file, vl_strings *lines)
{
    vl_buffer text = {0};
    size_t size = (size_t)VL_MAX(lseek(file, 0, SEEK_END), 0);
    if (pread(file, vl_buffer_extend(&text, size), size, 0) == (ssize_t)size)
        vl_strings_split(lines, text.data, "\n");
    vl_buffer_free(&text);
    close(file);
}

/* Runs `rclone VERB --filter RULE... -- FROM [TO]`. */
static vl_status run(const char *verb, const char *const *rules, const char *from, const char *to,
                     vl_strings *output, vl_error *err)
{
    vl_strings words = {0}, messages = {0};
    vl_strings_split(&words, "rclone --quiet --retries=1 --low-level-retries=3", " ");
    vl_strings_split(&words, verb, " ");
    for (; rules && *rules; rules++)
        vl_strings_take(&words, vl_format("--filter=%s", *rules));
    vl_strings_add(&words, "--");
    add_place(&words, from);
    if (to)
        add_place(&words, to);
    VL_PUSH(&words, NULL);

    int output_file = memfd_create("output", MFD_CLOEXEC),
        messages_file = memfd_create("messages", MFD_CLOEXEC);
    int exit_status = run_child(words.items, output_file, messages_file);
    take_lines(output_file, output ? output : &messages);
    take_lines(messages_file, &messages);

    vl_status status = VL_OK;
    if (exit_status == NOT_STARTED)
        status = vl_fail(err, VL_FAILED, "remote storage needs the rclone program on PATH; install it");
    else if (exit_status != 0 && !(output && exit_status == NO_SUCH_FOLDER))
        status = vl_fail(err, VL_IO, "cannot %s %s%s%s: rclone says: %s", to ? "copy" : "list", from,
                         to ? " to " : "", to ? to : "", messages.count ? messages.items[0] : "nothing");
    vl_strings_free(&messages);
    vl_strings_free(&words);
    return status;
}

vl_status vl_remote_list(const char *remote, const char *pattern, vl_strings *names, vl_error *err)
{
    char *rule = vl_format("+ %s", pattern);
    vl_status status =
        run("lsf --recursive --files-only", (const char *[]){rule, "- *", NULL}, remote, NULL, names, err);
    free(rule);
    vl_strings_sort(names);
    return status;
}

vl_status vl_remote_copy(const char *from, const char *to, const char *const *rules, vl_error *err)
{
    return run("copy", rules, from, to, NULL, err);
}

vl_status vl_remote_copy_file(const char *from, const char *to, vl_error *err)
{
    return run("copyto", NULL, from, to, NULL, err);
}
