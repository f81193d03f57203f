#include "train/state/transfer.h"

#include <stdlib.h>
#include <string.h>

static const vl_holding *holding_of(const vl_chunk *chunk)
{
    return &chunk->parameter->placement->flat->arrays[chunk->array];
}

void vl_chunks_add(vl_chunks *chunks, const vl_parameter *parameter, const vl_piece *piece, vl_array array,
                   vl_interval elements)
{
    const vl_holding *holding = &parameter->placement->flat->arrays[array];
    vl_interval whole = vl_piece_interval(parameter, piece);
    elements = vl_intersect(elements, whole);
    for (int64_t done = 0; holding->held.count && done < elements.count; done += VL_CHUNK_ELEMENTS) {
        vl_interval window = {elements.first + done, VL_MIN(elements.count - done, VL_CHUNK_ELEMENTS)};
        vl_interval part =
            holding->by_block
                ? vl_holding_entries(holding, (vl_interval){window.first - whole.first, window.count})
                : vl_piece_part(parameter, piece, window);
        if (part.count)
            VL_PUSH(chunks, (vl_chunk){parameter, piece, array, part});
    }
}

vl_tensor vl_chunk_view(const vl_chunk *chunk)
{
    const vl_holding *holding = holding_of(chunk);
    if (!holding->by_block)
        return vl_holding_view(holding, vl_flat_part(chunk->parameter, chunk->piece, chunk->part));
    int64_t first =
        vl_piece_interval(chunk->parameter, chunk->piece).first + chunk->part.first * VL_MOMENT_BLOCK;
    return vl_holding_view(holding, (vl_interval){first, chunk->part.count * VL_MOMENT_BLOCK});
}

int64_t vl_chunk_bytes(const vl_chunk *chunk)
{
    return (int64_t)vl_bytes_of(vl_chunk_view(chunk));
}

int64_t vl_chunks_bytes(const vl_chunks *chunks, size_t count)
{
    int64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += vl_chunk_bytes(&chunks->items[i]);
    return bytes;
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
                        holding_of(chunk)->by_block ? 0 : (chunk->parameter->columns - columns) * element};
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

void vl_chunk_spread(const vl_chunk *chunk, void *values)
{
    chunk_rows rows = rows_of(chunk);
    for (int64_t row = rows.count - 1; rows.gap && row >= 1; row--) {
        int64_t start = rows.first_size + (row - 1) * rows.size;
        char *place = (char *)values + start + row * rows.gap;
        memmove(place, (char *)values + start, (size_t)VL_MIN(rows.size, rows.total - start));
        memset(place - rows.gap, 0, (size_t)rows.gap);
    }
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
