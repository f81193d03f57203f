#include "train/model/features/files.h"

#include "shared/base/log.h"
#include "shared/files/files.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#define SUFFIX ".features"

enum { KEY_DIGITS = 32, SUBFOLDERS = 256, ABANDONED_SECONDS = 3600 };

typedef struct {
    char *path;
    int64_t bytes;
    double used_at;
} old_file;

struct vl_feature_files {
    char *folder;
    int64_t bytes, limit;  /* of this rank's share */
    VL_LIST(old_file) old; /* the least recently used last */
    atomic_bool full, has_warned;
};

static char *path_of(const vl_feature_files *files, vl_feature_key key)
{
    return vl_format("%s/%02x/%016" PRIx64 "%016" PRIx64 SUFFIX, files->folder, (unsigned)(key.high >> 56),
                     key.high, key.low);
}

/* Reading a file sets its time, too. */
static double last_use(const struct stat *status)
{
    return (double)status->st_mtim.tv_sec + 1e-9 * (double)status->st_mtim.tv_nsec;
}

static int newer_first(const void *a, const void *b)
{
    const old_file *one = a, *other = b;
    return (one->used_at < other->used_at) - (one->used_at > other->used_at);
}

/* Leaves alone whatever this program did not name. */
static void note_file(vl_feature_files *files, const vl_feature_place *place, const char *folder,
                      const char *name)
{
    if (strspn(name, "0123456789abcdef") != KEY_DIGITS || !vl_starts_with(name + KEY_DIGITS, SUFFIX) ||
        strtoull(name + KEY_DIGITS / 2, NULL, 16) % (uint64_t)place->ranks != (uint64_t)place->rank)
        return;
    char *path = vl_path_join(folder, name);
    struct stat status;
    bool exists = lstat(path, &status) == 0 && S_ISREG(status.st_mode);
    if (exists && strcmp(name + KEY_DIGITS, SUFFIX) == 0) {
        VL_PUSH(&files->old, (old_file){vl_copy_text(path), status.st_size, last_use(&status)});
        files->bytes += status.st_size;
    } else if (exists && vl_ends_with(name, ".partial") && time(NULL) - status.st_mtime > ABANDONED_SECONDS) {
        unlink(path);
    }
    free(path);
}

static vl_status survey(vl_feature_files *files, const vl_feature_place *place, vl_error *err)
{
    vl_status status = vl_folder_make(files->folder, err);
    for (int i = 0; status == VL_OK && i < SUBFOLDERS; i++) {
        char *folder = vl_format("%s/%02x", files->folder, i);
        vl_strings names = {0};
        if (vl_is_folder(folder))
            status = vl_folder_list(folder, &names, err);
        for (size_t n = 0; n < names.count; n++)
            note_file(files, place, folder, names.items[n]);
        vl_strings_free(&names);
        free(folder);
    }
    if (files->old.count)
        qsort(files->old.items, files->old.count, sizeof *files->old.items, newer_first);
    return status;
}

static bool make_room(vl_feature_files *files, int64_t bytes)
{
    while (files->bytes + bytes > files->limit && files->old.count) {
        old_file file = files->old.items[--files->old.count];
        struct stat status;
        if (stat(file.path, &status) != 0 || (last_use(&status) <= file.used_at && unlink(file.path) == 0))
            files->bytes -= file.bytes;
        free(file.path);
    }
    return files->bytes + bytes <= files->limit;
}

vl_status vl_feature_files_open(const vl_feature_place *place, vl_feature_files **out, vl_error *err)
{
    vl_feature_files *files = vl_allocate(1, sizeof *files);
    files->folder = vl_copy_text(place->folder);
    int64_t free_bytes = 0;
    if (survey(files, place, err) != VL_OK || vl_free_bytes(files->folder, &free_bytes, err) != VL_OK) {
        vl_feature_files_close(files);
        return vl_error_locate(err, "--feature_cache");
    }
    files->limit =
        place->limit ? place->limit / place->ranks : (files->bytes + free_bytes / place->ranks) / 2;
    make_room(files, 0);
    *out = files;
    return VL_OK;
}

void vl_feature_files_close(vl_feature_files *files)
{
    if (!files)
        return;
    for (size_t i = 0; i < files->old.count; i++)
        free(files->old.items[i].path);
    free(files->old.items);
    free(files->folder);
    free(files);
}

/* With the key in it, so that a file under another's name counts as damaged. */
static uint64_t checksum_of(vl_feature_key key, const void *rows, size_t size)
{
    return XXH3_64bits_withSeed(rows, size, key.low);
}

bool vl_feature_files_read(vl_feature_files *files, vl_feature_key key, void *rows, size_t size)
{
    char *path = path_of(files, key);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    uint64_t checksum;
    vl_error ignored;
    bool whole = fd >= 0 && vl_read_at(fd, path, &checksum, sizeof checksum, 0, &ignored) == VL_OK &&
                 vl_read_at(fd, path, rows, size, sizeof checksum, &ignored) == VL_OK &&
                 checksum == checksum_of(key, rows, size);
    if (whole) {
        futimens(fd, NULL);
    } else if (fd >= 0) {
        if (!atomic_exchange(&files->has_warned, true))
            vl_warn("%s is damaged; such features are computed again", path);
        unlink(path);
    }
    if (fd >= 0)
        close(fd);
    free(path);
    return whole;
}

/* Nothing is synced: the checksum shows what a crash has cut short. */
static vl_status write_file(const char *path, uint64_t checksum, const void *rows, size_t size, vl_error *err)
{
    char *folder = vl_path_folder(path), *partial = vl_path_partial(path);
    vl_status status = vl_folder_make(folder, err);
    int fd = status == VL_OK ? open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666) : -1;
    if (status == VL_OK)
        status = fd < 0 ? vl_fail_errno(err, "create", partial)
                        : vl_write_at(fd, partial, &checksum, sizeof checksum, 0, err);
    if (status == VL_OK)
        status = vl_write_at(fd, partial, rows, size, sizeof checksum, err);
    if (fd >= 0 && close(fd) != 0 && status == VL_OK)
        status = vl_fail_errno(err, "write", partial);
    if (status == VL_OK && rename(partial, path) != 0)
        status = vl_fail_errno(err, "rename", partial);
    if (status != VL_OK)
        unlink(partial);
    free(partial);
    free(folder);
    return status;
}

static vl_status add_file(vl_feature_files *files, const char *path, vl_feature_key key, const void *rows,
                          size_t size, vl_error *err)
{
    int64_t bytes = (int64_t)(sizeof(uint64_t) + size);
    if (!make_room(files, bytes))
        return vl_fail(err, VL_FAILED, "this rank has filled its %s of %s; see --feature_cache_gib",
                       vl_size((double)files->limit).text, files->folder);
    files->bytes += bytes;
    return write_file(path, checksum_of(key, rows, size), rows, size, err);
}

void vl_feature_files_write(vl_feature_files *files, vl_feature_key key, const void *rows, size_t size)
{
    char *path = path_of(files, key);
    vl_error err;
    if (!files->full && !vl_is_file(path) && add_file(files, path, key, rows, size, &err) != VL_OK) {
        vl_warn("the feature cache takes no more, so the tower goes on running for what it lacks: %s",
                err.message);
        files->full = true;
    }
    free(path);
}

bool vl_feature_files_full(const vl_feature_files *files)
{
    return files->full;
}
