#include "train/weights/load.h"

#include "shared/base/random.h"
#include "shared/model/family.h"
#include "train/weights/experts.h"
#include "train/weights/files.h"
#include "train/weights/names.h"
#include "train/weights/tie.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { MODEL, ADAPTER_EXTRAS, ADAPTER, FILE_SETS }; /* a later one overrides an earlier */
enum { BATCH = 4096 };

struct vl_loader {
    vl_load_request request;
    vl_model_config config;
    char *folder, *adapter;
    vl_safetensors *files[FILE_SETS];
    VL_LIST(vl_origin) origins;
    VL_LIST(const vl_stored_tensor *) unused;
    json_t *places; /* each origin's index, by its name and by its piece's */
};

int64_t vl_piece_elements(const vl_piece *piece)
{
    return piece->rows * piece->columns;
}

static vl_origin *find_origin(const vl_loader *self, const char *name)
{
    const json_t *place = json_object_get(self->places, name);
    return place ? &self->origins.items[json_integer_value(place)] : NULL;
}

static void list_pieces(vl_loader *self, const vl_parameters *parameters)
{
    for (int64_t i = 0; i < vl_parameters_count(parameters); i++) {
        const vl_parameter *parameter = vl_parameters_at(parameters, i);
        for (const vl_piece *piece = parameter->pieces; piece < parameter->pieces + parameter->piece_count;
             piece++) {
            vl_origin origin = {parameter, piece, vl_memory_name(self->config.family, piece->name)};
            json_object_set_new(self->places, origin.name, json_integer((json_int_t)self->origins.count));
            json_object_set_new(self->places, piece->name, json_integer((json_int_t)self->origins.count));
            VL_PUSH(&self->origins, origin);
        }
    }
}

/* A tied head's adapter acts on the embedding's table, but is not the embedding's. */
static void link_adapters(const vl_loader *self)
{
    for (size_t i = 0; i < self->origins.count; i++) {
        const vl_origin *factor = &self->origins.items[i];
        vl_piece_role role = factor->piece->role;
        if (role == VL_BASE_TENSOR)
            continue;
        vl_origin *base = find_origin(self, factor->piece->adapts->name);
        bool is_lookup = base->parameter->kind == VL_EMBEDDING;
        if (role == (is_lookup ? VL_LORA_EMBEDDING_A : VL_LORA_A))
            base->lora_a = factor;
        if (role == (is_lookup ? VL_LORA_EMBEDDING_B : VL_LORA_B))
            base->lora_b = factor;
    }
}

static vl_origin *find_table(const vl_loader *self, bool (*is_table)(const char *name))
{
    for (size_t i = 0; self->origins.items && i < self->origins.count; i++)
        if (is_table(self->origins.items[i].name))
            return &self->origins.items[i];
    return NULL;
}

static vl_status check_tensor(const vl_stored_tensor *stored, int axes, const int64_t *expected,
                              vl_error *err)
{
    if (stored->dtype > VL_F16)
        return vl_fail(err, VL_BAD_DATA, "%s: tensor %s: its type is %s; F32, BF16 and F16 can be trained",
                       stored->path, stored->name, vl_dtype_name(stored->dtype));
    if (stored->axes == axes && memcmp(stored->shape, expected, (size_t)axes * sizeof(int64_t)) == 0)
        return VL_OK;
    vl_buffer shapes = {0};
    vl_append_shape(&shapes, stored->axes, stored->shape);
    vl_buffer_append_text(&shapes, ", but the configuration needs ");
    vl_append_shape(&shapes, axes, expected);
    vl_error_set(err, VL_BAD_DATA, "%s: tensor %s: its shape is %s", stored->path, stored->name, shapes.data);
    vl_buffer_free(&shapes);
    return VL_BAD_DATA;
}

