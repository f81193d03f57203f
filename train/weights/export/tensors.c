#include "shared/base/log.h"
#include "shared/base/pool.h"
#include "shared/files/files.h"
#include "shared/model/checksum.h"
#include "train/weights/experts.h"
#include "train/weights/export/parts.h"
#include "train/weights/names.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { TASK_ELEMENTS = VL_BLOCK_ELEMENTS, MAX_THREADS = 32 };
static const int64_t new_shard_bytes = 4000000000;

typedef struct {
    const vl_origin *origin;        /* NULL for a plain copy of `source` */
    vl_stored_tensor tensor;        /* owns its name */
    const vl_stored_tensor *source; /* in the model's files, or NULL */
    int64_t first;                  /* of the origin's elements */
    bool transposed;
    size_t shard, place; /* which writer, and which of its tensors */
} output;

typedef struct {
    const output *target;
    int64_t first, count;
    const float *values; /* NULL: from the loader */
} task;

typedef struct {
    void *values;
    uint64_t checksum; /* of the blocks that it wrote */
} worker_state;

typedef struct {
    const vl_export *export;
    VL_LIST(output) outputs;
    vl_strings shard_names;
    vl_safetensors_writer **writers;
    VL_LIST(task) tasks;
    vl_pool *pool;
    worker_state *workers;
} job;

static vl_stored_tensor describe(const vl_export *export, const vl_origin *origin, bool adapter)
{
    const vl_model_config *config = vl_loader_request(export->loader)->config;
    vl_stored_tensor tensor = {.dtype = adapter ? VL_F32 : config->dtype, .axes = origin->piece->axes};
    if (origin->in_model)
        tensor.dtype = origin->in_model->dtype;
    memcpy(tensor.shape, origin->piece->shape, sizeof origin->piece->shape);
    tensor.name = adapter            ? vl_adapter_key(export->loader, origin)
                  : origin->in_model ? vl_copy_text(origin->in_model->name)
                                     : vl_published_name(config->family, origin->name);
    return tensor;
}

bool vl_export_holds(const vl_export *export, const vl_origin *origin)
{
    return vl_export_is_adapter(export) ? vl_adapter_holds(origin) : origin->parameter->kind != VL_ADAPTER;
}

static void add_like(job *self, const vl_stored_tensor *source, output entry)
{
    entry.source = source;
    entry.tensor = *source;
    entry.tensor.name = vl_copy_text(source->name);
    VL_PUSH(&self->outputs, entry);
}

/* Experts keep the layout of the model's files. */
static void add_parts(job *self, const vl_origin *origin)
{
    bool unchanged = vl_is_rearranged(origin) && !origin->piece->trained;
    for (int64_t part = 0; part < origin->part_count; part++)
        add_like(self, origin->parts[part],
                 (output){unchanged ? NULL : origin, .first = part * vl_stored_elements(origin->in_model),
                          .transposed = origin->part_count == 1});
}

static bool is_changed(const output *entry)
{
    return entry->origin &&
           (entry->origin->piece->trained || entry->origin->stored != entry->origin->in_model);
}

static void list_outputs(job *self)
{
    bool adapter = vl_export_is_adapter(self->export);
    size_t count;
    const vl_origin *origins = vl_loader_origins(self->export->loader, &count);
    for (const vl_origin *origin = origins; origin < origins + count; origin++)
        if (origin->parts && !adapter)
            add_parts(self, origin);
        else if (vl_export_holds(self->export, origin))
            VL_PUSH(&self->outputs,
                    (output){origin, describe(self->export, origin, adapter), origin->in_model});
    const vl_stored_tensor *const *unused = vl_loader_unused(self->export->loader, &count);
    for (size_t i = 0; i < count && !adapter; i++)
        add_like(self, unused[i], (output){0});
    for (size_t i = 0; i < self->outputs.count; i++)
        if (self->export->settings.float32 && is_changed(&self->outputs.items[i]))
            self->outputs.items[i].tensor.dtype = VL_F32;
}

