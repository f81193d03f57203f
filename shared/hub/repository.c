#include "shared/hub/repository.h"

#include "shared/base/log.h"
#include "shared/base/pool.h"
#include "shared/files/files.h"
#include "shared/hub/transfer.h"

#include <stdlib.h>
#include <string.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

enum { CONNECTIONS = 4, TREE_VERSION = 1, MAX_PAGES = 100000 };

/* In the cache, ROOT/refs/REVISION holds a commit, ROOT/snapshots/COMMIT has those of its files that were
 * fetched, ROOT/trees/COMMIT.json lists them all, and ROOT/.no_exist/COMMIT/FILE says that it lacks one. */
struct vl_repository {
    vl_hub_environment hub;
    bool is_dataset;
    char *name, *root, *snapshot, *absences, *tree_path;
    char commit[41];
    json_t *tree; /* NULL until it is known */
};

typedef struct {
    vl_hub_blob blob;
    vl_error err;
} wanted_file;

typedef struct {
    const vl_repository *from;
    vl_fetching which;
    wanted_file *files;
    size_t count;
    vl_progress *progress;
} batch;

bool vl_is_hub_name(const char *name)
{
    const char *slash = strchr(name, '/');
    return slash && slash > name && slash[1] && slash == strrchr(name, '/') &&
           !name[strspn(name, NAME_CHARACTERS "/")] && name[0] != '.' && slash[1] != '.';
}

static bool stays_in_folder(const char *path)
{
    char *framed = vl_format("/%s/", path);
    bool stays = !strstr(framed, "//") && !strstr(framed, "/./") && !strstr(framed, "/../");
    free(framed);
    return stays;
}

static void append_escaped(vl_buffer *address, const char *text, const char *kept)
{
    for (const char *at = text; *at; at++)
        vl_buffer_printf(address, strchr(kept, *at) ? "%c" : "%%%02X", (unsigned char)*at);
}

static char *file_address(const vl_repository *self, const char *revision, const char *file)
{
    vl_buffer address = {0};
    vl_buffer_printf(&address, "%s/%s%s/resolve/", self->hub.endpoint, self->is_dataset ? "datasets/" : "",
                     self->name);
    append_escaped(&address, revision, NAME_CHARACTERS);
    vl_buffer_append_text(&address, "/");
    append_escaped(&address, file, NAME_CHARACTERS "/");
    return address.data;
}

static char *api_address(const vl_repository *self, const char *question, const char *revision,
                         const char *query)
{
    vl_buffer address = {0};
    vl_buffer_printf(&address, "%s/api/%s/%s/%s/", self->hub.endpoint,
                     self->is_dataset ? "datasets" : "models", self->name, question);
    append_escaped(&address, revision, NAME_CHARACTERS);
    vl_buffer_append_text(&address, query);
    return address.data;
}

static vl_status make_parent(const char *path, vl_error *err)
{
    char *parent = vl_path_folder(path);
    vl_status status = vl_folder_make(parent, err);
    free(parent);
    return status;
}

/* Through the one file that every model has, since some mirrors serve files but not the API. */
static vl_status ask_for_model_commit(vl_repository *self, const char *revision, vl_error *err)
{
    vl_hub_file config;
    char *address = file_address(self, revision, "config.json");
    vl_status status = vl_hub_describe(&self->hub, address, true, &config, err);
    free(address);
    VL_TRY(status);
    if (config.presence != VL_HUB_HAS)
        return vl_fail(err, VL_BAD_DATA, "there is no such model, or it has no config.json");
    memcpy(self->commit, config.commit, sizeof self->commit);
    return VL_OK;
}

