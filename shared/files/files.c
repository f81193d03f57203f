#include "shared/files/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>
#include <xxhash.h>

vl_status vl_fail_errno(vl_error *err, const char *verb, const char *path)
{
    int cause = errno;
    if (cause == ENOENT || cause == ENOTDIR || cause == EISDIR || cause == ENAMETOOLONG || cause == ELOOP)
        return vl_fail(err, VL_BAD_DATA, "%s: cannot %s: %s", path, verb, strerror(cause));
    return vl_fail(err, VL_IO, "%s: cannot %s: %s", path, verb, strerror(cause));
}

char *vl_path_expand_home(const char *path)
{
    if (path[0] != '~')
        return vl_copy_text(path);
    const char *rest = strchrnul(path, '/');
    char *home = vl_duplicate(path, (size_t)(rest - path));
    glob_t found = {0};
    bool known = glob(home, GLOB_TILDE_CHECK | GLOB_NOCHECK, NULL, &found) == 0;
    char *expanded = vl_format("%s%s", known ? found.gl_pathv[0] : home, rest);
    globfree(&found);
    free(home);
    return expanded;
}

char *vl_path_join(const char *folder, const char *name)
{
    if (name[0] == '/' || !folder[0])
        return vl_copy_text(name);
    return vl_format("%s%s%s", folder, vl_ends_with(folder, "/") ? "" : "/", name);
}

const char *vl_path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

char *vl_path_folder(const char *path)
{
    size_t size = (size_t)(vl_path_name(path) - path);
    return size == 0 ? vl_copy_text(".") : vl_duplicate(path, VL_MAX(size - 1, 1));
}

char *vl_path_beside_program(const char *name)
{
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0)
        return vl_copy_text(name);
    char *folder = vl_path_folder(program);
    char *path = vl_path_join(folder, name);
    free(folder);
    return path;
}

const char *vl_environment(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

char *vl_user_cache_folder(const char *name)
{
    const char *cache = vl_environment("XDG_CACHE_HOME", NULL);
    if (cache)
        return vl_path_join(cache, name);
    return vl_format("%s/.cache/%s", vl_environment("HOME", "."), name);
}

bool vl_is_file(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISREG(facts.st_mode);
}

bool vl_is_folder(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

bool vl_folder_has(const char *folder, const char *file)
{
    char *path = vl_path_join(folder, file);
    bool found = vl_is_file(path);
    free(path);
    return found;
}

bool vl_is_same_path(const char *one, const char *other)
{
    struct stat a, b;
    return stat(one, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

vl_status vl_read_at(int fd, const char *path, void *bytes, size_t size, int64_t offset, vl_error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(fd, (char *)bytes + done, size - done, offset + (int64_t)done);
        if (count == 0)
            return vl_fail(err, VL_BAD_DATA, "%s: the file is cut off before byte %" PRId64, path,
                           offset + (int64_t)size);
        if (count < 0 && errno != EINTR)
            return vl_fail_errno(err, "read", path);
        done += (size_t)VL_MAX(count, 0);
    }
    return VL_OK;
}

vl_status vl_write_at(int fd, const char *path, const void *bytes, size_t size, int64_t offset, vl_error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(fd, (const char *)bytes + done, size - done, offset + (int64_t)done);
        if (count < 0 && errno != EINTR)
            return vl_fail_errno(err, "write", path);
        done += (size_t)VL_MAX(count, 0);
    }
    return VL_OK;
}

static vl_status read_open_file(int fd, const char *path, size_t max_bytes, vl_buffer *out, vl_error *err)
{
    struct stat facts;
    if (fstat(fd, &facts) != 0)
        return vl_fail_errno(err, "read", path);
    if (!S_ISREG(facts.st_mode))
        return vl_fail(err, VL_BAD_DATA, "%s: not a regular file", path);
    size_t size = (size_t)facts.st_size;
    if (size > max_bytes)
        return vl_fail(err, VL_BAD_DATA, "%s: %zu bytes is over the limit of %zu", path, size, max_bytes);
    vl_buffer_truncate(out, 0);
    return vl_read_at(fd, path, vl_buffer_extend(out, size), size, 0, err);
}

vl_status vl_file_read(const char *path, size_t max_bytes, vl_buffer *out, vl_error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not block the open */
    if (fd < 0)
        return vl_fail_errno(err, "open", path);
    vl_status status = read_open_file(fd, path, max_bytes, out, err);
    close(fd);
    return status;
}

int64_t vl_file_number(const char *path, const char *label)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    int64_t number = -1;
    for (char line[256], *end; number < 0 && fgets(line, sizeof line, file);) {
        if (!vl_starts_with(line, label))
            continue;
        int64_t value = strtoll(line + strlen(label), &end, 10);
        number = end > line + strlen(label) ? value : -1;
    }
    fclose(file);
    return number;
}

char *vl_path_partial(const char *path)
{
    uint64_t unique = 0;
    VL_ASSERT(getentropy(&unique, sizeof unique) == 0);
    return vl_format("%s.%016" PRIx64 ".partial", path, unique);
}

static bool is_partial(const char *name)
{
    const size_t digits = 16, tail = digits + strlen(".partial"), size = strlen(name);
    return size > tail && vl_ends_with(name, ".partial") && name[size - tail - 1] == '.' &&
           strspn(name + size - tail, "0123456789abcdef") == digits;
}

void vl_folder_list_partial(const char *folder, const char *prefix, vl_strings *paths)
{
    vl_strings names = {0};
    vl_error ignored;
    vl_folder_list(folder, &names, &ignored);
    for (size_t i = 0; i < names.count; i++)
        if (vl_starts_with(names.items[i], prefix) && is_partial(names.items[i]))
            vl_strings_take(paths, vl_path_join(folder, names.items[i]));
    vl_strings_free(&names);
}

vl_status vl_publish(const char *partial, const char *path, vl_error *err)
{
    if (rename(partial, path) != 0)
        return vl_fail_errno(err, "create", path);
    char *folder = vl_path_folder(path);
    vl_status status = vl_folder_sync(folder, err);
    free(folder);
    return status;
}

vl_status vl_file_write(const char *path, const void *bytes, size_t size, vl_error *err)
{
    char *partial = vl_path_partial(path);
    int fd = open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    vl_status status =
        fd < 0 ? vl_fail_errno(err, "create", path) : vl_write_at(fd, path, bytes, size, 0, err);
    if (status == VL_OK && fsync(fd) != 0)
        status = vl_fail_errno(err, "write", path);
    if (fd >= 0)
        close(fd);
    if (status == VL_OK)
        status = vl_publish(partial, path, err);
    if (status != VL_OK)
        unlink(partial);
    free(partial);
    return status;
}

vl_status vl_file_write_in(const char *folder, const char *name, const void *bytes, size_t size,
                           vl_error *err)
{
    char *path = vl_path_join(folder, name);
    vl_status status = vl_file_write(path, bytes, size, err);
    free(path);
    return status;
}

vl_status vl_file_copy(const char *from, const char *to, vl_error *err)
{
    vl_buffer content = {0};
    vl_status status = vl_file_read(from, SIZE_MAX, &content, err);
    if (status == VL_OK)
        status = vl_file_write(to, content.data, content.size, err);
    vl_buffer_free(&content);
    return status;
}

vl_status vl_folder_make(const char *path, vl_error *err)
{
    char *prefix = vl_copy_text(path);
    int cause = 0; /* the first, of which the later ones are consequences */
    for (char *slash = strchr(prefix, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(prefix, 0777) != 0 && !cause && errno != EEXIST && errno != ENOENT)
            cause = errno;
        *slash = '/';
    }
    free(prefix);
    if (mkdir(path, 0777) == 0)
        return VL_OK;
    cause = errno == ENOENT && cause ? cause : errno;
    if (vl_is_folder(path))
        return VL_OK;
    errno = cause;
    return vl_fail_errno(err, "make the folder", path);
}

vl_status vl_folder_list(const char *path, vl_strings *names, vl_error *err)
{
    DIR *folder = opendir(path);
    if (!folder)
        return vl_fail_errno(err, "list", path);
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            vl_strings_add(names, entry->d_name);
    closedir(folder);
    vl_strings_sort(names);
    return VL_OK;
}

vl_status vl_folder_sync(const char *path, vl_error *err)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return vl_fail_errno(err, "open", path);
    /* Some file systems cannot sync a folder, and say so with EINVAL. */
    vl_status status = fsync(fd) == 0 || errno == EINVAL ? VL_OK : vl_fail_errno(err, "sync", path);
    close(fd);
    return status;
}

