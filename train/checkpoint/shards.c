#include "train/checkpoint/shards.h"

#include "shared/base/log.h"
#include "shared/base/progress.h"
#include "shared/files/files.h"
#include "shared/model/safetensors.h"

#include <stdlib.h>
#include <string.h>

#define MASTER "master"

/* Weights are read from the masters. */
static const char *array_name(const vl_chunk *chunk)
{
    return chunk->array < VL_STATE ? MASTER : chunk->parameter->placement->flat->arrays[chunk->array].name;
}

void vl_shard_add_chunks(const vl_store *store, vl_array array, vl_chunks *chunks)
{
    for (size_t p = 0; p < store->parameters->all.count; p++) {
        const vl_parameter *parameter = store->parameters->all.items[p];
        for (int i = 0; i < parameter->piece_count; i++)
            if (parameter->pieces[i].trained)
                vl_chunks_add(chunks, parameter, &parameter->pieces[i], array,
                              parameter->placement->flat->shard);
    }
}

char *vl_shards_folder(const char *checkpoint)
{
    return vl_path_join(checkpoint, "state");
}

static char *shard_path(const char *checkpoint, int64_t rank)
{
    char *folder = vl_shards_folder(checkpoint);
    char *path = vl_format("%s/shard-%05lld.safetensors", folder, (long long)rank);
    free(folder);
    return path;
}

/* The chunks of a piece in one array follow each other, and make one tensor. */
static bool starts_tensor(const vl_chunks *chunks, size_t index)
{
    const vl_chunk *chunk = &chunks->items[index];
    return index == 0 || chunk[-1].piece != chunk->piece || chunk[-1].array != chunk->array;
}

static vl_status create_file(const vl_chunks *chunks, size_t count, const char *path,
                             vl_safetensors_writer **out, vl_error *err)
{
    vl_strings names = {0};
    vl_stored_tensor *tensors = vl_allocate(count, sizeof *tensors);
    for (size_t i = 0; i < count; i++) {
        const vl_chunk *chunk = &chunks->items[i];
        if (starts_tensor(chunks, i)) {
            char *name =
                vl_format("%s/%s@%lld", array_name(chunk), chunk->piece->name, (long long)chunk->part.first);
            tensors[names.count] = (vl_stored_tensor){name, vl_chunk_view(chunk).dtype, .axes = 1};
            vl_strings_take(&names, name);
        }
        tensors[names.count - 1].shape[0] += chunk->part.count;
    }
    vl_status status = vl_safetensors_create(path, tensors, names.count, NULL, out, err);
    vl_strings_free(&names);
    free(tensors);
    return status;
}

static vl_status write_values(const vl_store *store, const vl_chunks *chunks, size_t count,
                              const vl_snapshot *snapshot, vl_safetensors_writer *writer,
                              vl_progress *progress, vl_error *err)
{
    size_t tensors = 0;
    int64_t first = 0;
    for (size_t i = 0; i < count; i++) {
        const vl_chunk *chunk = &chunks->items[i];
        if (starts_tensor(chunks, i)) {
            tensors++;
            first = chunk->part.first;
        }
        void *values = snapshot ? vl_snapshot_values(snapshot, i) : store->staging;
        if (!snapshot)
            VL_TRY(vl_store_stage(store, chunk, err));
        vl_chunk_squeeze(chunk, values);
        VL_TRY(vl_safetensors_write(writer, tensors - 1, chunk->part.first - first, chunk->part.count, values,
                                    err));
        if (progress)
            vl_progress_add(progress, vl_chunk_bytes(chunk));
    }
    return VL_OK;
}

vl_status vl_shard_write(const vl_store *store, const vl_chunks *chunks, size_t count,
                         const vl_snapshot *snapshot, const char *checkpoint, vl_error *err)
{
    char *path = shard_path(checkpoint, store->rank);
    vl_safetensors_writer *writer = NULL;
    vl_status status = create_file(chunks, count, path, &writer, err);
    free(path);
    bool shown = !snapshot && store->rank == 0;
    vl_progress *progress = shown ? vl_progress_start("Saving", NULL, vl_chunks_bytes(chunks, count)) : NULL;
    if (status == VL_OK)
        status = write_values(store, chunks, count, snapshot, writer, progress, err);
    if (progress)
        vl_progress_finish(progress);
    if (status == VL_OK)
        return vl_safetensors_finish(writer, err);
    vl_safetensors_abandon(writer);
    return status;
}

typedef struct {
    char *key; /* ARRAY/PIECE */
    vl_interval part;
    const vl_stored_tensor *tensor;
} stored_run;

struct vl_shards {
    char *checkpoint;
    struct {
        vl_safetensors **items;
        size_t count, capacity;
    } files;
    struct {
        stored_run *items; /* by key, then by first element */
        size_t count, capacity;
    } runs;
};

static int compare_runs(const void *a, const void *b)
{
    const stored_run *first = a, *second = b;
    int order = strcmp(first->key, second->key);
    return order ? order
                 : (first->part.first > second->part.first) - (first->part.first < second->part.first);
}