/* A tensor stays in its source's shard, and a new one joins the last. Returns how many there are. */
static size_t assign_shards(job *self)
{
    vl_strings sources = {0};
    for (size_t i = 0; i < self->outputs.count; i++) {
        const vl_stored_tensor *source = self->outputs.items[i].source;
        if (source && vl_strings_find(&sources, source->path) < 0)
            vl_strings_add(&sources, source->path);
    }
    vl_strings_sort(&sources);
    size_t shards = VL_MAX(sources.count, 1);
    int64_t last_bytes = 0;
    for (size_t i = 0; i < self->outputs.count; i++) {
        output *entry = &self->outputs.items[i];
        const vl_stored_tensor *source = entry->source;
        if (!sources.count && last_bytes && last_bytes + vl_stored_bytes(&entry->tensor) > new_shard_bytes) {
            shards++;
            last_bytes = 0;
        }
        last_bytes += vl_stored_bytes(&entry->tensor);
        entry->shard = source ? (size_t)vl_strings_find(&sources, source->path) : shards - 1;
    }
    vl_strings_free(&sources);
    return shards;
}

static void name_shards(job *self)
{
    bool adapter = vl_export_is_adapter(self->export);
    size_t shards = adapter ? 1 : assign_shards(self);
    if (shards == 1)
        vl_strings_add(&self->shard_names, adapter ? "adapter_model.safetensors" : "model.safetensors");
    for (size_t i = 0; shards > 1 && i < shards; i++)
        vl_strings_take(&self->shard_names, vl_format("model-%05zu-of-%05zu.safetensors", i + 1, shards));
}

static vl_status create_shard(job *self, size_t shard, const char *folder, vl_error *err)
{
    vl_stored_tensor *tensors = vl_allocate(self->outputs.count, sizeof *tensors);
    size_t count = 0;
    for (size_t i = 0; i < self->outputs.count; i++)
        if (self->outputs.items[i].shard == shard) {
            self->outputs.items[i].place = count;
            tensors[count++] = self->outputs.items[i].tensor;
        }
    const vl_adapter_settings *adapter = &self->export->adapter;
    bool quantised = vl_export_is_adapter(self->export) && (adapter->bits == 4 || adapter->bits == 8);
    char quantisation[64];
    snprintf(quantisation, sizeof quantisation, "%s%s",
             adapter->bits == 4 && adapter->quant_type ? adapter->quant_type : "int8",
             adapter->bits == 4 && adapter->double_quant ? " with double quantisation" : "");
    const char *metadata[] = {"format", "pt", quantised ? "base_quantisation" : NULL, quantisation, NULL};
    char *path = vl_path_join(folder, self->shard_names.items[shard]);
    vl_status status = vl_safetensors_create(path, tensors, count, metadata, &self->writers[shard], err);
    free(path);
    free(tensors);
    return status;
}

static vl_status read_frozen(const vl_export *export, const task *work, void *values, vl_error *err)
{
    const output *target = work->target;
    if (!target->origin && export->copy_source)
        return export->copy_source(export->frozen_context, target->source, work->first, work->count, values,
                                   err);
    if (!target->origin)
        return vl_stored_read(target->source, work->first, work->count, values, target->tensor.dtype, err);
    if (export->frozen_source)
        return export->frozen_source(export->frozen_context, target->origin, work->first, work->count, values,
                                     target->tensor.dtype, err);
    return vl_loader_read(export->loader, target->origin->piece, work->first, work->count, values,
                          target->tensor.dtype, err);
}

