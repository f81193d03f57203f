#include "train/checkpoint/saver.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "train/checkpoint/folder.h"
#include "train/checkpoint/shards.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef enum { IDLE, WRITING, PUBLISHING } phase;

enum { MODEL_SECONDS_AFTER_STOP = 5 };

struct vl_saver {
    const char *output_dir;
    int64_t limit;
    vl_uploads *uploads;
    vl_ranks *ranks;
    const vl_store *store;
    vl_export export;
    const atomic_bool *stop;
    vl_chunks chunks; /* the masters come first */
    size_t master_chunks;
    vl_snapshot *snapshot;

    /* The checkpoint that is under way. While the thread runs, only it touches these. */
    phase phase;
    vl_save_request request;
    char *partial;
    bool shard_written;
    double stalled_seconds;
    vl_status status;
    vl_error err;

    pthread_t thread;
    bool has_thread;
    atomic_bool busy;
};

vl_saver *vl_saver_create(const char *output_dir, int64_t limit, vl_uploads *uploads, vl_ranks *ranks,
                          const vl_store *store, const vl_export *export, const atomic_bool *stop)
{
    vl_saver *saver = vl_allocate(1, sizeof *saver);
    *saver = (vl_saver){output_dir, limit, uploads, ranks, store, *export, stop};
    vl_shard_add_chunks(store, VL_MASTER, &saver->chunks);
    saver->master_chunks = saver->chunks.count;
    for (int i = 0; i < VL_MAX_STATE_ARRAYS && store->plan.optimizer->arrays[i]; i++)
        vl_shard_add_chunks(store, VL_STATE + i, &saver->chunks);
    return saver;
}

static void join_thread(vl_saver *saver)
{
    if (saver->has_thread)
        pthread_join(saver->thread, NULL);
    saver->has_thread = false;
}

/* A published folder no longer has the passing name, so only a failed one is removed. */
static void clean_up(vl_saver *saver)
{
    vl_error ignored;
    if (saver->partial && saver->store->rank == 0)
        vl_remove_tree(saver->partial, &ignored);
    free(saver->partial);
    json_decref(saver->request.record);
    saver->partial = NULL;
    saver->request = (vl_save_request){0};
    saver->phase = IDLE;
}

void vl_saver_destroy(vl_saver *saver)
{
    if (!saver)
        return;
    join_thread(saver);
    clean_up(saver);
    vl_snapshot_destroy(saver->snapshot);
    free(saver->chunks.items);
    free(saver);
}

int64_t vl_saver_state_bytes(const vl_saver *saver)
{
    return vl_chunks_bytes(&saver->chunks, saver->chunks.count);
}

void vl_saver_start_pinning(vl_saver *saver)
{
    if (!saver->snapshot)
        saver->snapshot = vl_snapshot_create(saver->store->k, &saver->chunks);
}

/* Rank 0 makes the folder, and all learn its name. */
static vl_status make_partial(vl_saver *saver, int64_t step, vl_error *err)
{
    char *path = vl_checkpoint_path(saver->output_dir, step);
    saver->partial = vl_path_partial(path);
    free(path);
    char *name = saver->partial + (vl_path_name(saver->partial) - saver->partial);
    vl_ranks_broadcast(saver->ranks, name, strlen(name));
    char *state = vl_shards_folder(saver->partial);
    vl_status status = saver->store->rank == 0 ? vl_folder_make(state, err) : VL_OK;
    free(state);
    return vl_ranks_agree(saver->ranks, status, err);
}

typedef struct {
    vl_shards *shards;
    const atomic_bool *stop; /* NULL if the model cannot be done without */
    double running_at;       /* when `stop` was last seen clear */
} shard_source;

static vl_status read_from_shards(void *context, const vl_parameter *parameter, const vl_piece *piece,
                                  int64_t first, int64_t count, float *values, vl_error *err)
{
    shard_source *source = context;
    if (!source->stop || !*source->stop)
        source->running_at = vl_seconds();
    if (vl_seconds() - source->running_at > MODEL_SECONDS_AFTER_STOP)
        return vl_fail(err, VL_STOPPED, "Stopped by a signal");
    return vl_shards_read_piece(source->shards, parameter, piece, first, count, values, err);
}

static vl_status export_from_shards(const vl_saver *saver, const char *checkpoint, int64_t shards,
                                    const char *folder, const atomic_bool *stop, vl_error *err)
{
    shard_source source = {.stop = stop, .running_at = vl_seconds()};
    VL_TRY(vl_shards_open(checkpoint, shards, &source.shards, err));
    vl_export export = saver->export;
    export.source = read_from_shards;
    export.context = &source;
    vl_status status = vl_export_write(&export, folder, err);
    vl_shards_close(source.shards);
    return status;
}

/* A scheduler's kill follows its signal sooner than one rank writes a large model. */
static vl_status add_model(const vl_saver *saver, vl_error *err)
{
    const atomic_bool *stop = saver->request.optimizer ? saver->stop : NULL;
    vl_status status =
        export_from_shards(saver, saver->partial, saver->store->plan.ranks, saver->partial, stop, err);
    if (status != VL_STOPPED)
        return status;
    vl_log("note: to stop in time, the checkpoint of step %lld holds only what a resume needs",
           (long long)saver->request.step);
    return VL_OK;
}