static vl_status check_shape(const vl_loader *self, const vl_origin *origin, vl_error *err)
{
    const vl_piece *piece = origin->piece;
    int64_t expected[VL_MAX_AXES];
    memcpy(expected, piece->shape, sizeof expected);
    if (vl_is_embedding_name(origin->name) || vl_is_head_name(origin->name))
        expected[0] = self->config.stored_vocabulary;
    return check_tensor(origin->stored, piece->axes, expected, err);
}

static vl_status check_parts(const vl_loader *self, const vl_origin *origin, vl_error *err)
{
    const vl_piece *piece = origin->piece;
    if (origin->part_count == 1)
        return check_tensor(origin->in_model, 3, origin->in_model->shape, err);
    for (int64_t part = 0; part < origin->part_count; part++) {
        if (!origin->parts[part]) {
            char *name = vl_expert_part_name(piece, part);
            vl_error_set(err, VL_BAD_DATA, "%s: tensor %s is missing", self->folder, name);
            free(name);
            return VL_BAD_DATA;
        }
        int64_t shape[] = {piece->rows / origin->part_count, piece->columns};
        VL_TRY(check_tensor(origin->parts[part], 2, shape, err));
    }
    return VL_OK;
}

/* For each tensor that could hold one expert's layer: its origin's index and its part, by its name. */
static json_t *list_expert_parts(const vl_loader *self)
{
    json_t *parts = json_object();
    for (size_t i = 0; i < self->origins.count; i++)
        for (int64_t part = 0; part < vl_expert_part_count(self->origins.items[i].piece); part++) {
            char *name = vl_expert_part_name(self->origins.items[i].piece, part);
            json_object_set_new(parts, name, json_pack("[II]", (json_int_t)i, (json_int_t)part));
            free(name);
        }
    return parts;
}

static vl_status refuse_repetition(const vl_stored_tensor *tensor, const vl_stored_tensor *earlier,
                                   vl_error *err)
{
    return vl_fail(err, VL_BAD_DATA, "%s: tensor %s: it repeats %s", tensor->path, tensor->name,
                   earlier->name);
}

static vl_status add_part(vl_origin *origin, int64_t part, int64_t count, const vl_stored_tensor *tensor,
                          vl_error *err)
{
    if (origin->in_model && origin->part_count != count)
        return refuse_repetition(tensor, origin->in_model, err);
    if (!origin->parts) {
        origin->parts = vl_allocate((size_t)count, sizeof *origin->parts);
        origin->part_count = count;
    }
    if (origin->parts[part])
        return refuse_repetition(tensor, origin->parts[part], err);
    origin->parts[part] = tensor;
    if (!origin->in_model || part == 0)
        origin->stored = origin->in_model = tensor;
    return VL_OK;
}

/* Takes the tensor if it is unused, or holds experts in another layout than memory's. */
static vl_status match_special(vl_loader *self, const json_t *expert_parts, const char *name,
                               const vl_stored_tensor *tensor, bool *taken, vl_error *err)
{
    const char *unused = self->config.family->unused_prefix;
    const json_t *place = json_object_get(expert_parts, name);
    vl_origin *origin = find_origin(self, name);
    *taken = true;
    if (place) {
        origin = &self->origins.items[json_integer_value(json_array_get(place, 0))];
        return add_part(origin, json_integer_value(json_array_get(place, 1)),
                        vl_expert_part_count(origin->piece), tensor, err);
    }
    if (origin && vl_is_stored_transposed(origin->piece, tensor))
        return add_part(origin, 0, 1, tensor, err);
    *taken = unused && vl_starts_with(tensor->name, unused);
    if (*taken)
        VL_PUSH(&self->unused, tensor);
    return VL_OK;
}

/* A tied model's files may repeat the table as the head, but must not hold another. */
static vl_status check_tied_copy(const vl_stored_tensor *head, const vl_stored_tensor *table, vl_error *err)
{
    bool same;
    VL_TRY(vl_head_repeats_table(head, table, &same, err));
    if (same)
        return VL_OK;
    return vl_fail(err, VL_BAD_DATA,
                   "%s: tensor %s: it differs from the embedding that config.json ties it to; "
                   "set tie_word_embeddings to false, or merge the adapter that has it",
                   head->path, head->name);
}