static vl_status add_file(vl_shards *shards, const char *path, vl_error *err)
{
    vl_safetensors *file = NULL;
    VL_TRY(vl_safetensors_open(path, &file, err));
    VL_PUSH(&shards->files, file);
    for (size_t i = 0; i < vl_safetensors_count(file); i++) {
        const vl_stored_tensor *tensor = vl_safetensors_at(file, i);
        const char *mark = strrchr(tensor->name, '@');
        int64_t first = mark ? strtoll(mark + 1, NULL, 10) : -1;
        if (first < 0 || first >= 1LL << 60 || (tensor->dtype != VL_F32 && tensor->dtype != VL_BF16))
            return vl_fail(err, VL_BAD_DATA, "%s: %s is no tensor of a training state", path, tensor->name);
        char *key = vl_duplicate(tensor->name, (size_t)(mark - tensor->name));
        VL_PUSH(&shards->runs, (stored_run){key, {first, vl_stored_elements(tensor)}, tensor});
    }
    return VL_OK;
}

vl_status vl_shards_open(const char *checkpoint, int64_t count, vl_shards **out, vl_error *err)
{
    vl_shards *shards = vl_allocate(1, sizeof *shards);
    shards->checkpoint = vl_copy_text(checkpoint);
    for (int64_t rank = 0; rank < count; rank++) {
        char *path = shard_path(checkpoint, rank);
        vl_status status = add_file(shards, path, err);
        free(path);
        if (status != VL_OK) {
            vl_shards_close(shards);
            return status;
        }
    }
    if (shards->runs.count)
        qsort(shards->runs.items, shards->runs.count, sizeof *shards->runs.items, compare_runs);
    *out = shards;
    return VL_OK;
}

void vl_shards_close(vl_shards *shards)
{
    if (!shards)
        return;
    for (size_t i = 0; i < shards->runs.count; i++)
        free(shards->runs.items[i].key);
    for (size_t i = 0; i < shards->files.count; i++)
        vl_safetensors_close(shards->files.items[i]);
    free(shards->runs.items);
    free(shards->files.items);
    free(shards->checkpoint);
    free(shards);
}

/* The last run of the piece that starts at `element` or before it; NULL if there is none. */
static const stored_run *find_run(const vl_shards *shards, const char *array, const vl_piece *piece,
                                  int64_t element)
{
    stored_run wanted = {vl_format("%s/%s", array, piece->name), {element, 0}};
    size_t low = 0, high = shards->runs.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (compare_runs(&shards->runs.items[middle], &wanted) <= 0)
            low = middle + 1;
        else
            high = middle;
    }
    bool found = low > 0 && strcmp(shards->runs.items[low - 1].key, wanted.key) == 0;
    free(wanted.key);
    return found ? &shards->runs.items[low - 1] : NULL;
}

vl_status vl_shards_read_chunk(void *context, const vl_chunk *chunk, void *values, vl_dtype dtype,
                               vl_error *err)
{
    const vl_shards *shards = context;
    for (int64_t done = 0; done < chunk->part.count;) {
        vl_interval wanted = {chunk->part.first + done, chunk->part.count - done};
        const stored_run *run = find_run(shards, array_name(chunk), chunk->piece, wanted.first);
        int64_t count = run ? vl_intersect(run->part, wanted).count : 0;
        if (!count)
            return vl_fail(err, VL_BAD_DATA, "%s lacks the %s of %s from element %lld on", shards->checkpoint,
                           array_name(chunk), chunk->piece->name, (long long)wanted.first);
        VL_TRY(vl_stored_read(run->tensor, wanted.first - run->part.first, count,
                              (char *)values + done * (int64_t)vl_dtype_size(dtype), dtype, err));
        done += count;
    }
    return VL_OK;
}

vl_status vl_shards_read_piece(void *context, const vl_parameter *parameter, const vl_piece *piece,
                               int64_t first, int64_t count, float *values, vl_error *err)
{
    return vl_shards_read_chunk(context, &(vl_chunk){parameter, piece, VL_MASTER, {first, count}}, values,
                                VL_F32, err);
}

vl_status vl_shards_check(const vl_shards *shards, const vl_parameters *parameters, vl_error *err)
{
    int64_t unused = 0;
    for (size_t i = 0; i < shards->runs.count; i++)
        unused +=
            shards->runs.items[i].part.first == 0 && vl_starts_with(shards->runs.items[i].key, MASTER "/");
    for (size_t p = 0; p < parameters->all.count; p++) {
        const vl_parameter *parameter = parameters->all.items[p];
        for (const vl_piece *piece = parameter->pieces; piece < parameter->pieces + parameter->piece_count;
             piece++) {
            const stored_run *last = find_run(shards, MASTER, piece, INT64_MAX);
            int64_t stored = last ? last->part.first + last->part.count : 0;
            int64_t trained = piece->trained ? piece->rows * piece->columns : 0;
            if (stored != trained)
                return vl_fail(err, VL_FAILED, "%s trained %lld elements of %s, but this run trains %lld",
                               shards->checkpoint, (long long)stored, piece->name, (long long)trained);
            unused -= piece->trained;
        }
    }
    if (unused > 0)
        return vl_fail(err, VL_FAILED, "%s trained %lld tensors that this run does not have",
                       shards->checkpoint, (long long)unused);
    return VL_OK;
}
