/* Preloaded, this stands for a network mount. MOUNT_LOCKS=fail refuses locks, MOUNT_LOCKS=pretend grants them
 * to everyone, and MOUNT_LINKS=fail refuses links. Sleeps take a hundredth of their time. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int flock(int fd, int operation)
{
    const char *locks = getenv("MOUNT_LOCKS");
    if (!locks)
        return (int)syscall(SYS_flock, fd, operation);
    errno = ENOSYS;
    return locks[0] == 'p' ? 0 : -1;
}

int symlink(const char *from, const char *to)
{
    if (!getenv("MOUNT_LINKS"))
        return symlinkat(from, AT_FDCWD, to);
    errno = EPERM;
    return -1;
}

int nanosleep(const struct timespec *time, struct timespec *left) /* NOLINT: glibc names them otherwise */
{
    long shorter = time->tv_sec * 10000000 + time->tv_nsec / 100;
    return (int)syscall(SYS_nanosleep, &(struct timespec){shorter / 1000000000, shorter % 1000000000}, left);
}
