#include "train/checkpoint/saver.h"

#include "shared/base/log.h"
#include "shared/base/thread.h"
#include "shared/files/files.h"
#include "shared/model/checksum.h"
#include "train/checkpoint/folder.h"
#include "train/checkpoint/shards.h"
#include "train/weights/files.h"

#include <stdlib.h>

typedef enum { IDLE, WRITING, PUBLISHING } phase;

enum { MODEL_SECONDS_AFTER_STOP = 5 };

struct vl_saver {
    vl_saver_setup run;
    vl_export export;
    vl_chunks chunks; /* the masters come first */
    size_t master_chunks;
    vl_snapshot *snapshot;

    /* The checkpoint that is under way. While the thread runs, only it touches these. */
    phase phase;
    vl_save_request request;
    char *partial;
    bool shard_written;
    uint64_t *checksums; /* of each rank's shard */
    double stalled_seconds;
    vl_status status;
    vl_error err;

    pthread_t thread;
    bool has_thread;
    atomic_bool busy;
};

vl_saver *vl_saver_create(const vl_saver_setup *setup, const vl_export *export)
{
    const vl_store *store = setup->store;
    vl_saver *saver = vl_allocate(1, sizeof *saver);
    *saver = (vl_saver){*setup, *export};
    saver->export.frozen_source = vl_base_weights_read;
    saver->export.copy_source = vl_base_weights_copy;
    saver->export.frozen_context = setup->base;
    saver->checksums = vl_allocate((size_t)store->plan.ranks, sizeof *saver->checksums);
    vl_shard_add_chunks(store, VL_MASTER, &saver->chunks);
    saver->master_chunks = saver->chunks.count;
    for (vl_array array = VL_STATE; array < VL_ARRAYS; array++)
        vl_shard_add_chunks(store, array, &saver->chunks);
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
    if (saver->partial && saver->run.store->rank == 0)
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
    free(saver->checksums);
    free(saver);
}

int64_t vl_saver_state_bytes(const vl_saver *saver)
{
    return vl_chunks_bytes(&saver->chunks, saver->chunks.count);
}

void vl_saver_start_pinning(vl_saver *saver)
{
    if (!saver->snapshot)
        saver->snapshot = vl_snapshot_create(saver->run.store->k, &saver->chunks);
}

static vl_status make_partial(vl_saver *saver, int64_t step, vl_error *err)
{
    char *path = vl_checkpoint_path(saver->run.output_dir, step);
    vl_status status = vl_shards_make_partial(saver->run.ranks, path, &saver->partial, err);
    free(path);
    return status;
}

static vl_status write_shard(vl_saver *saver, size_t chunks, const vl_snapshot *snapshot, vl_error *err)
{
    return vl_shard_write(saver->run.store, &saver->chunks, chunks, snapshot, saver->partial,
                          &saver->checksums[saver->run.store->rank], err);
}

static bool secure_base(const vl_saver *saver)
{
    return vl_base_weights_secure(saver->run.base, &saver->export, saver->run.store, saver->run.output_dir);
}