static vl_status run_task(void *context, int64_t item, int worker, vl_error *err)
{
    job *self = context;
    const task *work = &self->tasks.items[item];
    const output *target = work->target;
    worker_state *state = &self->workers[worker];
    if (!state->values)
        state->values = vl_allocate_raw(TASK_ELEMENTS, sizeof(int64_t));
    if (work->values)
        vl_convert(state->values, target->tensor.dtype, work->values, VL_F32, (size_t)work->count);
    else
        VL_TRY(read_frozen(self->export, work, state->values, err));
    if (self->export->checksum) {
        vl_stored_block block = {&target->tensor, work->first};
        block.hash = XXH3_64bits(state->values, (size_t)vl_stored_block_bytes(&block));
        state->checksum += vl_stored_block_term(&block, target->tensor.name);
    }
    return vl_safetensors_write(self->writers[target->shard], target->place, work->first, work->count,
                                state->values, err);
}

static void add_tasks(job *self, const output *target, int64_t first, int64_t count, const float *values)
{
    for (int64_t done = 0; done < count; done += TASK_ELEMENTS)
        VL_PUSH(&self->tasks, (task){target, first + done, VL_MIN(TASK_ELEMENTS, count - done),
                                     values ? values + done : NULL});
}

static vl_status run_tasks(job *self, vl_error *err)
{
    vl_status status = vl_pool_try(self->pool, (int64_t)self->tasks.count, run_task, self, err);
    self->tasks.count = 0;
    return status;
}

static bool is_trained(const vl_export *export, const output *entry)
{
    return export->source && entry->origin && entry->origin->piece->trained;
}

/* All but what the workers read for themselves. Experts that an adapter holds whole may need another layout.
 */
static bool is_read_in_turn(const vl_export *export, const output *entry)
{
    return is_trained(export, entry) ||
           (entry->origin && entry->origin->parts && !vl_export_is_adapter(export));
}

typedef struct {
    const vl_export *export;
    const output *entry;
} reading;

static vl_status read_piece(const void *context, int64_t first, int64_t count, void *values, vl_dtype dtype,
                            vl_error *err)
{
    const vl_export *export = ((const reading *)context)->export;
    const output *entry = ((const reading *)context)->entry;
    const vl_origin *origin = entry->origin;
    if (!is_trained(export, entry))
        return vl_loader_read(export->loader, origin->piece, first, count, values, dtype, err);
    for (int64_t done = 0; done < count; done += VL_EXPORT_CHUNK)
        VL_TRY(export->source(export->context, origin->parameter, origin->piece, first + done,
                              VL_MIN(VL_EXPORT_CHUNK, count - done), (float *)values + done, err));
    return VL_OK;
}

/* `first` counts the written tensor's elements. */
static vl_status read_output(const vl_export *export, const output *entry, int64_t first, int64_t count,
                             float *values, vl_error *err)
{
    reading context = {export, entry};
    if (!entry->transposed)
        return read_piece(&context, entry->first + first, count, values, VL_F32, err);
    vl_matrix_source source = {entry->tensor.shape[2], entry->tensor.shape[1], VL_F32, read_piece, &context};
    return vl_read_transposed(&source, first, count, values, err);
}

static vl_status write_trained(job *self, vl_error *err)
{
    float *values = vl_allocate_raw(VL_EXPORT_CHUNK, sizeof(float));
    vl_status status = VL_OK;
    for (const output *entry = self->outputs.items; entry < self->outputs.items + self->outputs.count;
         entry++) {
        int64_t elements = is_read_in_turn(self->export, entry) ? vl_stored_elements(&entry->tensor) : 0;
        for (int64_t first = 0; first < elements && status == VL_OK; first += VL_EXPORT_CHUNK) {
            int64_t count = VL_MIN(VL_EXPORT_CHUNK, elements - first);
            status = read_output(self->export, entry, first, count, values, err);
            if (status == VL_OK) {
                add_tasks(self, entry, first, count, values);
                status = run_tasks(self, err);
            }
        }
    }
    free(values);
    return status;
}

