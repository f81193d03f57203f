#include "train/checkpoint/uploads.h"

#include "shared/base/log.h"
#include "shared/base/thread.h"
#include "shared/files/files.h"
#include "shared/net/rclone.h"
#include "train/checkpoint/folder.h"
#include "train/checkpoint/shards.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { LONGEST_PAUSE_SECONDS = 300, LAST_TRIES = 3 };

/* A step can be saved again, so a remote checkpoint of its name need not be its copy. A checkpoint holds this
 * file until it has one. */
static const char MARK[] = ".not-uploaded";

struct vl_uploads {
    char *folder, *remote;
    int64_t limit;
    vl_step_list copied; /* the thread's, while it runs */

    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int64_t newest, best;
    bool has_work, ending;
};

static bool has_step(const vl_step_list *steps, int64_t step)
{
    for (size_t i = 0; i < steps->count; i++)
        if (steps->items[i] == step)
            return true;
    return false;
}

static char *remote_checkpoint(const vl_uploads *uploads, int64_t step)
{
    char *local = vl_checkpoint_path(uploads->folder, step);
    char *remote = vl_remote_join(uploads->remote, vl_path_name(local));
    free(local);
    return remote;
}

static vl_status list_remote(vl_uploads *uploads, vl_error *err)
{
    vl_strings records = {0};
    vl_status status =
        vl_remote_list(uploads->remote, "/checkpoint-{{[0-9]+}}/" VL_RECORD_FILE, &records, err);
    for (size_t i = 0; i < records.count; i++) {
        int64_t step = strtoll(records.items[i] + strlen("checkpoint-"), NULL, 10);
        VL_PUSH(&uploads->copied, step);
    }
    vl_strings_free(&records);
    return status;
}

/* A checkpoint of that step is then uploaded again. */
static void forget_copy(vl_uploads *uploads, int64_t step)
{
    vl_step_list *copied = &uploads->copied;
    for (size_t i = 0; i < copied->count; i++)
        if (copied->items[i] == step)
            copied->items[i] = copied->items[--copied->count];
}

static int64_t newest_copy(const vl_uploads *uploads)
{
    int64_t newest = 0;
    for (size_t i = 0; i < uploads->copied.count; i++)
        newest = VL_MAX(newest, uploads->copied.items[i]);
    return newest;
}

/* Also tells which checkpoint was the best at that step. */
static vl_status download(vl_uploads *uploads, int64_t step, int64_t *best, vl_error *err)
{
    char *from = remote_checkpoint(uploads, step), *to = vl_checkpoint_path(uploads->folder, step);
    char *partial = vl_path_partial(to);
    vl_run_record record;
    vl_record_init(&record);
    vl_log("Downloading %s", from);
    vl_status status = vl_remote_copy(from, partial, NULL, err);
    vl_shards *state = NULL;
    if (status == VL_OK)
        status = vl_checkpoint_open(partial, step, false, &(vl_launch){.size = 1}, &record, &state, err);
    vl_shards_close(state);
    if (status == VL_BAD_DATA) {
        vl_warn("%s is not whole, and is passed over: %s", from, err->message);
        forget_copy(uploads, step);
    }
    if (status == VL_OK)
        status = vl_checkpoint_publish(partial, uploads->folder, step, err);
    *best = record.best_step;
    vl_error ignored;
    vl_remove_tree(partial, &ignored);
    vl_record_free(&record);
    free(partial);
    free(to);
    free(from);
    return status;
}

static vl_status catch_up(vl_uploads *uploads, vl_error *err)
{
    int64_t newest = 0, best = 0;
    vl_step_list local = {0};
    vl_status status = list_remote(uploads, err);
    if (status == VL_OK)
        status = vl_checkpoint_list(uploads->folder, &local, err);
    while (status == VL_OK && (newest = newest_copy(uploads)) > (local.count ? local.items[0] : 0)) {
        status = download(uploads, newest, &best, err);
        if (has_step(&uploads->copied, newest))
            break;
        status = VL_OK;
        best = 0;
    }
    if (status == VL_OK && best != newest && has_step(&uploads->copied, best) && !has_step(&local, best)) {
        status = download(uploads, best, &best, err);
        status = status == VL_BAD_DATA ? VL_OK : status;
    }
    free(local.items);
    return status;
}

static vl_status upload_folder(const char *from, const char *to, const char *left_out, vl_error *err)
{
    const char *without_record = "- /" VL_RECORD_FILE;
    VL_TRY(vl_remote_copy(from, to, (const char *[]){without_record, "- .*", "- *.partial/", left_out, NULL},
                          err));
    char *record = vl_path_join(from, VL_RECORD_FILE), *copy = vl_remote_join(to, VL_RECORD_FILE);
    vl_status status = vl_is_file(record) ? vl_remote_copy_file(record, copy, err) : VL_OK;
    free(copy);
    free(record);
    return status;
}

