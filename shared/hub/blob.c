#include "shared/hub/transfer.h"

#include "shared/files/files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

/* Waits for huggingface_hub's lock on the blob. Returns -1 if it would keep nobody out. */
static int take_lock(const vl_hub_environment *hub, const vl_hub_blob *blob)
{
    char *folder = vl_format("%s/.locks/%s", hub->cache, vl_path_name(blob->root));
    char *path = vl_format("%s/%s.lock", folder, blob->facts.digest);
    vl_folder_make(folder, &(vl_error){0});
    int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666), rival = open(path, O_RDWR | O_CLOEXEC);
    while (lock >= 0 && flock(lock, LOCK_EX) != 0 && errno == EINTR)
        continue;
    bool excludes = rival >= 0 && flock(rival, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (rival >= 0)
        close(rival);
    if (lock >= 0 && !excludes)
        close(lock);
    free(path);
    free(folder);
    return excludes ? lock : -1;
}

/* Some mounts lock only within a host, so it is only this host's earlier download that can be resumed. */
static char *name_partial(const char *content, bool locked)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    return locked ? vl_format("%s.%s.incomplete", content, host) : vl_path_partial(content);
}

/* Whoever still writes one of them finds the file complete when it ends. */
static void remove_partials(const char *blobs, const char *digest)
{
    vl_strings names = {0};
    vl_folder_list(blobs, &names, &(vl_error){0});
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        char *path = vl_path_join(blobs, name);
        if (vl_starts_with(name, digest) &&
            (vl_ends_with(name, ".incomplete") || vl_ends_with(name, ".partial")))
            unlink(path);
        free(path);
    }
    vl_strings_free(&names);
}

static vl_status download(const vl_hub_environment *hub, const vl_hub_blob *blob, const char *content,
                          const char *destination, vl_progress *progress, vl_error *err)
{
    int lock = take_lock(hub, blob);
    char *partial = name_partial(content, lock >= 0), *blobs = vl_path_folder(content);
    vl_status status = VL_OK;
    if (!vl_is_file(destination)) {
        status = vl_hub_download(hub, blob->address, &blob->facts, partial, progress, err);
        if (status == VL_OK && !vl_is_file(destination))
            status = vl_publish(partial, destination, err);
        if (vl_is_file(destination))
            status = VL_OK;
        if (status == VL_OK && destination == content)
            remove_partials(blobs, blob->facts.digest);
        else if (status == VL_OK || lock < 0)
            unlink(partial);
    }
    if (lock >= 0)
        close(lock);
    free(blobs);
    free(partial);
    return status;
}

static char *link_target(const vl_hub_blob *blob)
{
    vl_buffer target = {0};
    for (const char *at = blob->name; *at; at++)
        vl_buffer_append_text(&target, *at == '/' ? "../" : "");
    vl_buffer_printf(&target, "../../blobs/%s", blob->facts.digest);
    return target.data;
}

vl_status vl_hub_blob_fetch(const vl_hub_environment *hub, const vl_hub_blob *blob, vl_progress *progress,
                            vl_error *err)
{
    char *content = vl_format("%s/blobs/%s", blob->root, blob->facts.digest),
         *blobs = vl_path_folder(content);
    char *path = vl_path_join(blob->snapshot, blob->name), *folder = vl_path_folder(path);
    char *target = link_target(blob), *link = vl_path_partial(path);
    vl_status status = vl_folder_make(blobs, err);
    if (status == VL_OK)
        status = vl_folder_make(folder, err);
    bool has_links = status == VL_OK && !hub->without_links && symlink(target, link) == 0;
    unlink(link);
    if (status == VL_OK)
        status = download(hub, blob, content, has_links ? content : path, progress, err);
    if (status == VL_OK && has_links)
        status =
            symlink(target, link) == 0 ? vl_publish(link, path, err) : vl_fail_errno(err, "create", path);
    free(link);
    free(target);
    free(folder);
    free(path);
    free(blobs);
    free(content);
    return status;
}
