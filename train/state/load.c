#include "train/state/load.h"

#include "kernels/operations/add.h"
#include "shared/base/log.h"
#include "shared/base/pool.h"

#include <stdlib.h>

enum { MOST_THREADS = 12 };

/* Several threads read chunks from a source, each into a pinned buffer of its own, and copy them up. */
typedef struct {
    const vl_kernels *k;
    vl_chunk_source *source;
    void *context;
    char *buffers;                  /* one for each worker */
    vl_event *copied[MOST_THREADS]; /* out of that buffer */
    vl_pool *pool;
    vl_progress *progress;

    const vl_chunks *chunks;
    vl_tensor piece;
} chunk_uploader;

/* `bytes` is about what all its runs will move. */
static vl_status open_uploader(const vl_store *store, vl_chunk_source *source, void *context, int64_t bytes,
                               chunk_uploader **out, vl_error *err)
{
    const vl_kernels *k = store->k;
    int threads = vl_cpu_count();
    threads = (int)VL_MIN(VL_MIN(threads, MOST_THREADS), bytes / VL_CHUNK_BYTES + 1);
    void *buffers = NULL;
    VL_TRY(k->allocate(k, VL_PINNED_MEMORY, (int64_t)threads * VL_CHUNK_BYTES, &buffers, err));
    chunk_uploader *uploader = *out = vl_allocate(1, sizeof *uploader);
    *uploader = (chunk_uploader){k, source, context, buffers, .pool = vl_pool_create(threads)};
    for (int i = 0; i < vl_pool_size(uploader->pool); i++)
        uploader->copied[i] = k->event_create(k);
    uploader->progress = store->rank == 0 ? vl_progress_start("Loading", NULL, bytes) : NULL;
    return VL_OK;
}

static void close_uploader(chunk_uploader *uploader)
{
    if (!uploader)
        return;
    const vl_kernels *k = uploader->k;
    vl_progress_finish(uploader->progress);
    for (int i = 0; i < vl_pool_size(uploader->pool); i++)
        k->event_destroy(k, uploader->copied[i]);
    vl_pool_destroy(uploader->pool);
    k->release(k, VL_PINNED_MEMORY, uploader->buffers);
    free(uploader);
}

static vl_status upload_chunk(void *context, int64_t item, int worker, vl_error *err)
{
    const chunk_uploader *uploader = context;
    const vl_chunk *chunk = &uploader->chunks->items[item];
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
    vl_progress_add(uploader->progress, bytes);
    return VL_OK;
}

/* Waits until the device is idle, before and after. The chunks go to their places in the store; or, if
 * `piece` has data, they are all of one piece and go there, without padding. */
static vl_status run_uploader(chunk_uploader *uploader, const vl_chunks *chunks, vl_tensor piece,
                              vl_error *err)
{
    const vl_kernels *k = uploader->k;
    VL_TRY(k->host_wait(k, NULL, err));
    uploader->chunks = chunks;
    uploader->piece = piece;
    vl_status status = vl_pool_try(uploader->pool, (int64_t)chunks->count, upload_chunk, uploader, err);
    VL_TRY(k->host_wait(k, NULL, err));
    return status;
}

typedef struct {
    const vl_parameter *parameter;
    int index;
    vl_interval held; /* of its bytes in the flat */
} held_piece;

typedef struct {
    held_piece *items;
    size_t count, capacity;
    int64_t most_elements, most_bytes, elements;
} held_pieces;

static held_pieces list_pieces(const vl_parameters *parameters)
{
    held_pieces pieces = {0};
    for (size_t p = 0; p < parameters->all.count; p++) {
        const vl_parameter *parameter = parameters->all.items[p];
        for (int i = 0; parameter->quantised && i < parameter->piece_count; i++) {
            vl_interval bytes = vl_quantised_interval(parameter, i);
            vl_interval held = vl_intersect(bytes, parameter->placement->flat->arrays[VL_WEIGHTS].held);
            if (!held.count)
                continue;
            VL_PUSH(&pieces, (held_piece){parameter, i, held});
            int64_t elements = parameter->pieces[i].rows * parameter->pieces[i].columns;
            pieces.elements += elements;
            pieces.most_elements = VL_MAX(pieces.most_elements, elements);
            pieces.most_bytes = VL_MAX(pieces.most_bytes, bytes.count);
        }
    }
    return pieces;
}

static vl_status load_piece(const vl_kernels *k, chunk_uploader *uploader, held_piece held, char *codes,
                            void *values, vl_error *err)
{
    const vl_piece *piece = &held.parameter->pieces[held.index];
    int64_t elements = piece->rows * piece->columns;
    vl_chunks chunks = {0};
    for (int64_t first = 0; first < elements; first += VL_CHUNK_ELEMENTS)
        VL_PUSH(&chunks,
                (vl_chunk){
                    held.parameter, piece, VL_WEIGHTS, {first, VL_MIN(elements - first, VL_CHUNK_ELEMENTS)}});
    vl_status status = run_uploader(uploader, &chunks, vl_matrix(values, k->dtype, 1, elements), err);
    free(chunks.items);
    VL_TRY(status);

    vl_quantised matrix = vl_quantised_form(held.parameter, held.index);
    matrix.data = codes;
    vl_op_quantise(k, &matrix, vl_matrix(values, k->dtype, piece->rows, piece->columns));
    vl_tensor home = vl_holding_view(&held.parameter->placement->flat->arrays[VL_WEIGHTS], held.held);
    int64_t skipped = held.held.first - vl_quantised_interval(held.parameter, held.index).first;
    k->copy(k, VL_COMPUTE_STREAM, home.data, codes + skipped, held.held.count);
    return VL_OK;
}

