#include "train/state/loading/load.h"

#include "train/state/loading/quantise.h"

#include <stdlib.h>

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

static vl_status upload(const vl_store *store, const vl_chunks *chunks, vl_chunk_source *source,
                        void *context, vl_error *err)
{
    int64_t bytes = vl_chunks_bytes(chunks, chunks->count);
    vl_uploader *uploader = NULL;
    VL_TRY(vl_uploader_open(store, source, context, bytes, &uploader, err));
    vl_status status = vl_uploader_run(uploader, chunks, (vl_tensor){0}, err);
    vl_uploader_close(uploader);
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

vl_status vl_store_load(vl_store *store, vl_chunk_source *source, void *context, bool exact, vl_error *err)
{
    bool on_device = exact && !store->plan.offload;
    selection chosen = {.frozen_pieces = true};
    for (vl_flat_kind kind = 0; kind < VL_FLAT_KINDS; kind++) {
        chosen.arrays[kind][VL_WEIGHTS] = kind != VL_QUANTISED_FLAT;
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
    return vl_store_load_quantised(store, source, context, err);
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
