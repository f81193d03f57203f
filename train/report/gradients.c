#include "train/report/gradients.h"

#include "shared/model/safetensors.h"
#include "train/state/transfer.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const vl_store *store;
    vl_ranks *ranks;
    double scale;
    vl_safetensors_writer *writer; /* on rank 0 */
    float *values;
    vl_buffer gathered;
} dump;

/* Every trained piece, whole. */
static vl_chunks list_pieces(const vl_parameters *parameters)
{
    vl_chunks pieces = {0};
    for (size_t p = 0; p < parameters->all.count; p++) {
        const vl_parameter *parameter = parameters->all.items[p];
        for (const vl_piece *piece = parameter->pieces; piece < parameter->pieces + parameter->piece_count;
             piece++)
            if (piece->trained)
                VL_PUSH(&pieces,
                        (vl_chunk){parameter, piece, VL_GRADIENT, {0, piece->rows * piece->columns}});
    }
    return pieces;
}

static vl_status create_file(const vl_chunks *pieces, const char *path, vl_safetensors_writer **out,
                             vl_error *err)
{
    vl_stored_tensor *tensors = vl_allocate(pieces->count, sizeof *tensors);
    for (size_t i = 0; i < pieces->count; i++) {
        const vl_piece *piece = pieces->items[i].piece;
        tensors[i] = (vl_stored_tensor){piece->name, VL_F32, piece->axes};
        memcpy(tensors[i].shape, piece->shape, sizeof piece->shape);
    }
    vl_status status = vl_safetensors_create(path, tensors, pieces->count, NULL, out, err);
    free(tensors);
    return status;
}

static vl_status write_run(dump *d, size_t tensor, vl_chunk run, vl_error *err)
{
    vl_chunk mine = run;
    mine.part = vl_intersect(run.part,
                             vl_piece_part(run.parameter, run.piece, run.parameter->placement->flat->shard));
    vl_status status = vl_store_read(d->store, &mine, d->values, err);
    for (int64_t i = 0; i < mine.part.count; i++)
        d->values[i] = (float)(d->values[i] * d->scale);
    vl_buffer_truncate(&d->gathered, 0);
    vl_ranks_concatenate(d->ranks, &d->gathered, d->values, (size_t)mine.part.count * sizeof(float));
    if (status == VL_OK && d->writer)
        status =
            vl_safetensors_write(d->writer, tensor, run.part.first, run.part.count, d->gathered.data, err);
    return vl_ranks_agree(d->ranks, status, err);
}

static vl_status write_pieces(dump *d, const vl_chunks *pieces, vl_error *err)
{
    for (size_t i = 0; i < pieces->count; i++) {
        vl_chunk run = pieces->items[i];
        for (int64_t first = 0, end = run.part.count; first < end; first += VL_CHUNK_ELEMENTS) {
            run.part = (vl_interval){first, VL_MIN(end - first, VL_CHUNK_ELEMENTS)};
            VL_TRY(write_run(d, i, run, err));
        }
    }
    return VL_OK;
}

vl_status vl_gradients_write(const vl_store *store, vl_ranks *ranks, double scale, const char *path,
                             vl_error *err)
{
    dump d = {store, ranks, scale, .values = vl_allocate(VL_CHUNK_ELEMENTS, sizeof(float))};
    vl_chunks pieces = list_pieces(store->parameters);
    vl_status status = store->rank == 0 ? create_file(&pieces, path, &d.writer, err) : VL_OK;
    status = vl_ranks_agree(ranks, status, err);
    if (status == VL_OK)
        status = write_pieces(&d, &pieces, err);
    if (status == VL_OK)
        status = vl_ranks_agree(ranks, d.writer ? vl_safetensors_finish(d.writer, err) : VL_OK, err);
    else
        vl_safetensors_abandon(d.writer);
    vl_buffer_free(&d.gathered);
    free(d.values);
    free(pieces.items);
    return status;
}
