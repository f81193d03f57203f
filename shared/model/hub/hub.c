#include "shared/model/hub/hub.h"

#include "shared/base/pool.h"
#include "shared/base/progress.h"
#include "shared/files/files.h"
#include "shared/model/hub/transfer.h"
#include "shared/model/json/documents.h"
#include "shared/model/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <unistd.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
#define WEIGHTS "model.safetensors"
#define WEIGHTS_INDEX "model.safetensors.index.json"

enum { CONNECTIONS = 4 };

/* In the cache, ROOT/refs/REVISION holds a commit, ROOT/snapshots/COMMIT/FILE links to ROOT/blobs/DIGEST, and
 * ROOT/.no_exist/COMMIT/FILE says that the commit has no such file. */
typedef struct {
    const char *name, *revision;
    vl_hub_access access;
    bool offline;
    char *root, *locks;
    char commit[41];
    char *snapshot, *absences;
} repository;

typedef struct {
    const char *name;
    char *path; /* on the hub */
    vl_hub_file facts;
    vl_error err;
} wanted_file;

typedef struct {
    const repository *from;
    wanted_file *files;
    vl_progress *progress;
} batch;

/* Parts between slashes that are safe in both a path and an address. */
static bool is_plain_path(const char *text)
{
    return text[0] && !text[strspn(text, NAME_CHARACTERS "/")] && text[0] != '.' && text[0] != '/' &&
           !strstr(text, "/.") && !strstr(text, "//") && !vl_ends_with(text, "/");
}

bool vl_is_hub_name(const char *name)
{
    return is_plain_path(name) && strchr(name, '/') && strchr(name, '/') == strrchr(name, '/');
}

static bool is_switched_on(const char *name)
{
    const char *value = vl_environment(name, NULL);
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "on") == 0);
}

static char *first_word(const char *text)
{
    text += strspn(text, " \t\r\n");
    return *text ? vl_duplicate(text, strcspn(text, " \t\r\n")) : NULL;
}

static char *first_word_in(const char *folder, const char *name)
{
    char *path = vl_path_join(folder, name);
    vl_buffer text = {0};
    char *word = vl_file_read(path, VL_MIB, &text, &(vl_error){0}) == VL_OK ? first_word(text.data) : NULL;
    vl_buffer_free(&text);
    free(path);
    return word;
}

static repository open_repository(const vl_model_options *options)
{
    repository self = {options->model_name_or_path,
                       options->model_revision ? options->model_revision : "main"};
    char *home = vl_environment("HF_HOME", NULL) ? vl_copy_text(vl_environment("HF_HOME", NULL))
                                                 : vl_user_cache_folder("huggingface");
    const char *given = options->cache_dir ? options->cache_dir : vl_environment("HF_HUB_CACHE", NULL);
    char *cache = given ? vl_copy_text(given) : vl_path_join(home, "hub");
    const char *slash = strchr(self.name, '/');
    self.root = vl_format("%s/models--%.*s--%s", cache, (int)(slash - self.name), self.name, slash + 1);
    self.locks = vl_format("%s/.locks/%s", cache, vl_path_name(self.root));
    self.offline = is_switched_on("HF_HUB_OFFLINE") || is_switched_on("TRANSFORMERS_OFFLINE");

    const char *endpoint =
        vl_environment("HF_ENDPOINT", NULL) ? vl_environment("HF_ENDPOINT", NULL) : "https://huggingface.co";
    self.access.endpoint = vl_duplicate(endpoint, strlen(endpoint) - vl_ends_with(endpoint, "/"));
    self.access.token = vl_environment("HF_TOKEN", NULL) ? first_word(vl_environment("HF_TOKEN", NULL))
                                                         : first_word_in(home, "token");
    free(cache);
    free(home);
    return self;
}

static void close_repository(repository *self)
{
    free(self->access.endpoint);
    free(self->access.token);
    free(self->root);
    free(self->locks);
    free(self->snapshot);
    free(self->absences);
}

static char *hub_path(const repository *self, const char *revision, const char *file)
{
    vl_buffer path = {0};
    vl_buffer_printf(&path, "/%s/resolve/", self->name);
    for (const char *at = revision; *at; at++)
        vl_buffer_append(&path, *at == '/' ? "%2F" : at, *at == '/' ? 3 : 1);
    vl_buffer_printf(&path, "/%s", file);
    return path.data;
}

static vl_status write_with_folders(const char *folder, const char *name, const char *text, vl_error *err)
{
    char *path = vl_path_join(folder, name), *parent = vl_path_folder(path);
    vl_status status = vl_folder_make(parent, err);
    if (status == VL_OK)
        status = vl_file_write(path, text, strlen(text), err);
    free(parent);
    free(path);
    return status;
}

