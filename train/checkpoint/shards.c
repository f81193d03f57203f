#include "train/checkpoint/shards.h"

#include "shared/base/log.h"
#include "shared/base/pool.h"
#include "shared/files/files.h"
#include "shared/model/checksum.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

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

vl_status vl_shards_make_partial(vl_ranks *ranks, const char *path, char **partial, vl_error *err)
{
    *partial = vl_path_partial(path);
    char *name = *partial + (vl_path_name(*partial) - *partial);
    vl_ranks_broadcast(ranks, name, strlen(name));
    char *state = vl_shards_folder(*partial);
    vl_status status = vl_ranks_launch(ranks)->rank == 0 ? vl_folder_make(state, err) : VL_OK;
    free(state);
    return vl_ranks_agree(ranks, status, err);
}

/* The chunks of a piece in one array follow each other, and make one tensor. */
static bool starts_tensor(const vl_chunks *chunks, size_t index)
{
    const vl_chunk *chunk = &chunks->items[index];
    return index == 0 || chunk[-1].piece != chunk->piece || chunk[-1].array != chunk->array;
}

typedef struct {
    vl_safetensors_writer *writer;
    vl_strings names;
    vl_stored_tensor *tensors;

    /* The chunk at hand: `count` elements of a tensor, from `first` on. */
    size_t tensor;
    int64_t first, count;
    const char *values;

    vl_status status; /* of the writes */
    vl_error *err;
    XXH3_state_t *block_state;
    uint64_t checksum;
} shard_file;

static vl_status create_file(shard_file *file, const vl_chunks *chunks, size_t count, const char *path)
{
    file->tensors = vl_allocate(count, sizeof *file->tensors);
    for (size_t i = 0; i < count; i++) {
        const vl_chunk *chunk = &chunks->items[i];
        if (starts_tensor(chunks, i)) {
            char *name =
                vl_format("%s/%s@%lld", array_name(chunk), chunk->piece->name, (long long)chunk->part.first);
            file->tensors[file->names.count] =
                (vl_stored_tensor){name, vl_chunk_view(chunk).dtype, .axes = 1};
            vl_strings_take(&file->names, name);
        }
        file->tensors[file->names.count - 1].shape[0] += chunk->part.count;
    }
    return vl_safetensors_create(path, file->tensors, file->names.count, NULL, &file->writer, file->err);
}

/* Chunks come in order, but their ends are not those of the blocks. */
static void hash_chunk(shard_file *file)
{
    const vl_stored_tensor *tensor = &file->tensors[file->tensor];
    size_t size = vl_dtype_size(tensor->dtype);
    for (int64_t at = file->first, end = file->first + file->count; at < end;) {
        vl_stored_block block = {tensor, at - at % VL_BLOCK_ELEMENTS};
        int64_t block_end = VL_MIN(block.first + VL_BLOCK_ELEMENTS, tensor->shape[0]);
        int64_t count = VL_MIN(end, block_end) - at;
        if (at == block.first)
            VL_ASSERT(XXH3_64bits_reset(file->block_state) == XXH_OK);
        XXH3_64bits_update(file->block_state, file->values + (size_t)(at - file->first) * size,
                           (size_t)count * size);
        at += count;
        if (at == block_end) {
            block.hash = XXH3_64bits_digest(file->block_state);
            file->checksum += vl_stored_block_term(&block, tensor->name);
        }
    }
}

/* A second thread hashes each chunk while it is written, and is done first. */
static void write_or_hash(void *context, int64_t item, int worker)
{
    (void)worker;
    shard_file *file = context;
    if (item == 0)
        file->status = vl_safetensors_write(file->writer, file->tensor, file->first, file->count,
                                            file->values, file->err);
    else
        hash_chunk(file);
}

