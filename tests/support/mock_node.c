/* For LD_PRELOAD: the slow disk, the small disk and the control groups of a cluster's node.
 *
 *   MOCK_SLOW_PATH, MOCK_WRITE_MS   each write to a file with that in its path takes so long
 *   MOCK_THREADS                    how many threads a process may start
 *   MOCK_PINNED                     if set, fork aborts: it would copy all pinned memory
 *   MOCK_FREE_BYTES                 what every file system has free
 *   MOCK_ROOT                       a folder in which the files about control groups are looked up */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

static long number(const char *variable)
{
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ssize_t pwrite(int fd, const void *bytes, size_t size, off_t offset)
{
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    const char *slow = getenv("MOCK_SLOW_PATH");
    if (slow && readlink(link, path, sizeof path - 1) > 0 && strstr(path, slow))
        usleep((useconds_t)number("MOCK_WRITE_MS") * 1000);
    return syscall(SYS_pwrite64, fd, bytes, size, offset);
}

int statvfs(const char *path, struct statvfs *out)
{
    int (*real)(const char *, struct statvfs *) = dlsym(RTLD_NEXT, "statvfs");
    int result = real(path, out);
    if (result == 0 && number("MOCK_FREE_BYTES"))
        out->f_bavail = (fsblkcnt_t)number("MOCK_FREE_BYTES") / out->f_frsize;
    return result;
}

FILE *fopen(const char *path, const char *mode)
{
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    const char *root = getenv("MOCK_ROOT");
    char moved[PATH_MAX];
    snprintf(moved, sizeof moved, "%s%s", root && strstr(path, "/cgroup") ? root : "", path);
    return real(moved, mode);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument)
{
    static _Atomic long started;
    int (*real)(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *) =
        dlsym(RTLD_NEXT, "pthread_create");
    if (getenv("MOCK_THREADS") && started++ >= number("MOCK_THREADS"))
        return EAGAIN;
    return real(thread, attributes, run, argument);
}

pid_t fork(void)
{
    pid_t (*real)(void) = dlsym(RTLD_NEXT, "fork");
    if (getenv("MOCK_PINNED"))
        abort();
    return real();
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