static vl_status write_model(const vl_saver *saver, vl_piece_source *source, void *context,
                             const char *folder, vl_record_contents *written, vl_error *err)
{
    uint64_t checksum = 0;
    vl_export export = saver->export;
    export.source = source;
    export.context = context;
    export.checksum = &checksum;
    VL_TRY(vl_export_write(&export, folder, err));
    written->model = vl_model_files_describe(folder, checksum);
    return VL_OK;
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

static vl_status export_from_shards(const vl_saver *saver, shard_source source, const char *checkpoint,
                                    int64_t shards, const char *folder, vl_record_contents *written,
                                    vl_error *err)
{
    source.running_at = vl_seconds();
    VL_TRY(vl_shards_open(checkpoint, shards, &source.shards, err));
    vl_status status = write_model(saver, read_from_shards, &source, folder, written, err);
    vl_shards_close(source.shards);
    return status;
}

/* A scheduler's kill follows its signal sooner than one rank writes a large model. */
static vl_status add_model(const vl_saver *saver, vl_record_contents *contents, vl_error *err)
{
    shard_source source = {.stop = saver->request.optimizer ? saver->run.stop : NULL};
    vl_status status = export_from_shards(saver, source, saver->partial, saver->run.store->plan.ranks,
                                          saver->partial, contents, err);
    long long step = saver->request.step;
    if (status == VL_STOPPED)
        vl_log("note: to stop in time, the checkpoint of step %lld holds only what a resume needs", step);
    else if (status != VL_OK && vl_base_weights_failed(saver->run.base))
        vl_warn("the checkpoint of step %lld holds the trained state, but no model: %s", step, err->message);
    else
        return status;
    return VL_OK;
}

static vl_status complete(const vl_saver *saver, vl_record_contents *contents, vl_error *err)
{
    const vl_save_request *request = &saver->request;
    if (request->model)
        VL_TRY(add_model(saver, contents, err));
    if (request->masters || !contents->model) {
        contents->state = json_array();
        for (int rank = 0; rank < saver->run.store->plan.ranks; rank++)
            json_array_append_new(contents->state, vl_checksum_to_json(saver->checksums[rank]));
    } else {
        char *state = vl_shards_folder(saver->partial);
        vl_status status = vl_remove_tree(state, err);
        free(state);
        VL_TRY(status);
    }
    VL_TRY(vl_checkpoint_carry_run_id(saver->run.output_dir, saver->partial, err));
    if (saver->run.uploads)
        VL_TRY(vl_uploads_mark(saver->partial, err));
    return vl_record_write(request->record, contents, saver->partial, err);
}

static vl_status publish(const vl_saver *saver, vl_error *err)
{
    const vl_save_request *request = &saver->request;
    vl_record_contents contents = {0};
    vl_status status = complete(saver, &contents, err);
    vl_record_contents_free(&contents);
    VL_TRY(status);
    VL_TRY(vl_checkpoint_publish(saver->partial, saver->run.output_dir, request->step, err));
    char *path = vl_checkpoint_path(saver->run.output_dir, request->step);
    vl_log("Saved %s (training waited %.2f s) in %.2f s", path, saver->stalled_seconds,
           vl_seconds() - request->asked_at);
    free(path);
    vl_error failure;
    if (saver->run.uploads)
        vl_uploads_add(saver->run.uploads, request->step, request->best_step);
    else if (saver->run.limit && vl_checkpoint_prune(saver->run.output_dir, saver->run.limit, request->step,
                                                     request->best_step, &failure) != VL_OK)
        vl_warn("%s", failure.message);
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
        saver->status = write_shard(saver, chunks_wanted(saver), saver->snapshot, &saver->err);
    saver->shard_written = true;
    if (saver->status == VL_OK && saver->phase == PUBLISHING && saver->run.store->rank == 0)
        saver->status = publish(saver, &saver->err);
    saver->busy = false;
    return NULL;
}

static void start_phase(vl_saver *saver, phase next)
{
    saver->phase = next;
    saver->busy = saver->has_thread = true;
    saver->thread = vl_thread_start(work, saver);
}

static vl_status end_phase(vl_saver *saver, vl_error *err)
{
    join_thread(saver);
    vl_status status = vl_ranks_agree(saver->run.ranks, saver->status, &saver->err);
    if (status == VL_OK && saver->phase == WRITING) {
        uint64_t own = saver->checksums[saver->run.store->rank];
        vl_ranks_gather(saver->run.ranks, saver->checksums, &own, sizeof own);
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
    vl_ranks_reduce(saver->run.ranks, VL_SUM, &busy, 1);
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
    if (status == VL_OK && request.model)
        secure_base(saver);
    if (status == VL_OK)
        status = make_partial(saver, request.step, err);
    if (status != VL_OK) {
        clean_up(saver);
        return status;
    }
    saver->shard_written = !saver->snapshot || !vl_snapshot_ready(saver->snapshot);
    saver->status = saver->shard_written
                        ? write_shard(saver, chunks_wanted(saver), NULL, &saver->err)
                        : vl_snapshot_take(saver->snapshot, chunks_wanted(saver), &saver->err);
    saver->stalled_seconds = vl_seconds() - request.asked_at;
    start_phase(saver, saver->run.store->plan.ranks > 1 ? WRITING : PUBLISHING);
    return VL_OK;
}

static vl_status read_from_store(void *saver, const vl_parameter *parameter, const vl_piece *piece,
                                 int64_t first, int64_t count, float *values, vl_error *err)
{
    vl_chunk run = {parameter, piece, VL_MASTER, {first, count}};
    return vl_store_read(((const vl_saver *)saver)->run.store, &run, values, err);
}

static vl_status export_from_checkpoint(const vl_saver *saver, const char *checkpoint, const char *folder,
                                        vl_record_contents *written, vl_error *err)
{
    vl_run_record stored = {0};
    vl_status status = vl_record_read(checkpoint, &stored, err);
    if (status == VL_OK)
        status = export_from_shards(saver, (shard_source){0}, checkpoint, stored.ranks, folder, written, err);
    vl_record_free(&stored);
    return status;
}

/* Sharded masters reach rank 0 through the folder, which needs neither memory nor the network. */
static vl_status export_through_folder(vl_saver *saver, const char *folder, vl_record_contents *written,
                                       vl_error *err)
{
    const vl_store *store = saver->run.store;
    vl_status status = make_partial(saver, 0, err);
    if (status == VL_OK)
        status = vl_ranks_agree(saver->run.ranks, write_shard(saver, saver->master_chunks, NULL, err), err);
    if (status == VL_OK) {
        if (store->rank == 0)
            status = export_from_shards(saver, (shard_source){0}, saver->partial, store->plan.ranks, folder,
                                        written, err);
        status = vl_ranks_agree(saver->run.ranks, status, err);
    }
    clean_up(saver);
    return status;
}

static vl_status export_once(vl_saver *saver, const char *checkpoint, const char *folder,
                             vl_record_contents *written, vl_error *err)
{
    bool sharded = saver->run.store->plan.stage > 0;
    if (sharded && !checkpoint)
        return export_through_folder(saver, folder, written, err);
    vl_status status = VL_OK;
    if (saver->run.store->rank == 0)
        status = sharded ? export_from_checkpoint(saver, checkpoint, folder, written, err)
                         : write_model(saver, read_from_store, saver, folder, written, err);
    return vl_ranks_agree(saver->run.ranks, status, err);
}

vl_status vl_saver_export(vl_saver *saver, const char *checkpoint, const char *folder,
                          vl_record_contents *written, vl_error *err)
{
    VL_TRY(vl_saver_finish(saver, err));
    secure_base(saver);
    vl_status status = export_once(saver, checkpoint, folder, written, err);
    /* A change of the base that only its checksums show is found during the export. */
    return status != VL_OK && secure_base(saver) ? export_once(saver, checkpoint, folder, written, err)
                                                 : status;
}