static vl_status load_pieces(const vl_store *store, const held_pieces *pieces, vl_chunk_source *source,
                             void *context, vl_error *err)
{
    const vl_kernels *k = store->k;
    int64_t element_size = (int64_t)vl_dtype_size(k->dtype);
    void *scratch = NULL;
    VL_TRY(k->allocate(k, VL_DEVICE_MEMORY, pieces->most_bytes + pieces->most_elements * element_size,
                       &scratch, err));
    chunk_uploader *uploader = NULL;
    vl_status status = open_uploader(store, source, context, pieces->elements * element_size, &uploader, err);
    for (size_t i = 0; status == VL_OK && i < pieces->count; i++)
        status =
            load_piece(k, uploader, pieces->items[i], scratch, (char *)scratch + pieces->most_bytes, err);
    if (status == VL_OK)
        status = k->host_wait(k, NULL, err);
    close_uploader(uploader);
    k->release(k, VL_DEVICE_MEMORY, scratch);
    return status;
}

/* A piece's scales depend on all of it, so each passes whole through scratch memory, which is given back
 * before the activations take theirs. */
static vl_status load_quantised(const vl_store *store, vl_chunk_source *source, void *context, vl_error *err)
{
    held_pieces pieces = list_pieces(store->parameters);
    vl_status status = pieces.count ? load_pieces(store, &pieces, source, context, err) : VL_OK;
    free(pieces.items);
    return status;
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
        vl_tensor shard = vl_holding_view(holding, flat->shard);
        store->collectives->all_gather(store->collectives, holding->data, shard.data,
                                       (int64_t)vl_bytes_of(shard));
    }
}

static vl_status upload(const vl_store *store, const vl_chunks *chunks, vl_chunk_source *source,
                        void *context, vl_error *err)
{
    int64_t bytes = vl_chunks_bytes(chunks, chunks->count);
    chunk_uploader *uploader = NULL;
    VL_TRY(open_uploader(store, source, context, bytes, &uploader, err));
    vl_status status = run_uploader(uploader, chunks, (vl_tensor){0}, err);
    close_uploader(uploader);
    return status;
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
    vl_status status = upload(store, &chunks, source, context, err);
    free(chunks.items);

    for (size_t u = 0; u < parameters->units.count; u++)
        for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++)
            gather_unread(store, chosen, &parameters->units.items[u]->flats[kind]);
    vl_store_order_streams(store, VL_COLLECTIVE_STREAM, VL_COMPUTE_STREAM);
    return status;
}

static void widen_large_masters(const vl_kernels *k, const vl_unit *unit)
{
    for (const vl_flat *flat = unit->flats; flat < unit->flats + VL_FLAT_KINDS; flat++) {
        if (!vl_flat_is_large(flat->kind) || !vl_layout_is_separate(flat, VL_MASTER))
            continue;
        vl_accumulator master = {vl_holding_view(&flat->arrays[VL_MASTER], flat->owned), .empty = true};
        vl_op_add(k, master, vl_holding_view(&flat->arrays[VL_WEIGHTS], flat->owned), 1);
    }
}

vl_status vl_store_load(vl_store *store, vl_chunk_source *source, void *context, bool exact, vl_error *err)
{
    bool on_device = exact && !store->plan.offload;
    selection chosen = {.frozen_pieces = true};
    for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++) {
        chosen.arrays[kind][VL_WEIGHTS] = kind != VL_QUANTISED_FLAT;
        chosen.arrays[kind][VL_MASTER] = !vl_flat_is_large(kind) || !on_device;
    }
    VL_TRY(fill(store, &chosen, source, context, err));
    for (size_t u = 0; on_device && u < store->parameters->units.count; u++)
        widen_large_masters(store->k, store->parameters->units.items[u]);
    return load_quantised(store, source, context, err);
}

vl_status vl_store_restore(vl_store *store, vl_chunk_source *source, void *context, bool with_state,
                           vl_error *err)
{
    selection chosen = {0};
    for (vl_flat_kind kind = VL_LARGE_FLAT; kind < VL_FLAT_KINDS; kind++)
        for (vl_array array = 0; array < VL_ARRAYS; array++)
            chosen.arrays[kind][array] = array < VL_STATE ? array != VL_GRADIENT : with_state;
    vl_status status = fill(store, &chosen, source, context, err);
    for (size_t u = 0; store->plan.stage >= 3 && u < store->parameters->units.count; u++)
        vl_store_share_weights(store, store->parameters->units.items[u]);
    return status;
}