static vl_status match_files(vl_loader *self, int set, const json_t *expert_parts, vl_error *err)
{
    const vl_stored_tensor *spare_head = NULL;
    for (size_t i = 0; i < vl_safetensors_count(self->files[set]); i++) {
        const vl_stored_tensor *tensor = vl_safetensors_at(self->files[set], i);
        if (vl_is_redundant_name(tensor->name))
            continue;
        char *name = vl_memory_name(self->config.family, tensor->name);
        vl_origin *origin = find_origin(self, name);
        bool is_head = vl_is_head_name(name), taken = false;
        vl_status status =
            set == MODEL ? match_special(self, expert_parts, name, tensor, &taken, err) : VL_OK;
        free(name);
        VL_TRY(status);
        if (taken)
            continue;
        if (!origin && !is_head)
            return vl_fail(err, VL_BAD_DATA, "%s: tensor %s: this %s model has no place for it", tensor->path,
                           tensor->name, self->config.family->name);
        if (!origin) {
            spare_head = tensor;
            continue;
        }
        if (set == MODEL && origin->in_model)
            return refuse_repetition(tensor, origin->in_model, err);
        origin->stored = tensor;
        if (set == MODEL)
            origin->in_model = tensor;
    }
    const vl_origin *table = find_table(self, vl_is_embedding_name);
    if (spare_head && table && table->stored && !self->config.score_head.outputs)
        return check_tied_copy(spare_head, table->stored, err);
    return VL_OK;
}

static vl_status find_mean_row(const vl_loader *self, vl_origin *origin, vl_error *err)
{
    int64_t columns = origin->piece->columns;
    int64_t rows = VL_MIN(self->config.first_added_token, self->config.stored_vocabulary);
    float *row = origin->mean_row = vl_allocate((size_t)columns, sizeof(float));
    double *sums = vl_allocate((size_t)columns, sizeof(double));
    vl_status status = VL_OK;
    for (int64_t i = 0; i < rows && status == VL_OK; i++) {
        status = vl_stored_read(origin->stored, i * columns, columns, row, VL_F32, err);
        for (int64_t column = 0; column < columns; column++)
            sums[column] += row[column];
    }
    for (int64_t column = 0; column < columns; column++)
        row[column] = (float)(sums[column] / (double)VL_MAX(rows, 1));
    free(sums);
    return status;
}

static vl_status check_origin(const vl_loader *self, vl_origin *origin, vl_error *err)
{
    bool is_adapter = origin->parameter->kind == VL_ADAPTER;
    if (!origin->stored && is_adapter && self->adapter)
        return vl_fail(err, VL_BAD_DATA, "%s: tensor %s is missing", self->adapter, origin->name);
    if (!origin->stored && origin->piece->initial.kind == VL_FROM_FILE)
        return vl_fail(err, VL_BAD_DATA, "%s: tensor %s is missing", self->folder, origin->name);
    if (!origin->stored)
        return VL_OK;
    if (origin->parts)
        VL_TRY(check_parts(self, origin, err));
    if (!vl_is_rearranged(origin))
        VL_TRY(check_shape(self, origin, err));
    bool is_table = vl_is_embedding_name(origin->name) || vl_is_head_name(origin->name);
    if (is_table && (self->config.added_tokens || origin->piece->rows > self->config.stored_vocabulary))
        return find_mean_row(self, origin, err);
    return VL_OK;
}