static vl_status ask_for_dataset_commit(vl_repository *self, const char *revision, vl_error *err)
{
    json_t *answer;
    char *address = api_address(self, "revision", revision, ""), *next_page;
    vl_status status = vl_hub_query(&self->hub, address, &answer, &next_page, err);
    const char *commit = json_string_value(json_object_get(answer, "sha"));
    if (commit && vl_is_hex(commit, 40))
        memcpy(self->commit, commit, sizeof self->commit);
    else if (status == VL_OK)
        status = vl_fail(err, VL_BAD_DATA, "the server gives no commit for it; check HF_ENDPOINT");
    json_decref(answer);
    free(next_page);
    free(address);
    return status;
}

static vl_status ask_for_commit(vl_repository *self, const char *revision, const char *reference,
                                vl_error *err)
{
    if (self->hub.offline)
        return vl_fail(err, VL_BAD_DATA, "it is no folder and not in the cache, and %s is set",
                       self->hub.offline);
    if ((self->is_dataset ? ask_for_dataset_commit : ask_for_model_commit)(self, revision, err) != VL_OK)
        return vl_error_locate(err, "it is no folder, so the hub was asked");
    VL_TRY(make_parent(reference, err));
    return vl_file_write(reference, self->commit, strlen(self->commit), err);
}

static vl_status find_commit(vl_repository *self, const char *revision, vl_error *err)
{
    if (!stays_in_folder(revision))
        return vl_fail(err, VL_USAGE, "the revision %s is no branch, tag or commit", revision);
    char *reference = vl_format("%s/refs/%s", self->root, revision);
    vl_buffer known = {0};
    if (vl_is_hex(revision, 40) || vl_file_read(reference, VL_KIB, &known, &(vl_error){0}) != VL_OK)
        vl_buffer_append_text(&known, vl_is_hex(revision, 40) ? revision : "");
    vl_buffer_truncate(&known, strcspn(known.data, " \t\r\n"));
    vl_status status = VL_OK;
    if (vl_is_hex(known.data, 40))
        memcpy(self->commit, known.data, sizeof self->commit);
    else
        status = ask_for_commit(self, revision, reference, err);
    vl_buffer_free(&known);
    free(reference);
    return status;
}

static json_t *read_tree(const char *path)
{
    json_t *stored = json_load_file(path, 0, NULL), *files = json_object_get(stored, "files");
    bool usable = json_integer_value(json_object_get(stored, "format_version")) == TREE_VERSION;
    files = usable && json_is_object(files) ? json_incref(files) : NULL;
    json_decref(stored);
    return files;
}

vl_status vl_repository_open(const vl_repository_name *name, vl_repository **out, vl_error *err)
{
    vl_repository *self = vl_allocate(1, sizeof *self);
    self->is_dataset = name->type == VL_HUB_DATASET;
    self->hub = vl_hub_environment_read(name->cache_dir, self->is_dataset);
    self->name = vl_copy_text(name->name);
    const char *slash = strchr(self->name, '/');
    self->root = vl_format("%s/%s--%.*s--%s", self->hub.cache, self->is_dataset ? "datasets" : "models",
                           (int)(slash - self->name), self->name, slash + 1);
    vl_status status = find_commit(self, name->revision ? name->revision : "main", err);
    if (status != VL_OK) {
        vl_repository_close(self);
        return status;
    }
    self->snapshot = vl_format("%s/snapshots/%s", self->root, self->commit);
    self->absences = vl_format("%s/.no_exist/%s", self->root, self->commit);
    self->tree_path = vl_format("%s/trees/%s.json", self->root, self->commit);
    self->tree = read_tree(self->tree_path);
    *out = self;
    return VL_OK;
}

void vl_repository_close(vl_repository *self)
{
    if (!self)
        return;
    vl_hub_environment_free(&self->hub);
    json_decref(self->tree);
    free(self->name);
    free(self->root);
    free(self->snapshot);
    free(self->absences);
    free(self->tree_path);
    free(self);
}

const char *vl_repository_folder(const vl_repository *self)
{
    return self->snapshot;
}

bool vl_repository_has(const vl_repository *self, const char *file)
{
    return vl_folder_has(self->snapshot, file);
}