static vl_status ask_for_commit(repository *self, const char *references, vl_error *err)
{
    if (self->offline)
        return vl_fail(err, VL_BAD_DATA, "it is no folder and not in the cache, and HF_HUB_OFFLINE is set");
    vl_hub_file config;
    char *path = hub_path(self, self->revision, vl_document_name(VL_CONFIG_FILE));
    vl_status status = vl_hub_describe(&self->access, path, &config, err);
    free(path);
    if (status == VL_OK && !config.exists)
        status = vl_fail(err, VL_BAD_DATA, "there is no such model, or it has no config.json");
    if (status != VL_OK)
        return vl_error_locate(err, "it is no folder, so the hub was asked");
    memcpy(self->commit, config.commit, sizeof self->commit);
    return write_with_folders(references, self->revision, self->commit, err);
}

static vl_status find_commit(repository *self, vl_error *err)
{
    if (!is_plain_path(self->revision))
        return vl_fail(err, VL_USAGE, "--model_revision %s is no branch, tag or commit", self->revision);
    char *references = vl_path_join(self->root, "refs");
    char *known = vl_is_hex(self->revision, 40) ? vl_copy_text(self->revision)
                                                : first_word_in(references, self->revision);
    vl_status status = VL_OK;
    if (known && vl_is_hex(known, 40))
        memcpy(self->commit, known, sizeof self->commit);
    else
        status = ask_for_commit(self, references, err);
    self->snapshot = vl_format("%s/snapshots/%s", self->root, self->commit);
    self->absences = vl_format("%s/.no_exist/%s", self->root, self->commit);
    free(known);
    free(references);
    return status;
}

/* Holds huggingface_hub's lock on the blob, so that of several processes one downloads it. */
static vl_status download_blob(const batch *job, const wanted_file *file, const char *blob, vl_error *err)
{
    char *lock_path = vl_format("%s/%s.lock", job->from->locks, file->facts.digest);
    char *partial = vl_format("%s.incomplete", blob);
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    vl_status status = lock < 0 ? vl_fail_errno(err, "create", lock_path) : VL_OK;
    while (lock >= 0 && flock(lock, LOCK_EX) != 0 && errno == EINTR)
        continue;
    if (status == VL_OK && !vl_is_file(blob)) {
        status = vl_hub_download(&job->from->access, file->path, &file->facts, partial, job->progress, err);
        if (status == VL_OK)
            status = vl_publish(partial, blob, err);
    }
    if (lock >= 0)
        close(lock);
    free(partial);
    free(lock_path);
    return status;
}

static vl_status link_blob(const repository *self, const wanted_file *file, vl_error *err)
{
    char *target = vl_format("../../blobs/%s", file->facts.digest);
    char *path = vl_path_join(self->snapshot, file->name), *partial = vl_path_partial(path);
    vl_status status =
        symlink(target, partial) == 0 ? vl_publish(partial, path, err) : vl_fail_errno(err, "create", path);
    free(partial);
    free(path);
    free(target);
    return status;
}

static void describe_file(void *context, int64_t item, int worker)
{
    (void)worker;
    const batch *job = context;
    wanted_file *file = &job->files[item];
    if (vl_hub_describe(&job->from->access, file->path, &file->facts, &file->err) == VL_OK)
        file->err.status =
            file->facts.exists ? VL_OK : write_with_folders(job->from->absences, file->name, "", &file->err);
}

static void fetch_file(void *context, int64_t item, int worker)
{
    (void)worker;
    const batch *job = context;
    wanted_file *file = &job->files[item];
    if (file->err.status != VL_OK || !file->facts.exists)
        return;
    char *blob = vl_format("%s/blobs/%s", job->from->root, file->facts.digest);
    if (download_blob(job, file, blob, &file->err) == VL_OK)
        file->err.status = link_blob(job->from, file, &file->err);
    free(blob);
}