static vl_status open_files(vl_loader *self, vl_error *err)
{
    VL_TRY(vl_weight_files_open(self->folder, "model", true, &self->files[MODEL], err));
    if (self->adapter) {
        VL_TRY(vl_weight_files_open(self->adapter, "adapter_model", true, &self->files[ADAPTER], err));
        VL_TRY(vl_weight_files_open(self->adapter, "non_lora_state_dict", false, &self->files[ADAPTER_EXTRAS],
                                    err));
    }
    json_t *expert_parts = list_expert_parts(self);
    vl_status status = VL_OK;
    for (int set = 0; set < FILE_SETS && status == VL_OK; set++)
        if (self->files[set])
            status = match_files(self, set, expert_parts, err);
    json_decref(expert_parts);
    VL_TRY(status);
    vl_origin *head = find_table(self, vl_is_head_name), *table = find_table(self, vl_is_embedding_name);
    if (self->config.untied_from != VL_NOT_UNTIED && head && table && head->stored == head->in_model)
        head->stored = self->config.untied_from == VL_STORED_EMBEDDING ? table->in_model : table->stored;
    for (size_t i = 0; i < self->origins.count; i++)
        VL_TRY(check_origin(self, &self->origins.items[i], err));
    return VL_OK;
}

vl_status vl_loader_open(const vl_load_request *request, const vl_parameters *parameters, vl_loader **out,
                         vl_error *err)
{
    vl_loader *self = vl_allocate(1, sizeof *self);
    self->config = *request->config;
    self->folder = request->folder ? vl_copy_text(request->folder) : NULL;
    self->adapter = request->adapter ? vl_copy_text(request->adapter) : NULL;
    self->request = (vl_load_request){self->folder, self->adapter, &self->config, request->seed};
    self->places = json_object();
    list_pieces(self, parameters);
    link_adapters(self);
    vl_status status = self->folder ? open_files(self, err) : VL_OK;
    if (status != VL_OK) {
        vl_loader_close(self);
        self = NULL;
    }
    *out = self;
    return status;
}

void vl_loader_close(vl_loader *loader)
{
    if (!loader)
        return;
    for (size_t i = 0; i < loader->origins.count; i++) {
        free(loader->origins.items[i].name);
        free(loader->origins.items[i].mean_row);
        free(loader->origins.items[i].parts);
    }
    for (int set = 0; set < FILE_SETS; set++)
        vl_safetensors_close(loader->files[set]);
    json_decref(loader->places);
    free(loader->origins.items);
    free(loader->unused.items);
    free(loader->folder);
    free(loader->adapter);
    free(loader);
}

/* As transformers starts a model that it has no weights for. */
static vl_initial untrained(vl_parameter_kind kind)
{
    if (kind == VL_NORM_WEIGHT || kind == VL_BIAS)
        return (vl_initial){VL_CONSTANT, kind == VL_NORM_WEIGHT ? 1.0f : 0.0f};
    return (vl_initial){VL_NORMAL, 0.02f};
}

/* The sum of four uniform numbers, scaled to deviation 1. It is near enough to normal for initial weights,
 * and needs no function whose rounding differs between hosts. */
static float bell(uint64_t bits)
{
    int32_t sum = (int32_t)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    return (float)(sum - 2 * 0xffff) * (1.7320508f / 0x10000);
}

static void draw(const vl_loader *self, const vl_origin *origin, int64_t first, int64_t count, char *values,
                 vl_dtype dtype)
{
    vl_initial initial = origin->piece->initial;
    if (initial.kind == VL_FROM_FILE)
        initial = untrained(origin->parameter->kind);
    uint64_t key = vl_random(self->request.seed, XXH3_64bits(origin->name, strlen(origin->name)));
    for (int64_t done = 0; done < count; done += BATCH) {
        float batch[BATCH];
        size_t size = (size_t)VL_MIN(BATCH, count - done);
        uint64_t start = (uint64_t)(first + done);
        if (initial.kind == VL_NORMAL)
            for (size_t i = 0; i < size; i++)
                batch[i] = initial.value * bell(vl_random(key, start + i));
        else if (initial.kind == VL_UNIFORM)
            for (size_t i = 0; i < size; i++)
                batch[i] = initial.value * (float)(2 * vl_random_unit(key, start + i) - 1);
        else
            for (size_t i = 0; i < size; i++)
                batch[i] = initial.value;
        vl_convert(values + (size_t)done * vl_dtype_size(dtype), dtype, batch, VL_F32, size);
    }
}