static vl_status write_values(shard_file *file, const vl_store *store, const vl_chunks *chunks, size_t count,
                              const vl_snapshot *snapshot)
{
    bool shown = !snapshot && store->rank == 0;
    vl_progress *progress = shown ? vl_progress_start("Saving", NULL, vl_chunks_bytes(chunks, count)) : NULL;
    vl_pool *pair = vl_pool_create(2);
    for (size_t i = 0; file->status == VL_OK && i < count; i++) {
        const vl_chunk *chunk = &chunks->items[i];
        file->tensor += i > 0 && starts_tensor(chunks, i);
        file->first = starts_tensor(chunks, i) ? 0 : file->first + file->count;
        file->count = chunk->part.count;
        void *values = snapshot ? vl_snapshot_values(snapshot, i) : store->staging;
        if (!snapshot && (file->status = vl_store_stage(store, chunk, file->err)) != VL_OK)
            break;
        vl_chunk_squeeze(chunk, values);
        file->values = values;
        vl_pool_run(pair, 2, write_or_hash, file);
        vl_progress_add(progress, vl_chunk_bytes(chunk));
    }
    vl_pool_destroy(pair);
    vl_progress_finish(progress);
    return file->status;
}

vl_status vl_shard_write(const vl_store *store, const vl_chunks *chunks, size_t count,
                         const vl_snapshot *snapshot, const char *checkpoint, uint64_t *checksum,
                         vl_error *err)
{
    char *path = shard_path(checkpoint, store->rank);
    shard_file file = {.err = err, .block_state = XXH3_createState()};
    vl_status status = create_file(&file, chunks, count, path);
    if (status == VL_OK)
        status = write_values(&file, store, chunks, count, snapshot);
    if (status == VL_OK)
        status = vl_safetensors_finish(file.writer, err);
    else
        vl_safetensors_abandon(file.writer);
    *checksum = file.checksum;
    XXH3_freeState(file.block_state);
    vl_strings_free(&file.names);
    free(file.tensors);
    free(path);
    return status;
}

typedef struct {
    char *key; /* ARRAY/PIECE */
    vl_interval part;
    const vl_stored_tensor *tensor;
} stored_run;

struct vl_shards {
    char *checkpoint;
    VL_LIST(vl_safetensors *) files;
    VL_LIST(stored_run) runs; /* by key, then by first element */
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
        if (first < 0 || first >= 1LL << 60 ||
            (tensor->dtype != VL_F32 && tensor->dtype != VL_BF16 && tensor->dtype != VL_U8))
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

static vl_status verify(const vl_shards *shards, const json_t *checksums, const vl_launch *launch,
                        vl_error *err)
{
    vl_status status = VL_OK;
    for (size_t i = (size_t)launch->rank; status == VL_OK && i < shards->files.count;
         i += (size_t)launch->size) {
        char *path = shard_path(shards->checkpoint, (int64_t)i);
        status = vl_checksum_verify(shards->files.items[i], json_array_get(checksums, i), path,
                                    launch->rank == 0, err);
        free(path);
    }
    return status;
}

vl_status vl_checkpoint_open(const char *folder, int64_t step, bool masters_will_do, const vl_launch *launch,
                             vl_run_record *record, vl_shards **state, vl_error *err)
{
    VL_TRY(vl_record_read(folder, record, err));
    if (step && record->step != step)
        return vl_fail(err, VL_BAD_DATA, "%s/" VL_RECORD_FILE " is that of step %lld", folder,
                       (long long)record->step);
    if (!record->resumable && !masters_will_do)
        return VL_OK;
    VL_TRY(vl_shards_open(folder, record->ranks, state, err));
    return record->contents.state ? verify(*state, record->contents.state, launch, err) : VL_OK;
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
        if (!run && chunk->array >= VL_STATE)
            return vl_fail(
                err, VL_FAILED,
                "%s has no %s of %s; a run cannot change --optim between 8 bits and more, but a new one "
                "can start from the checkpoint's weights",
                shards->checkpoint, array_name(chunk), chunk->piece->name);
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
