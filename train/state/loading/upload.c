#include "train/state/loading/upload.h"

#include "shared/base/log.h"
#include "shared/base/pool.h"
#include "shared/base/progress.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { MOST_THREADS = 12 };

struct vl_uploader {
    const vl_kernels *k;
    vl_chunk_source *source;
    void *context;
    char *buffers;                  /* one for each worker */
    vl_event *copied[MOST_THREADS]; /* out of that buffer */
    vl_pool *pool;
    vl_progress *progress;

    const vl_chunks *chunks;
    vl_tensor piece;
    atomic_bool failed;
    vl_error err; /* belongs to the worker that sets `failed` */
};

vl_status vl_uploader_open(const vl_store *store, vl_chunk_source *source, void *context, int64_t bytes,
                           vl_uploader **out, vl_error *err)
{
    const vl_kernels *k = store->k;
    int threads = vl_cpu_count();
    threads = (int)VL_MIN(VL_MIN(threads, MOST_THREADS), bytes / VL_CHUNK_BYTES + 1);
    void *buffers = NULL;
    VL_TRY(k->allocate(k, VL_PINNED_MEMORY, (int64_t)threads * VL_CHUNK_BYTES, &buffers, err));
    vl_uploader *uploader = *out = vl_allocate(1, sizeof *uploader);
    *uploader = (vl_uploader){k, source, context, buffers, .pool = vl_pool_create(threads)};
    for (int i = 0; i < vl_pool_size(uploader->pool); i++)
        uploader->copied[i] = k->event_create(k);
    uploader->progress = store->rank == 0 ? vl_progress_start("Loading", NULL, bytes) : NULL;
    return VL_OK;
}

void vl_uploader_close(vl_uploader *uploader)
{
    if (!uploader)
        return;
    const vl_kernels *k = uploader->k;
    if (uploader->progress)
        vl_progress_finish(uploader->progress);
    for (int i = 0; i < vl_pool_size(uploader->pool); i++)
        k->event_destroy(k, uploader->copied[i]);
    vl_pool_destroy(uploader->pool);
    k->release(k, VL_PINNED_MEMORY, uploader->buffers);
    free(uploader);
}

static vl_status upload_chunk(vl_uploader *uploader, const vl_chunk *chunk, int worker, vl_error *err)
{
    const vl_kernels *k = uploader->k;
    bool to_store = !uploader->piece.data;
    vl_tensor to =
        to_store ? vl_chunk_view(chunk) : vl_columns(uploader->piece, chunk->part.first, chunk->part.count);
    int64_t bytes = to.columns * (int64_t)vl_dtype_size(to.dtype);
    char *buffer = uploader->buffers + (size_t)worker * VL_CHUNK_BYTES;
    VL_TRY(k->host_wait(k, uploader->copied[worker], err));
    VL_TRY(uploader->source(uploader->context, chunk, buffer, to.dtype, err));
    if (to_store)
        vl_chunk_spread(chunk, buffer);
    k->copy(k, VL_UPLOAD_STREAM, to.data, buffer, bytes);
    k->event_record(k, uploader->copied[worker], VL_UPLOAD_STREAM);
    if (uploader->progress)
        vl_progress_add(uploader->progress, bytes);
    return VL_OK;
}

static void upload_task(void *context, int64_t item, int worker)
{
    vl_uploader *uploader = context;
    vl_error err;
    if (!uploader->failed && upload_chunk(uploader, &uploader->chunks->items[item], worker, &err) != VL_OK &&
        !atomic_exchange(&uploader->failed, true))
        uploader->err = err;
}

vl_status vl_uploader_run(vl_uploader *uploader, const vl_chunks *chunks, vl_tensor piece, vl_error *err)
{
    const vl_kernels *k = uploader->k;
    VL_TRY(k->host_wait(k, NULL, err));
    uploader->chunks = chunks;
    uploader->piece = piece;
    vl_pool_run(uploader->pool, (int64_t)chunks->count, upload_task, uploader);
    VL_TRY(k->host_wait(k, NULL, err));
    if (!uploader->failed)
        return VL_OK;
    *err = uploader->err;
    return err->status;
}