/* The folder is held open, since another save of the step may take its name meanwhile. */
static vl_status upload_checkpoint(vl_uploads *uploads, int64_t step, vl_error *err)
{
    char *from = vl_checkpoint_path(uploads->folder, step), *to = remote_checkpoint(uploads, step);
    vl_status status = VL_OK;
    if (!has_step(&uploads->copied, step) || vl_folder_has(from, MARK)) {
        int folder = open(from, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        status = folder < 0 ? vl_fail_errno(err, "open", from) : upload_folder(from, to, NULL, err);
        if (status == VL_OK) {
            unlinkat(folder, MARK, 0);
            VL_PUSH(&uploads->copied, step);
            vl_log("Uploaded %s", to);
        }
        if (folder >= 0)
            close(folder);
    }
    free(to);
    free(from);
    return status;
}

/* Uploads every checkpoint that has no copy, the newest first, and only then deletes any. */
static vl_status upload_checkpoints(vl_uploads *uploads, int64_t newest, int64_t best, vl_error *err)
{
    vl_step_list local = {0};
    vl_status status = vl_checkpoint_list(uploads->folder, &local, err);
    for (size_t i = 0; status == VL_OK && i < local.count; i++)
        status = upload_checkpoint(uploads, local.items[i], err);
    free(local.items);
    if (status == VL_OK && uploads->limit && newest)
        status = vl_checkpoint_prune(uploads->folder, uploads->limit, newest, best, err);
    return status;
}

static void *work(void *context)
{
    vl_uploads *uploads = context;
    int pause_seconds = 1;
    pthread_mutex_lock(&uploads->lock);
    while (!uploads->ending) {
        if (!uploads->has_work) {
            pthread_cond_wait(&uploads->changed, &uploads->lock);
            continue;
        }
        int64_t newest = uploads->newest, best = uploads->best;
        uploads->has_work = false;
        pthread_mutex_unlock(&uploads->lock);
        vl_error err;
        vl_status status = upload_checkpoints(uploads, newest, best, &err);
        pthread_mutex_lock(&uploads->lock);
        pause_seconds = status == VL_OK ? 1 : VL_MIN(2 * pause_seconds, LONGEST_PAUSE_SECONDS);
        if (status != VL_OK && !uploads->ending) {
            vl_warn("%s; the checkpoints stay here, and the next try is in %d s", err.message, pause_seconds);
            uploads->has_work = true;
            pthread_cond_timedwait(&uploads->changed, &uploads->lock,
                                   &(struct timespec){time(NULL) + pause_seconds});
        }
    }
    pthread_mutex_unlock(&uploads->lock);
    return NULL;
}

static void destroy(vl_uploads *uploads)
{
    free(uploads->copied.items);
    free(uploads->remote);
    free(uploads->folder);
    free(uploads);
}

vl_status vl_uploads_start(const char *folder, const char *remote, int64_t limit, vl_uploads **out,
                           vl_error *err)
{
    vl_uploads *uploads = vl_allocate(1, sizeof *uploads);
    *uploads = (vl_uploads){
        .folder = vl_format("%s%s", *folder == '/' ? "" : "./", folder), /* to rclone, "a:b" is a remote */
        .remote = vl_copy_text(remote),
        .limit = limit,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .has_work = true,
    };
    if (catch_up(uploads, err) != VL_OK) {
        destroy(uploads);
        return vl_error_locate(err, "--upload_to");
    }
    uploads->thread = vl_thread_start(work, uploads);
    *out = uploads;
    return VL_OK;
}

vl_status vl_uploads_mark(const char *partial, vl_error *err)
{
    return vl_file_write_in(partial, MARK, "", 0, err);
}

void vl_uploads_add(vl_uploads *uploads, int64_t step, int64_t best_step)
{
    pthread_mutex_lock(&uploads->lock);
    uploads->newest = step;
    uploads->best = best_step;
    uploads->has_work = true;
    pthread_cond_signal(&uploads->changed);
    pthread_mutex_unlock(&uploads->lock);
}

static vl_status upload_everything(vl_uploads *uploads, vl_error *err)
{
    VL_TRY(upload_checkpoints(uploads, uploads->newest, uploads->best, err));
    return upload_folder(uploads->folder, uploads->remote, "- /checkpoint-*/", err);
}

vl_status vl_uploads_finish(vl_uploads *uploads, vl_error *err)
{
    if (!uploads)
        return VL_OK;
    pthread_mutex_lock(&uploads->lock);
    uploads->ending = true;
    pthread_cond_signal(&uploads->changed);
    pthread_mutex_unlock(&uploads->lock);
    pthread_join(uploads->thread, NULL);

    vl_status status = upload_everything(uploads, err);
    for (int tries = 1; status != VL_OK && tries < LAST_TRIES; tries++) {
        vl_sleep_ms(1000 * tries);
        status = upload_everything(uploads, err);
    }
    if (status != VL_OK)
        vl_error_advise(err, "everything is whole in %s, and the same command uploads what is missing",
                        uploads->folder);
    destroy(uploads);
    return status;
}
