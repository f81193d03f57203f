#include "train/weights/load.h"

#include "shared/base/random.h"
#include "shared/model/family.h"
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
    struct {
        vl_origin *items;
        size_t count, capacity;
    } origins;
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

static vl_status check_tensor(const vl_loader *self, const vl_origin *origin, vl_error *err)
{
    const vl_stored_tensor *stored = origin->stored;
    const vl_piece *piece = origin->piece;
    if (stored->dtype > VL_F16)
        return vl_fail(err, VL_BAD_DATA, "%s: tensor %s: its type is %s; F32, BF16 and F16 can be trained",
                       stored->path, stored->name, vl_dtype_name(stored->dtype));
    int64_t expected[VL_MAX_AXES];
    memcpy(expected, piece->shape, sizeof expected);
    if (vl_is_embedding_name(origin->name) || vl_is_head_name(origin->name))
        expected[0] = self->config.stored_vocabulary;
    if (stored->axes == piece->axes &&
        memcmp(stored->shape, expected, (size_t)piece->axes * sizeof(int64_t)) == 0)
        return VL_OK;
    vl_buffer shapes = {0};
    vl_append_shape(&shapes, stored->axes, stored->shape);
    vl_buffer_append_text(&shapes, ", but the configuration needs ");
    vl_append_shape(&shapes, piece->axes, expected);
    vl_error_set(err, VL_BAD_DATA, "%s: tensor %s: its shape is %s", stored->path, stored->name, shapes.data);
    vl_buffer_free(&shapes);
    return VL_BAD_DATA;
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

static vl_status match_files(vl_loader *self, int set, vl_error *err)
{
    const vl_stored_tensor *spare_head = NULL;
    for (size_t i = 0; i < vl_safetensors_count(self->files[set]); i++) {
        const vl_stored_tensor *tensor = vl_safetensors_at(self->files[set], i);
        if (vl_is_redundant_name(tensor->name))
            continue;
        char *name = vl_memory_name(self->config.family, tensor->name);
        vl_origin *origin = find_origin(self, name);
        bool is_head = vl_is_head_name(name);
        free(name);
        if (!origin && !is_head)
            return vl_fail(err, VL_BAD_DATA, "%s: tensor %s: this %s model has no place for it", tensor->path,
                           tensor->name, self->config.family->name);
        if (!origin) {
            spare_head = tensor;
            continue;
        }
        if (set == MODEL && origin->in_model)
            return vl_fail(err, VL_BAD_DATA, "%s: tensor %s: it repeats %s", tensor->path, tensor->name,
                           origin->in_model->name);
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
    VL_TRY(check_tensor(self, origin, err));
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
    for (int set = 0; set < FILE_SETS; set++)
        if (self->files[set])
            VL_TRY(match_files(self, set, err));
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
    }
    for (int set = 0; set < FILE_SETS; set++)
        vl_safetensors_close(loader->files[set]);
    json_decref(loader->places);
    free(loader->origins.items);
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

vl_status vl_loader_read(const vl_loader *loader, const vl_piece *piece, int64_t first, int64_t count,
                         void *values, vl_dtype dtype, vl_error *err)
{
    const vl_origin *origin = find_origin(loader, piece->name);
    VL_ASSERT(origin && first >= 0 && count >= 0 && first + count <= vl_piece_elements(piece));
    if (!origin->stored) {
        draw(loader, origin, first, count, values, dtype);
        return VL_OK;
    }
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
