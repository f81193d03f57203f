#include "train/state/transfer.h"

#include "shared/base/log.h"
#include "shared/base/pool.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_THREADS = 12 };

void vl_chunks_add(vl_chunks *chunks, const vl_parameter *parameter, const vl_piece *piece, vl_array array,
                   vl_interval elements)
{
    elements = vl_intersect(elements, vl_piece_interval(parameter, piece));
    for (int64_t done = 0; done < elements.count; done += VL_CHUNK_ELEMENTS) {
        vl_interval window = {elements.first + done, VL_MIN(elements.count - done, VL_CHUNK_ELEMENTS)};
        vl_interval part = vl_piece_part(parameter, piece, window);
        if (part.count)
            VL_PUSH(chunks, (vl_chunk){parameter, piece, array, part});
    }
}

vl_tensor vl_chunk_view(const vl_chunk *chunk)
{
    return vl_holding_view(&chunk->parameter->placement->flat->arrays[chunk->array],
                           vl_flat_part(chunk->parameter, chunk->piece, chunk->part));
}

int64_t vl_chunk_bytes(const vl_chunk *chunk)
{
    vl_tensor view = vl_chunk_view(chunk);
    return view.columns * (int64_t)vl_dtype_size(view.dtype);
}

/* The chunk's rows, of which the first and the last may be cut, in bytes. */
typedef struct {
    int64_t count, first_size, size, total, gap;
} chunk_rows;

static chunk_rows rows_of(const vl_chunk *chunk)
{
    int64_t element = (int64_t)vl_dtype_size(vl_chunk_view(chunk).dtype), columns = chunk->piece->columns;
    int64_t skipped = chunk->part.first % columns;
    return (chunk_rows){vl_divide_up(skipped + chunk->part.count, columns), (columns - skipped) * element,
                        columns * element, chunk->part.count * element,
                        (chunk->parameter->columns - columns) * element};
}

void vl_chunk_squeeze(const vl_chunk *chunk, void *values)
{
    chunk_rows rows = rows_of(chunk);
    for (int64_t row = 1; rows.gap && row < rows.count; row++) {
        int64_t start = rows.first_size + (row - 1) * rows.size;
        memmove((char *)values + start, (char *)values + start + row * rows.gap,
                (size_t)VL_MIN(rows.size, rows.total - start));
    }
}

static void spread(const vl_chunk *chunk, char *values)
{
    chunk_rows rows = rows_of(chunk);
    for (int64_t row = rows.count - 1; rows.gap && row >= 1; row--) {
        int64_t start = rows.first_size + (row - 1) * rows.size;
        char *place = values + start + row * rows.gap;
        memmove(place, values + start, (size_t)VL_MIN(rows.size, rows.total - start));
        memset(place - rows.gap, 0, (size_t)rows.gap);
    }
}

typedef struct {
    const vl_kernels *k;
    const vl_chunks *chunks;
    vl_chunk_source *source;
    void *context;
    char *buffers;                  /* one for each worker */
    vl_event *copied[MOST_THREADS]; /* out of that buffer */
    vl_progress *progress;
    atomic_bool failed;
    vl_error *err; /* belongs to the worker that sets `failed` */
} upload;

static void upload_chunk(void *context, int64_t item, int worker)
{
    upload *job = context;
    if (job->failed)
        return;
    const vl_kernels *k = job->k;
    const vl_chunk *chunk = &job->chunks->items[item];
    vl_tensor view = vl_chunk_view(chunk);
    char *buffer = job->buffers + (size_t)worker * VL_CHUNK_BYTES;
    vl_error err;
    if (k->host_wait(k, job->copied[worker], &err) != VL_OK ||
        job->source(job->context, chunk, buffer, view.dtype, &err) != VL_OK) {
        if (!atomic_exchange(&job->failed, true))
            *job->err = err;
        return;
    }
    spread(chunk, buffer);
    k->copy(k, VL_UPLOAD_STREAM, view.data, buffer, vl_chunk_bytes(chunk));
    k->event_record(k, job->copied[worker], VL_UPLOAD_STREAM);
    if (job->progress)
        vl_progress_add(job->progress, vl_chunk_bytes(chunk));
}

static vl_status upload_chunks(const vl_store *store, upload *job, vl_error *err)
{
    const vl_kernels *k = store->k;
    int64_t bytes = 0;
    for (size_t i = 0; i < job->chunks->count; i++)
        bytes += vl_chunk_bytes(&job->chunks->items[i]);
    int threads = (int)VL_MIN(VL_MIN(vl_cpu_count(), MOST_THREADS), bytes / VL_CHUNK_BYTES + 1);
    void *buffers = NULL;
    VL_TRY(k->host_wait(k, NULL, err));
    VL_TRY(k->allocate(k, VL_PINNED_MEMORY, (int64_t)threads * VL_CHUNK_BYTES, &buffers, err));
    job->buffers = buffers;
    job->progress = store->rank == 0 ? vl_progress_start("Loading", NULL, bytes) : NULL;
    for (int i = 0; i < threads; i++)
        job->copied[i] = k->event_create(k);

    vl_pool *pool = vl_pool_create(threads);
    vl_pool_run(pool, (int64_t)job->chunks->count, upload_chunk, job);
    vl_pool_destroy(pool);
    vl_error unreported;
    vl_status status = k->host_wait(k, NULL, job->failed ? &unreported : err);

    for (int i = 0; i < threads; i++)
        k->event_destroy(k, job->copied[i]);
    if (job->progress)
        vl_progress_finish(job->progress);
    k->release(k, VL_PINNED_MEMORY, buffers);
    return job->failed ? err->status : status;
}