vl_status vl_repository_fail_without(const vl_repository *self, const char *what, vl_error *err)
{
    if (self->hub.offline)
        return vl_fail(err, VL_BAD_DATA, "the cache has no %s for it, and %s is set", what,
                       self->hub.offline);
    return vl_fail(err, VL_BAD_DATA, "the hub has no %s for it", what);
}

/* Listing. */

static vl_status add_page(json_t *tree, const json_t *page, vl_error *err)
{
    bool sound = json_is_array(page);
    for (size_t i = 0; i < json_array_size(page) && sound; i++) {
        const json_t *entry = json_array_get(page, i), *large = json_object_get(entry, "lfs");
        const char *path = json_string_value(json_object_get(entry, "path"));
        sound = path && stays_in_folder(path);
        if (sound && vl_json_has_text(entry, "type", "file"))
            json_object_set_new(
                tree, path,
                json_pack("{s:O*, s:O*, s:O*, s:O*, s:O*}", "size", json_object_get(entry, "size"), "blob_id",
                          json_object_get(entry, "oid"), "lfs_sha256", json_object_get(large, "oid"),
                          "lfs_size", json_object_get(large, "size"), "xet_hash",
                          json_object_get(entry, "xetHash")));
    }
    return sound ? VL_OK : vl_fail(err, VL_BAD_DATA, "the server's list of its files is malformed");
}

static vl_status ask_for_tree(const vl_repository *self, json_t *tree, vl_error *err)
{
    if (self->hub.offline)
        return vl_repository_fail_without(self, "list of files", err);
    char *address = api_address(self, "tree", self->commit, "?recursive=true&expand=false");
    vl_status status = VL_OK;
    for (int pages = 0; address && status == VL_OK; pages++) {
        json_t *page;
        char *next_page;
        status = vl_hub_query(&self->hub, address, &page, &next_page, err);
        if (status == VL_OK)
            status = pages < MAX_PAGES
                         ? add_page(tree, page, err)
                         : vl_fail(err, VL_BAD_DATA, "the server's list of its files does not end");
        json_decref(page);
        free(address);
        address = next_page;
    }
    free(address);
    return status;
}

vl_status vl_repository_list(vl_repository *self, vl_strings *files, vl_error *err)
{
    if (!self->tree) {
        json_t *stored = json_pack("{s:i, s:{}}", "format_version", TREE_VERSION, "files");
        vl_status status = ask_for_tree(self, json_object_get(stored, "files"), err);
        if (status == VL_OK)
            self->tree = json_incref(json_object_get(stored, "files"));
        if (status == VL_OK && make_parent(self->tree_path, &(vl_error){0}) == VL_OK)
            vl_json_write(self->tree_path, stored, &(vl_error){0}); /* the cache may be read-only */
        json_decref(stored);
        VL_TRY(status);
    }
    for (void *at = json_object_iter(self->tree); at; at = json_object_iter_next(self->tree, at))
        vl_strings_add(files, json_object_iter_key(at));
    vl_strings_sort(files);
    return VL_OK;
}

/* Fetching. */

static void describe_file(void *context, int64_t item, int worker)
{
    (void)worker;
    const batch *job = context;
    wanted_file *file = &job->files[item];
    file->err.status = vl_hub_describe(&job->from->hub, file->blob.address, job->which != VL_FETCH_POSSIBLE,
                                       &file->blob.facts, &file->err);
    if (file->err.status != VL_OK || file->blob.facts.presence != VL_HUB_LACKS)
        return;
    char *marker = vl_path_join(job->from->absences, file->blob.name);
    if (make_parent(marker, &(vl_error){0}) == VL_OK)
        vl_file_write(marker, "", 0, &(vl_error){0}); /* the cache may be read-only */
    free(marker);
}