static vl_status run_batch(batch *job, size_t count, vl_error *err)
{
    const repository *self = job->from;
    char *blobs = vl_path_join(self->root, "blobs");
    vl_status status = vl_folder_make(blobs, err);
    free(blobs);
    VL_TRY(status);
    VL_TRY(vl_folder_make(self->locks, err));
    VL_TRY(vl_folder_make(self->snapshot, err));
    vl_pool *pool = vl_pool_create(CONNECTIONS);
    vl_pool_run(pool, 1, describe_file,
                job); /* alone, so that a hub that is down is not waited for many times */
    if (job->files[0].err.status == VL_OK) {
        vl_pool_run(pool, (int64_t)count - 1, describe_file, &(batch){self, job->files + 1});
        int64_t bytes = 0;
        for (size_t i = 0; i < count; i++)
            bytes += job->files[i].err.status == VL_OK ? job->files[i].facts.size : 0;
        job->progress = vl_progress_start("Downloading the model", NULL, bytes);
        vl_pool_run(pool, (int64_t)count, fetch_file, job);
        vl_progress_finish(job->progress);
    }
    vl_pool_destroy(pool);
    for (size_t i = 0; i < count; i++)
        if (job->files[i].err.status != VL_OK) {
            *err = job->files[i].err;
            return vl_error_locate(err, "%s", job->files[i].name);
        }
    return VL_OK;
}

/* Fetches those of the files that the cache neither has nor knows to be absent. */
static vl_status fetch_files(const repository *self, const vl_strings *names, vl_error *err)
{
    batch job = {self, vl_allocate(names->count, sizeof(wanted_file))};
    size_t count = 0;
    for (size_t i = 0; i < names->count && !self->offline; i++) {
        const char *name = names->items[i];
        if (is_plain_path(name) && !vl_folder_has(self->snapshot, name) &&
            !vl_folder_has(self->absences, name))
            job.files[count++] = (wanted_file){name, hub_path(self, self->commit, name)};
    }
    vl_status status = count ? run_batch(&job, count, err) : VL_OK;
    for (size_t i = 0; i < count; i++)
        free(job.files[i].path);
    free(job.files);
    return status;
}

static vl_status fail_without(const repository *self, const char *what, vl_error *err)
{
    if (self->offline)
        return vl_fail(err, VL_BAD_DATA, "the cache has no %s for it, and HF_HUB_OFFLINE is set", what);
    return vl_fail(err, VL_BAD_DATA, "the hub has no %s for it", what);
}

static vl_status fetch_small_files(const repository *self, vl_error *err)
{
    vl_strings names = {0};
    for (vl_document document = 0; document < VL_DOCUMENTS; document++)
        vl_strings_add(&names, vl_document_name(document));
    for (const char *const *name = vl_text_files; *name; name++)
        vl_strings_add(&names, *name);
    vl_status status = fetch_files(self, &names, err);
    vl_strings_free(&names);
    if (status == VL_IO && vl_folder_has(self->snapshot, vl_document_name(VL_CONFIG_FILE)))
        return vl_error_advise(err, "set HF_HUB_OFFLINE=1 to go on with the files that the cache has");
    if (status == VL_OK && !vl_folder_has(self->snapshot, vl_document_name(VL_CONFIG_FILE)))
        return fail_without(self, vl_document_name(VL_CONFIG_FILE), err);
    return status;
}

static vl_status fetch_shards(const repository *self, vl_error *err)
{
    vl_strings names = {0};
    char *index = vl_path_join(self->snapshot, WEIGHTS_INDEX);
    vl_status status = vl_safetensors_shards(index, NULL, &names, err);
    if (status == VL_OK)
        status = fetch_files(self, &names, err);
    for (size_t i = 0; i < names.count && status == VL_OK; i++)
        if (!vl_folder_has(self->snapshot, names.items[i]))
            status = fail_without(self, names.items[i], err);
    free(index);
    vl_strings_free(&names);
    return status;
}

static vl_status fetch_weights(const repository *self, vl_error *err)
{
    if (!vl_folder_has(self->snapshot, WEIGHTS_INDEX))
        VL_TRY(fetch_files(self, &(vl_strings){(char *[]){WEIGHTS}, 1}, err));
    if (vl_folder_has(self->snapshot, WEIGHTS))
        return VL_OK;
    VL_TRY(fetch_files(self, &(vl_strings){(char *[]){WEIGHTS_INDEX}, 1}, err));
    if (vl_folder_has(self->snapshot, WEIGHTS_INDEX))
        return fetch_shards(self, err);
    fail_without(self, "safetensors weights", err);
    return vl_error_advise(err, "if its weights are pickles, download them and run vltune-convert-pickle");
}

vl_status vl_hub_fetch(const vl_model_options *options, vl_model_files files, char **folder, vl_error *err)
{
    repository self = open_repository(options);
    vl_status status = find_commit(&self, err);
    if (status == VL_OK)
        status = fetch_small_files(&self, err);
    if (status == VL_OK && files == VL_WITH_WEIGHTS)
        status = fetch_weights(&self, err);
    if (status == VL_OK)
        *folder = vl_copy_text(self.snapshot);
    close_repository(&self);
    return status == VL_OK ? VL_OK : vl_error_locate(err, "%s", options->model_name_or_path);
}
