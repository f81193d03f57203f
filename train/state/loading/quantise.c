#include "train/state/loading/quantise.h"

#include <stdlib.h>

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

static vl_status load_piece(const vl_kernels *k, vl_uploader *uploader, held_piece held, char *codes,
                            void *values, vl_error *err)
{
    const vl_piece *piece = &held.parameter->pieces[held.index];
    int64_t elements = piece->rows * piece->columns;
    vl_chunks chunks = {0};
    for (int64_t first = 0; first < elements; first += VL_CHUNK_ELEMENTS)
        VL_PUSH(&chunks,
                (vl_chunk){
                    held.parameter, piece, VL_WEIGHTS, {first, VL_MIN(elements - first, VL_CHUNK_ELEMENTS)}});
    vl_status status = vl_uploader_run(uploader, &chunks, vl_matrix(values, k->dtype, 1, elements), err);
    free(chunks.items);
    VL_TRY(status);

    vl_quantised matrix = vl_quantised_form(held.parameter, held.index);
    matrix.data = codes;
    k->quantise(k, &matrix, vl_matrix(values, k->dtype, piece->rows, piece->columns));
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
    vl_uploader *uploader = NULL;
    vl_status status =
        vl_uploader_open(store, source, context, pieces->elements * element_size, &uploader, err);
    for (size_t i = 0; status == VL_OK && i < pieces->count; i++)
        status =
            load_piece(k, uploader, pieces->items[i], scratch, (char *)scratch + pieces->most_bytes, err);
    if (status == VL_OK)
        status = k->host_wait(k, NULL, err);
    vl_uploader_close(uploader);
    k->release(k, VL_DEVICE_MEMORY, scratch);
    return status;
}

vl_status vl_store_load_quantised(const vl_store *store, vl_chunk_source *source, void *context,
                                  vl_error *err)
{
    held_pieces pieces = list_pieces(store->parameters);
    vl_status status = pieces.count ? load_pieces(store, &pieces, source, context, err) : VL_OK;
    free(pieces.items);
    return status;
}