/* Overwrites what lies in the rows of added tokens, or past the stored rows. */
static void fill_new_rows(const vl_loader *self, const vl_origin *origin, int64_t first, int64_t count,
                          char *values, vl_dtype dtype)
{
    const vl_model_config *config = &self->config;
    int64_t columns = origin->piece->columns;
    for (int64_t row = first / columns; row * columns < first + count; row++) {
        bool added =
            row >= config->first_added_token && row < config->first_added_token + config->added_tokens;
        int64_t start = VL_MAX(row * columns, first), end = VL_MIN((row + 1) * columns, first + count);
        if (added || row >= config->stored_vocabulary)
            vl_convert(values + (size_t)(start - first) * vl_dtype_size(dtype), dtype,
                       origin->mean_row + start % columns, VL_F32, (size_t)(end - start));
    }
}

static vl_status read_tensor(const void *tensor, int64_t first, int64_t count, void *values, vl_dtype dtype,
                             vl_error *err)
{
    return vl_stored_read(tensor, first, count, values, dtype, err);
}

static vl_status read_parts(const vl_origin *origin, int64_t first, int64_t count, char *values,
                            vl_dtype dtype, vl_error *err)
{
    const vl_stored_tensor *tensor = origin->in_model;
    if (origin->part_count == 1)
        return vl_read_transposed(
            &(vl_matrix_source){tensor->shape[1], tensor->shape[2], dtype, read_tensor, tensor}, first, count,
            values, err);
    for (int64_t done = 0, each = vl_stored_elements(tensor); done < count;) {
        int64_t at = first + done, run = VL_MIN(count - done, each - at % each);
        VL_TRY(vl_stored_read(origin->parts[at / each], at % each, run,
                              values + (size_t)done * vl_dtype_size(dtype), dtype, err));
        done += run;
    }
    return VL_OK;
}

vl_status vl_loader_read(const vl_loader *loader, const vl_piece *piece, int64_t first, int64_t count,
                         void *values, vl_dtype dtype, vl_error *err)
{
    const vl_origin *origin = find_origin(loader, piece->name);
    VL_ASSERT(origin && first >= 0 && count >= 0 && first + count <= vl_piece_elements(piece));
    if (!origin->stored) {
        draw(loader, origin, first, count, values, dtype);
        return VL_OK;
    }
    if (vl_is_rearranged(origin))
        return read_parts(origin, first, count, values, dtype, err);
    int64_t stored = VL_MIN(count, vl_stored_elements(origin->stored) - first);
    if (stored > 0)
        VL_TRY(vl_stored_read(origin->stored, first, stored, values, dtype, err));
    if (origin->mean_row)
        fill_new_rows(loader, origin, first, count, values, dtype);
    return VL_OK;
}

const char *vl_loader_changed_file(const vl_loader *loader)
{
    const char *path = NULL;
    for (int set = 0; set < FILE_SETS && !path; set++)
        path = loader->files[set] ? vl_safetensors_changed(loader->files[set]) : NULL;
    return path;
}

const vl_load_request *vl_loader_request(const vl_loader *loader)
{
    return &loader->request;
}

const vl_origin *vl_loader_origins(const vl_loader *loader, size_t *count)
{
    *count = loader->origins.count;
    return loader->origins.items;
}

const vl_origin *vl_loader_find(const vl_loader *loader, const char *name)
{
    return find_origin(loader, name);
}

const vl_origin *vl_loader_find_in(const vl_loader *loader, const char *module, const char *tensor)
{
    char *name = vl_format("%s.%s", module, tensor);
    const vl_origin *origin = vl_loader_find(loader, name);
    free(name);
    return origin;
}

const vl_stored_tensor *const *vl_loader_unused(const vl_loader *loader, size_t *count)
{
    *count = loader->unused.count;
    return loader->unused.items;
}
