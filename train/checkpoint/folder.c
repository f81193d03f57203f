#include "train/checkpoint/folder.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "train/checkpoint/record.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static const char PREFIX[] = "checkpoint-";

/* A killed process holds its lock until it has given back its memory. */
enum { LOCK_TRIES = 20, LOCK_PAUSE_MS = 100 };

struct vl_folder_lock {
    char *folder, *path;
    int fd;
    bool made_folder;
};

/* A run that ends removes its lock's file, perhaps after this one has opened it. */
static bool is_still_named(int fd, const char *path)
{
    struct stat opened, named;
    return fstat(fd, &opened) == 0 && stat(path, &named) == 0 && opened.st_ino == named.st_ino;
}

static vl_status lock_file(vl_folder_lock *lock, vl_error *err)
{
    for (int attempt = 0; attempt < LOCK_TRIES; attempt++) {
        VL_TRY(vl_folder_make(lock->folder, err));
        int fd = open(lock->path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (fd < 0)
            return vl_fail_errno(err, "create", lock->path);
        bool locked = flock(fd, LOCK_EX | LOCK_NB) == 0;
        if (!locked && errno != EWOULDBLOCK) {
            vl_warn("%s: this file system has no locks (%s); do not start a second run in this folder",
                    lock->folder, strerror(errno));
            locked = true;
        }
        if (locked && is_still_named(fd, lock->path)) {
            lock->fd = fd;
            return VL_OK;
        }
        close(fd);
        vl_sleep_ms(LOCK_PAUSE_MS);
    }
    return vl_fail(err, VL_FAILED, "%s is in use by another run; wait for it, or choose another --output_dir",
                   lock->folder);
}

/* A rank of the killed run may still be writing there, so what cannot be removed waits for the next run. */
static void remove_partials(const char *folder)
{
    vl_strings paths = {0};
    vl_error ignored;
    vl_folder_list_partial(folder, "", &paths);
    for (size_t i = 0; i < paths.count; i++)
        vl_remove_tree(paths.items[i], &ignored);
    vl_strings_free(&paths);
}

vl_status vl_folder_lock_take(const char *folder, vl_folder_lock **out, vl_error *err)
{
    vl_folder_lock *lock = vl_allocate(1, sizeof *lock);
    *lock = (vl_folder_lock){vl_copy_text(folder), vl_path_join(folder, ".lock"), -1, !vl_is_folder(folder)};
    vl_status status = lock_file(lock, err);
    if (status != VL_OK) {
        vl_folder_lock_release(lock);
        return status;
    }
    remove_partials(folder);
    *out = lock;
    return VL_OK;
}

void vl_folder_lock_release(vl_folder_lock *lock)
{
    if (!lock)
        return;
    if (lock->fd >= 0) {
        unlink(lock->path);
        close(lock->fd);
        if (lock->made_folder)
            rmdir(lock->folder);
    }
    free(lock->folder);
    free(lock->path);
    free(lock);
}

char *vl_checkpoint_path(const char *folder, int64_t step)
{
    char *name = vl_format("%s%lld", PREFIX, (long long)step);
    char *path = vl_path_join(folder, name);
    free(name);
    return path;
}

/* 0 if the name is not a checkpoint's. */
static int64_t step_of(const char *name)
{
    if (!vl_starts_with(name, PREFIX))
        return 0;
    const char *number = name + strlen(PREFIX);
    size_t digits = strspn(number, "0123456789");
    return digits <= 18 && !number[digits] && number[0] != '0' ? strtoll(number, NULL, 10) : 0;
}

static int newest_first(const void *a, const void *b)
{
    int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;
    return (first < second) - (first > second);
}

vl_status vl_checkpoint_list(const char *folder, vl_step_list *steps, vl_error *err)
{
    vl_strings names = {0};
    vl_status status = vl_folder_list(folder, &names, err);
    for (size_t i = 0; i < names.count; i++)
        if (step_of(names.items[i]))
            VL_PUSH(steps, step_of(names.items[i]));
    if (steps->count)
        qsort(steps->items, steps->count, sizeof *steps->items, newest_first);
    vl_strings_free(&names);
    return status;
}

static vl_status set_aside(const char *path, vl_error *err)
{
    for (int number = 1;; number++) {
        char *aside = vl_format("%s.old%d", path, number);
        bool unused = access(aside, F_OK) != 0;
        vl_status status = unused ? vl_publish(path, aside, err) : VL_OK;
        if (unused && status == VL_OK)
            vl_log("note: the earlier %s is now %s", vl_path_name(path), aside);
        free(aside);
        if (unused)
            return status;
    }
}

static bool is_namesake(const char *name, const char *run_name)
{
    return vl_starts_with(name, run_name) &&
           fnmatch("_[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9]_[0-9][0-9][0-9][0-9][0-9][0-9]",
                   name + strlen(run_name), 0) == 0;
}

static vl_status last_checkpoint(const char *folder, char **path, vl_error *err)
{
    vl_step_list steps = {0};
    vl_status status = vl_checkpoint_list(folder, &steps, err);
    for (size_t i = 0; i < steps.count && !*path; i++) {
        char *checkpoint = vl_checkpoint_path(folder, steps.items[i]);
        *path = vl_record_exists(checkpoint) ? vl_copy_text(checkpoint) : NULL;
        free(checkpoint);
    }
    free(steps.items);
    return status;
}

vl_status vl_checkpoint_of_namesake(const char *folder, const char *run_name, char **path, vl_error *err)
{
    char *own = vl_copy_text(folder);
    for (size_t size = strlen(own); size > 1 && own[size - 1] == '/'; size--)
        own[size - 1] = '\0';
    char *parent = vl_path_folder(own);
    vl_strings names = {0};
    vl_status status = vl_is_folder(parent) ? vl_folder_list(parent, &names, err) : VL_OK;
    *path = NULL;
    for (size_t i = names.count; i-- > 0 && status == VL_OK && !*path;) {
        char *other = vl_path_join(parent, names.items[i]);
        if (is_namesake(names.items[i], run_name) && strcmp(names.items[i], vl_path_name(own)) != 0 &&
            vl_is_folder(other))
            status = last_checkpoint(other, path, err);
        free(other);
    }
    vl_strings_free(&names);
    free(parent);
    free(own);
    return status;
}

vl_status vl_checkpoint_publish(const char *partial, const char *folder, int64_t step, vl_error *err)
{
    char *path = vl_checkpoint_path(folder, step);
    vl_status status = access(path, F_OK) == 0 ? set_aside(path, err) : VL_OK;
    if (status == VL_OK)
        status = vl_publish(partial, path, err);
    free(path);
    return status;
}

vl_status vl_checkpoint_carry_run_id(const char *from, const char *to, vl_error *err)
{
    char *source = vl_path_join(from, VL_WANDB_ID_FILE), *copy = vl_path_join(to, VL_WANDB_ID_FILE);
    vl_status status = vl_is_file(source) && !vl_is_file(copy) ? vl_file_copy(source, copy, err) : VL_OK;
    free(source);
    free(copy);
    return status;
}

/* It loses its name first, so that a kill leaves no half of a checkpoint. */
static vl_status remove_checkpoint(const char *folder, int64_t step, vl_error *err)
{
    char *path = vl_checkpoint_path(folder, step);
    char *partial = vl_path_partial(path);
    vl_status status =
        rename(path, partial) == 0 ? vl_remove_tree(partial, err) : vl_fail_errno(err, "remove", path);
    free(partial);
    free(path);
    return status;
}

vl_status vl_checkpoint_prune(const char *folder, int64_t limit, int64_t newest, int64_t best, vl_error *err)
{
    vl_step_list steps = {0};
    vl_status status = vl_checkpoint_list(folder, &steps, err);
    int64_t left = 0;
    for (size_t i = 0; i < steps.count; i++)
        left += steps.items[i] <= newest;
    for (size_t i = steps.count; status == VL_OK && left > limit && i-- > 0;) {
        if (steps.items[i] >= newest || steps.items[i] == best)
            continue;
        status = remove_checkpoint(folder, steps.items[i], err);
        left--;
    }
    free(steps.items);
    return status;
}