static vl_status write_frozen(job *self, vl_error *err)
{
    for (const output *entry = self->outputs.items; entry < self->outputs.items + self->outputs.count;
         entry++)
        if (!is_read_in_turn(self->export, entry))
            add_tasks(self, entry, 0, vl_stored_elements(&entry->tensor), NULL);
    return run_tasks(self, err);
}

static int64_t total_bytes(const job *self)
{
    int64_t bytes = 0;
    for (size_t i = 0; i < self->outputs.count; i++)
        bytes += vl_stored_bytes(&self->outputs.items[i].tensor);
    return bytes;
}

static vl_status write_index(const job *self, const char *folder, vl_error *err)
{
    json_t *map = json_object();
    for (const output *entry = self->outputs.items; entry < self->outputs.items + self->outputs.count;
         entry++)
        json_object_set_new(map, entry->tensor.name, json_string(self->shard_names.items[entry->shard]));
    json_t *index = json_pack("{s:{s:I}, s:o}", "metadata", "total_size", (json_int_t)total_bytes(self),
                              "weight_map", map);
    vl_status status = vl_json_write_in(folder, "model.safetensors.index.json", index, err);
    json_decref(index);
    return status;
}

static vl_status write_shards(job *self, const char *folder, vl_error *err)
{
    size_t shards = self->shard_names.count;
    self->writers = vl_allocate(shards, sizeof *self->writers);
    vl_status status = VL_OK;
    for (size_t i = 0; i < shards && status == VL_OK; i++)
        status = create_shard(self, i, folder, err);
    if (status == VL_OK)
        status = write_trained(self, err);
    if (status == VL_OK)
        status = write_frozen(self, err);
    for (size_t i = 0; i < shards; i++)
        if (status == VL_OK)
            status = vl_safetensors_finish(self->writers[i], err);
        else
            vl_safetensors_abandon(self->writers[i]);
    free(self->writers);
    return status == VL_OK && shards > 1 ? write_index(self, folder, err) : status;
}

static void free_job(job *self)
{
    for (size_t i = 0; i < self->outputs.count; i++)
        free((char *)self->outputs.items[i].tensor.name);
    free(self->outputs.items);
    free(self->tasks.items);
    vl_strings_free(&self->shard_names);
}

vl_status vl_export_tensors(const vl_export *export, const char *folder, vl_error *err)
{
    job self = {export};
    list_outputs(&self);
    name_shards(&self);
    int threads = VL_MIN(vl_cpu_count(), MAX_THREADS);
    self.pool = vl_pool_create(threads);
    self.workers = vl_allocate((size_t)threads, sizeof *self.workers);
    vl_status status = write_shards(&self, folder, err);
    uint64_t checksum = 0;
    for (int i = 0; i < threads; i++) {
        checksum += self.workers[i].checksum;
        free(self.workers[i].values);
    }
    if (export->checksum)
        *export->checksum = checksum;
    free(self.workers);
    vl_pool_destroy(self.pool);
    free_job(&self);
    return status;
}

int64_t vl_export_bytes(const vl_export *export)
{
    const int64_t companion_bytes = 32 * VL_MIB;
    job self = {export};
    list_outputs(&self);
    int64_t bytes = total_bytes(&self) + companion_bytes;
    free_job(&self);
    return bytes;
}

void vl_export_warn_of_rounding(const vl_export *export)
{
    job self = {export};
    list_outputs(&self);
    vl_dtype narrow = VL_F32;
    for (const output *entry = self.outputs.items; entry < self.outputs.items + self.outputs.count; entry++)
        if (is_changed(entry) && entry->tensor.dtype != VL_F32)
            narrow = entry->tensor.dtype;
    free_job(&self);
    if (narrow != VL_F32)
        vl_warn("weights are saved in %s, like the source's, so a weight that changes by less than about %s "
                "keeps its old value; --save_precision fp32 keeps every change",
                vl_dtype_name(narrow), narrow == VL_BF16 ? "0.3%" : "0.03%");
}
