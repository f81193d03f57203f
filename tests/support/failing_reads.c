/* Preloaded, this stands for a failing disk: a file cannot be read while "NAME.fails" lies beside it. */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pread(int fd, void *bytes, size_t size, off_t offset) /* NOLINT: glibc names them otherwise */
{
    static const char suffix[] = ".fails";
    char link[32], path[PATH_MAX + sizeof suffix];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, PATH_MAX);
    memcpy(path + (length > 0 ? length : 0), suffix, sizeof suffix);
    if (access(path, F_OK) != 0)
        return syscall(SYS_pread64, fd, bytes, size, offset);
    errno = EIO;
    return -1;
}