static void fetch_file(void *context, int64_t item, int worker)
{
    (void)worker;
    const batch *job = context;
    wanted_file *file = &job->files[item];
    if (file->blob.facts.presence == VL_HUB_HAS)
        file->err.status = vl_hub_blob_fetch(&job->from->hub, &file->blob, job->progress, &file->err);
}

static vl_status run_on(vl_pool *pool, vl_pool_task *task, batch job, size_t first, size_t end, vl_error *err)
{
    job.files += first;
    vl_pool_run(pool, (int64_t)(end - first), task, &job);
    for (const wanted_file *file = job.files; file < job.files + (end - first); file++)
        if (file->err.status != VL_OK) {
            *err = file->err;
            return vl_error_locate(err, "%s", file->blob.name);
        }
    return VL_OK;
}

static void warn_of_unknown_files(const batch *job, const vl_error *why)
{
    vl_buffer names = {0};
    for (size_t i = 0; i < job->count; i++)
        vl_buffer_printf(&names, "%s%s", i ? ", " : "", job->files[i].blob.name);
    vl_warn(
        "%s: %s; going on with the files that the cache has, as if there were no %s; HF_HUB_OFFLINE=1 saves "
        "the asking",
        job->from->name, why->message, names.data);
    vl_buffer_free(&names);
}

static vl_status run_batch(vl_pool *pool, batch *job, vl_error *err)
{
    /* One alone, so that a hub that is down is not waited for many times. */
    vl_status status = run_on(pool, describe_file, *job, 0, 1, err);
    if (status == VL_OK)
        status = run_on(pool, describe_file, *job, 1, job->count, err);
    int64_t bytes = 0;
    bool any_exists = false;
    for (size_t i = 0; i < job->count; i++) {
        bytes += job->files[i].blob.facts.size;
        any_exists |= job->files[i].blob.facts.digest[0];
    }
    if (status != VL_OK && job->which == VL_FETCH_POSSIBLE && !any_exists) {
        warn_of_unknown_files(job, err);
        return VL_OK;
    }
    VL_TRY(status);
    job->progress = vl_progress_start(
        job->from->is_dataset ? "Downloading the data" : "Downloading the model", NULL, bytes);
    size_t held_back = job->which != VL_FETCH_ALL;
    status = run_on(pool, fetch_file, *job, held_back, job->count, err);
    if (status == VL_OK)
        status = run_on(pool, fetch_file, *job, 0, held_back, err);
    vl_progress_finish(job->progress);
    return status;
}

static bool is_settled(const vl_repository *self, const char *file)
{
    return vl_repository_has(self, file) ||
           (self->tree ? !json_object_get(self->tree, file) : vl_folder_has(self->absences, file));
}

vl_status vl_repository_fetch(const vl_repository *self, const vl_strings *files, vl_fetching which,
                              vl_error *err)
{
    for (size_t i = 0; i < files->count; i++)
        if (!stays_in_folder(files->items[i]))
            return vl_fail(err, VL_BAD_DATA, "%s is not a path within it", files->items[i]);
    batch job = {self, which, vl_allocate(files->count, sizeof(wanted_file))};
    for (size_t i = 0; i < files->count && !self->hub.offline; i++)
        if (!is_settled(self, files->items[i]))
            job.files[job.count++].blob = (vl_hub_blob){self->root, self->snapshot, files->items[i],
                                                        file_address(self, self->commit, files->items[i])};
    vl_pool *pool = job.count ? vl_pool_create(CONNECTIONS) : NULL;
    vl_status status = pool ? run_batch(pool, &job, err) : VL_OK;
    vl_pool_destroy(pool);
    for (size_t i = 0; i < job.count; i++)
        free(job.files[i].blob.address);
    free(job.files);
    for (size_t i = 0; i < files->count && which == VL_FETCH_ALL && status == VL_OK; i++)
        if (!vl_repository_has(self, files->items[i]))
            status = vl_repository_fail_without(self, files->items[i], err);
    return status;
}