vl_status vl_free_bytes(const char *path, int64_t *bytes, vl_error *err)
{
    struct statvfs disk;
    if (statvfs(path, &disk) != 0)
        return vl_fail_errno(err, "find the free space", path);
    *bytes = (int64_t)(disk.f_bavail * disk.f_frsize);
    return VL_OK;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind, (void)place;
    return remove(path) == 0 || errno == ENOENT ? 0 : -1;
}

vl_status vl_remove_tree(const char *path, vl_error *err)
{
    if (nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT)
        return vl_fail_errno(err, "remove", path);
    return VL_OK;
}

enum { SAMPLED_WINDOWS = 3 };

uint64_t vl_sampled_hash(const void *bytes, size_t size, size_t window, uint64_t seed)
{
    if (size <= SAMPLED_WINDOWS * window)
        return XXH3_64bits_withSeed(bytes, size, seed);
    for (size_t i = 0; i < SAMPLED_WINDOWS; i++)
        seed = XXH3_64bits_withSeed((const char *)bytes + (size - window) * i / 2, window, seed + size);
    return seed;
}

vl_status vl_file_sampled_hash(const char *path, size_t window, uint64_t *hash, vl_error *err)
{
    struct stat facts;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return vl_fail_errno(err, "open", path);
    vl_status status = fstat(fd, &facts) == 0 ? VL_OK : vl_fail_errno(err, "read", path);
    size_t size = status == VL_OK ? (size_t)facts.st_size : 0;
    bool is_whole = size <= SAMPLED_WINDOWS * window;
    size_t piece = is_whole ? size : window;
    char *bytes = vl_allocate_raw(piece, 1);
    for (size_t i = 0; status == VL_OK && i < (is_whole ? 1 : SAMPLED_WINDOWS); i++) {
        status = vl_read_at(fd, path, bytes, piece, (int64_t)((size - piece) * i / 2), err);
        if (status == VL_OK)
            *hash = XXH3_64bits_withSeed(bytes, piece, *hash + (is_whole ? 0 : size));
    }
    free(bytes);
    close(fd);
    return status;
}