static vl_status publish(const vl_saver *saver, vl_error *err)
{
    const vl_save_request *request = &saver->request;
    if (request->model)
        VL_TRY(add_model(saver, err));
    if (!request->masters) {
        char *state = vl_shards_folder(saver->partial);
        vl_status status = vl_remove_tree(state, err);
        free(state);
        VL_TRY(status);
    }
    VL_TRY(vl_record_write(request->record, saver->partial, err));
    VL_TRY(vl_checkpoint_publish(saver->partial, saver->output_dir, request->step, err));
    char *path = vl_checkpoint_path(saver->output_dir, request->step);
    vl_log("Saved %s (training waited %.2f s)", path, saver->stalled_seconds);
    free(path);
    if (saver->uploads)
        vl_uploads_add(saver->uploads, request->step, request->best_step);
    else if (saver->limit && vl_checkpoint_prune(saver->output_dir, saver->limit, request->step,
                                                 request->best_step, err) != VL_OK)
        vl_warn("%s", err->message);
    return VL_OK;
}

static size_t chunks_wanted(const vl_saver *saver)
{
    return saver->request.optimizer ? saver->chunks.count : saver->master_chunks;
}

static void *work(void *context)
{
    vl_saver *saver = context;
    if (saver->status == VL_OK && !saver->shard_written)
        saver->status = vl_shard_write(saver->store, &saver->chunks, chunks_wanted(saver), saver->snapshot,
                                       saver->partial, &saver->err);
    saver->shard_written = true;
    if (saver->status == VL_OK && saver->phase == PUBLISHING && saver->store->rank == 0)
        saver->status = publish(saver, &saver->err);
    saver->busy = false;
    return NULL;
}

static void start_phase(vl_saver *saver, phase next)
{
    saver->phase = next;
    saver->busy = saver->has_thread = true;
    VL_ASSERT(pthread_create(&saver->thread, NULL, work, saver) == 0);
}

static vl_status end_phase(vl_saver *saver, vl_error *err)
{
    join_thread(saver);
    vl_status status = vl_ranks_agree(saver->ranks, saver->status, &saver->err);
    if (status == VL_OK && saver->phase == WRITING) {
        start_phase(saver, PUBLISHING);
        return VL_OK;
    }
    if (status != VL_OK) {
        *err = saver->err;
        vl_error_advise(err, "step %lld is not saved, and the earlier checkpoints are whole",
                        (long long)saver->request.step);
    }
    clean_up(saver);
    return status;
}

vl_status vl_saver_advance(vl_saver *saver, vl_error *err)
{
    if (saver->phase == IDLE)
        return VL_OK;
    double busy = saver->busy;
    vl_ranks_reduce(saver->ranks, VL_SUM, &busy, 1);
    return busy > 0 ? VL_OK : end_phase(saver, err);
}

vl_status vl_saver_finish(vl_saver *saver, vl_error *err)
{
    while (saver->phase != IDLE)
        VL_TRY(end_phase(saver, err));
    return VL_OK;
}

vl_status vl_saver_begin(vl_saver *saver, vl_save_request request, vl_error *err)
{
    vl_status status = vl_saver_finish(saver, err);
    saver->request = request;
    if (status == VL_OK)
        status = make_partial(saver, request.step, err);
    if (status != VL_OK) {
        clean_up(saver);
        return status;
    }
    saver->shard_written = !saver->snapshot || !vl_snapshot_ready(saver->snapshot);
    saver->status = saver->shard_written
                        ? vl_shard_write(saver->store, &saver->chunks, chunks_wanted(saver), NULL,
                                         saver->partial, &saver->err)
                        : vl_snapshot_take(saver->snapshot, chunks_wanted(saver), &saver->err);
    saver->stalled_seconds = vl_seconds() - request.asked_at;
    start_phase(saver, saver->store->plan.ranks > 1 ? WRITING : PUBLISHING);
    return VL_OK;
}

static vl_status read_from_store(void *saver, const vl_parameter *parameter, const vl_piece *piece,
                                 int64_t first, int64_t count, float *values, vl_error *err)
{
    vl_chunk run = {parameter, piece, VL_MASTER, {first, count}};
    return vl_store_read(((const vl_saver *)saver)->store, &run, values, err);
}

static vl_status export_from_store(vl_saver *saver, const char *folder, vl_error *err)
{
    vl_export export = saver->export;
    export.source = read_from_store;
    export.context = saver;
    return vl_export_write(&export, folder, err);
}

static vl_status export_from_checkpoint(const vl_saver *saver, const char *checkpoint, const char *folder,
                                        vl_error *err)
{
    vl_run_record stored = {0};
    vl_status status = vl_record_read(checkpoint, &stored, err);
    if (status == VL_OK)
        status = export_from_shards(saver, checkpoint, stored.ranks, folder, NULL, err);
    vl_record_free(&stored);
    return status;
}

/* Sharded masters reach rank 0 through the folder, which needs neither memory nor the network. */
static vl_status export_through_folder(vl_saver *saver, const char *folder, vl_error *err)
{
    const vl_store *store = saver->store;
    vl_status status = make_partial(saver, 0, err);
    if (status == VL_OK) {
        status = vl_shard_write(store, &saver->chunks, saver->master_chunks, NULL, saver->partial, err);
        status = vl_ranks_agree(saver->ranks, status, err);
    }
    if (status == VL_OK) {
        if (store->rank == 0)
            status = export_from_shards(saver, saver->partial, store->plan.ranks, folder, NULL, err);
        status = vl_ranks_agree(saver->ranks, status, err);
    }
    clean_up(saver);
    return status;
}

vl_status vl_saver_export(vl_saver *saver, const char *checkpoint, const char *folder, vl_error *err)
{
    VL_TRY(vl_saver_finish(saver, err));
    bool sharded = saver->store->plan.stage > 0;
    if (sharded && !checkpoint)
        return export_through_folder(saver, folder, err);
    vl_status status = VL_OK;
    if (saver->store->rank == 0)
        status = sharded ? export_from_checkpoint(saver, checkpoint, folder, err)
                         : export_from_store(saver, folder, err);
    return vl_ranks_agree(saver->ranks, status, err);
}