/* Which arrays are filled from a source, for each kind of flat. */
typedef struct {
    bool arrays[VL_FLAT_KINDS][VL_ARRAYS];
    bool frozen_pieces;
} selection;

static bool is_selected(const selection *chosen, const vl_flat *flat, vl_array array)
{
    return chosen->arrays[flat->kind][array] && vl_layout_is_separate(flat, array);
}

/* Host memory cannot be gathered, so a rank reads all that it holds there. */
static vl_interval elements_to_read(const vl_store *store, const vl_flat *flat, vl_array array)
{
    return vl_store_is_on_host(store, flat, array) ? flat->arrays[array].held : flat->shard;
}

static void gather_unread(const vl_store *store, const selection *chosen, const vl_flat *flat)
{
    for (vl_array array = 0; array < VL_ARRAYS; array++) {
        const vl_holding *holding = &flat->arrays[array];
        if (!is_selected(chosen, flat, array) ||
            holding->held.count == elements_to_read(store, flat, array).count)
            continue;
        store->collectives->all_gather(store->collectives, holding->data,
                                       vl_holding_view(holding, flat->shard).data,
                                       flat->shard.count * (int64_t)vl_dtype_size(holding->dtype));
    }
}

static vl_status fill(vl_store *store, const selection *chosen, vl_chunk_source *source, void *context,
                      vl_error *err)
{
    const vl_parameters *parameters = store->parameters;
    vl_chunks chunks = {0};
    for (size_t p = 0; p < parameters->all.count; p++) {
        const vl_parameter *parameter = parameters->all.items[p];
        const vl_flat *flat = parameter->placement->flat;
        for (const vl_piece *piece = parameter->pieces; piece < parameter->pieces + parameter->piece_count;
             piece++)
            for (vl_array array = 0; array < VL_ARRAYS; array++)
                if (is_selected(chosen, flat, array) && (piece->trained || chosen->frozen_pieces))
                    vl_chunks_add(&chunks, parameter, piece, array, elements_to_read(store, flat, array));
    }
    upload job = {store->k, &chunks, source, context, .err = err};
    vl_status status = upload_chunks(store, &job, err);
    free(chunks.items);

    for (size_t u = 0; u < parameters->units.count; u++)
        for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++)
            gather_unread(store, chosen, &parameters->units.items[u]->flats[kind]);
    vl_store_order_streams(store, VL_COLLECTIVE_STREAM, VL_COMPUTE_STREAM);
    return status;
}

vl_status vl_store_load(vl_store *store, vl_chunk_source *source, void *context, bool exact, vl_error *err)
{
    bool on_device = exact && !store->plan.offload;
    selection chosen = {.frozen_pieces = true};
    for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++) {
        chosen.arrays[kind][VL_WEIGHTS] = true;
        chosen.arrays[kind][VL_MASTER] = kind != VL_LARGE_FLAT || !on_device;
    }
    VL_TRY(fill(store, &chosen, source, context, err));
    for (size_t u = 0; on_device && u < store->parameters->units.count; u++) {
        const vl_flat *flat = &store->parameters->units.items[u]->flats[VL_LARGE_FLAT];
        if (!vl_layout_is_separate(flat, VL_MASTER))
            continue;
        vl_accumulator master = {vl_holding_view(&flat->arrays[VL_MASTER], flat->owned), .empty = true};
        store->k->add(store->k, master, vl_holding_view(&flat->arrays[VL_WEIGHTS], flat->owned), 1);
    }
    return VL_OK;
}

vl_status vl_store_restore(vl_store *store, vl_chunk_source *source, void *context, bool moments,
                           vl_error *err)
{
    selection chosen = {0};
    for (vl_flat_kind kind = VL_LARGE_FLAT; kind < VL_FLAT_KINDS; kind++) {
        chosen.arrays[kind][VL_WEIGHTS] = chosen.arrays[kind][VL_MASTER] = true;
        chosen.arrays[kind][VL_FIRST_MOMENT] = chosen.arrays[kind][VL_SECOND_MOMENT] = moments;
    }
    vl_status status = fill(store, &chosen, source, context, err);
    for (size_t u = 0; store->plan.stage >= 3 && u < store->parameters->units.count; u++)
        vl_store_share_weights(store, store->parameters->units.items[u]);
    return status;
}

vl_status vl_store_stage(const vl_store *store, const vl_chunk *chunk, vl_error *err)
{
    const vl_kernels *k = store->k;
    VL_TRY(k->host_wait(k, NULL, err));
    k->copy(k, VL_DOWNLOAD_STREAM, store->staging, vl_chunk_view(chunk).data, vl_chunk_bytes(chunk));
    return k->host_wait(k, NULL, err);
}

vl_status vl_store_read(const vl_store *store, const vl_chunk *run, float *values, vl_error *err)
{
    vl_chunks chunks = {0};
    vl_chunks_add(&chunks, run->parameter, run->piece, run->array,
                  vl_flat_part(run->parameter, run->piece, run->part));
    vl_status status = VL_OK;
    for (size_t i = 0; status == VL_OK && i < chunks.count; i++) {
        const vl_chunk *chunk = &chunks.items[i];
        status = vl_store_stage(store, chunk, err);
        vl_chunk_squeeze(chunk, store->staging);
        vl_convert(values + (chunk->part.first - run->part.first), VL_F32, store->staging,
                   vl_chunk_view(chunk).dtype, (size_t)chunk->part.count);
    }
    free(chunks.items);
    return status;
}
