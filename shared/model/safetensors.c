#include "shared/model/safetensors.h"

#include "shared/files/files.h"
#include "shared/files/json.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_HEADER_BYTES = 100 * 1000 * 1000, CONVERSION_BYTES = 64 * VL_KIB };

typedef struct {
    char *path;
    int fd;
    json_t *header; /* owns the names */
    struct stat opened;
} shard;

struct vl_safetensors {
    VL_LIST(shard) shards;
    VL_LIST(vl_stored_tensor) tensors;
};

int64_t vl_stored_elements(const vl_stored_tensor *tensor)
{
    int64_t elements = 1;
    for (int axis = 0; axis < tensor->axes; axis++)
        elements *= tensor->shape[axis];
    return elements;
}

int64_t vl_stored_bytes(const vl_stored_tensor *tensor)
{
    return vl_stored_elements(tensor) * (int64_t)vl_dtype_size(tensor->dtype);
}

void vl_append_shape(vl_buffer *out, int axes, const int64_t *shape)
{
    vl_buffer_append_text(out, "[");
    for (int axis = 0; axis < axes; axis++)
        vl_buffer_printf(out, "%s%" PRId64, axis ? ", " : "", shape[axis]);
    vl_buffer_append_text(out, "]");
}

static vl_status parse_dtype(const json_t *value, vl_dtype *dtype, vl_error *err)
{
    const char *name = json_is_string(value) ? json_string_value(value) : "none";
    for (*dtype = VL_F32; *dtype <= VL_U8; (*dtype)++)
        if (strcmp(name, vl_dtype_name(*dtype)) == 0)
            return VL_OK;
    return vl_fail(err, VL_BAD_DATA, "its type, %s, is not supported", name);
}

static vl_status parse_shape(const json_t *shape, vl_stored_tensor *tensor, vl_error *err)
{
    if (!json_is_array(shape) || json_array_size(shape) > VL_STORED_MAX_AXES)
        return vl_fail(err, VL_BAD_DATA, "its shape is not a list of at most %d sizes", VL_STORED_MAX_AXES);
    tensor->axes = (int)json_array_size(shape);
    int64_t bytes = (int64_t)vl_dtype_size(tensor->dtype);
    for (int axis = 0; axis < tensor->axes; axis++) {
        const json_t *size = json_array_get(shape, (size_t)axis);
        tensor->shape[axis] = json_is_integer(size) ? json_integer_value(size) : -1;
        if (tensor->shape[axis] < 0 || __builtin_mul_overflow(bytes, VL_MAX(tensor->shape[axis], 1), &bytes))
            return vl_fail(err, VL_BAD_DATA, "its shape has an impossible size");
    }
    return VL_OK;
}

/* Leaves `offset` relative to the end of the header. */
static vl_status parse_tensor(json_t *entry, int64_t data_bytes, vl_stored_tensor *tensor, vl_error *err)
{
    VL_TRY(parse_dtype(json_object_get(entry, "dtype"), &tensor->dtype, err));
    VL_TRY(parse_shape(json_object_get(entry, "shape"), tensor, err));
    json_int_t first, end;
    if (json_unpack(entry, "{s:[II!]}", "data_offsets", &first, &end) != 0 || first < 0 || end < first)
        return vl_fail(err, VL_BAD_DATA, "its data_offsets are not a start and an end");
    if (end - first != vl_stored_bytes(tensor))
        return vl_fail(err, VL_BAD_DATA, "it has %lld bytes, but its shape and type need %" PRId64,
                       end - first, vl_stored_bytes(tensor));
    if (end > data_bytes)
        return vl_fail(err, VL_BAD_DATA,
                       "the file is cut off %lld bytes before this tensor's end; copy or "
                       "download it again",
                       end - data_bytes);
    tensor->offset = first;
    return VL_OK;
}

static int by_offset(const void *a, const void *b)
{
    const vl_stored_tensor *left = a, *right = b;
    if (left->offset != right->offset)
        return left->offset < right->offset ? -1 : 1;
    return (vl_stored_bytes(left) > 0) - (vl_stored_bytes(right) > 0);
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const vl_stored_tensor *)a)->name, ((const vl_stored_tensor *)b)->name);
}

/* The tensors from `first` on must fill the file from `start` to `size`, with no gap and no overlap. */
static vl_status place_tensors(vl_safetensors *files, size_t first, int64_t start, int64_t size,
                               vl_error *err)
{
    const char *path = files->shards.items[files->shards.count - 1].path;
    if (files->tensors.count > first)
        qsort(files->tensors.items + first, files->tensors.count - first, sizeof(vl_stored_tensor),
              by_offset);
    int64_t end = start;
    for (size_t i = first; i < files->tensors.count; i++) {
        vl_stored_tensor *tensor = &files->tensors.items[i];
        tensor->offset += start;
        if (tensor->offset != end)
            return vl_fail(err, VL_BAD_DATA, "%s: tensor %s: %s", path, tensor->name,
                           tensor->offset < end ? "it overlaps another" : "there is a gap before it");
        end += vl_stored_bytes(tensor);
    }
    if (end != size)
        return vl_fail(err, VL_BAD_DATA, "%s: %" PRId64 " stray bytes follow the last tensor", path,
                       size - end);
    return VL_OK;
}

static vl_status read_header(shard *file, int64_t *start, int64_t *size, vl_error *err)
{
    struct stat facts;
    if (fstat(file->fd, &facts) != 0)
        return vl_fail_errno(err, "read", file->path);
    file->opened = facts;
    if (!S_ISREG(facts.st_mode))
        return vl_fail(err, VL_BAD_DATA, "%s: not a regular file", file->path);
    uint64_t length;
    VL_TRY(vl_read_at(file->fd, file->path, &length, sizeof length, 0, err));
    if (memcmp(&length, "version ", sizeof length) == 0)
        return vl_fail(err, VL_BAD_DATA, "%s: a Git LFS pointer, not the weights; run `git lfs pull`",
                       file->path);
    if (length > MAX_HEADER_BYTES)
        return vl_fail(err, VL_BAD_DATA, "%s: not a safetensors file", file->path);
    *start = (int64_t)(sizeof length + length);
    *size = facts.st_size;
    if (*start > *size)
        return vl_fail(err, VL_BAD_DATA, "%s: the file is cut off inside its header", file->path);

    char *text = vl_allocate_raw(length + 1, 1);
    vl_status status = vl_read_at(file->fd, file->path, text, length, sizeof length, err);
    if (status == VL_OK) {
        json_error_t problem;
        file->header = json_loadb(text, length, JSON_REJECT_DUPLICATES, &problem);
        if (!json_is_object(file->header))
            status = vl_fail(err, VL_BAD_DATA, "%s: malformed header: %s", file->path,
                             file->header ? "expected a JSON object" : problem.text);
    }
    free(text);
    return status;
}

/* Takes `path`. */
static vl_status add_shard(vl_safetensors *files, char *path, vl_error *err)
{
    VL_PUSH(&files->shards, (shard){path, open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)});
    shard *file = &files->shards.items[files->shards.count - 1];
    if (file->fd < 0)
        return vl_fail_errno(err, "open", path);
    int64_t start = 0, size = 0;
    VL_TRY(read_header(file, &start, &size, err));

    size_t first = files->tensors.count;
    const char *name;
    json_t *entry;
    json_object_foreach (file->header, name, entry) {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        vl_stored_tensor tensor = {.name = name, .path = path, .fd = file->fd};
        if (parse_tensor(entry, size - start, &tensor, err) != VL_OK)
            return vl_error_locate(err, "%s: tensor %s", path, name);
        VL_PUSH(&files->tensors, tensor);
    }
    return place_tensors(files, first, start, size, err);
}

static vl_status sort_by_name(vl_safetensors *files, vl_error *err)
{
    vl_stored_tensor *tensors = files->tensors.items;
    if (tensors)
        qsort(tensors, files->tensors.count, sizeof *tensors, by_name);
    for (size_t i = 1; tensors && i < files->tensors.count; i++)
        if (by_name(&tensors[i - 1], &tensors[i]) == 0)
            return vl_fail(err, VL_BAD_DATA, "%s: tensor %s: it is also in %s", tensors[i].path,
                           tensors[i].name, tensors[i - 1].path);
    return VL_OK;
}

vl_status vl_safetensors_shards(const char *index_path, json_t **weight_map, vl_strings *names, vl_error *err)
{
    json_t *index;
    VL_TRY(vl_json_read(index_path, &index, err));
    json_t *map = json_object_get(index, "weight_map"), *file;
    vl_status status = VL_OK;
    if (json_object_size(map) == 0)
        status = vl_fail(err, VL_BAD_DATA, "%s: there is no weight_map", index_path);
    const char *tensor;
    json_object_foreach (map, tensor, file) {
        const char *name = json_string_value(file);
        if (!name || !name[0] || name[0] == '.' || strchr(name, '/'))
            status = vl_fail(err, VL_BAD_DATA, "%s: tensor %s: its shard is not a file beside the index",
                             index_path, tensor);
        else if (vl_strings_find(names, name) < 0)
            vl_strings_add(names, name);
    }
    vl_strings_sort(names);
    if (weight_map)
        *weight_map = json_incref(map);
    json_decref(index);
    return status;
}

static vl_status add_indexed_shards(vl_safetensors *files, const char *path, vl_error *err)
{
    json_t *map = NULL, *file;
    vl_strings names = {0};
    char *folder = vl_path_folder(path);
    vl_status status = vl_safetensors_shards(path, &map, &names, err);
    for (size_t i = 0; i < names.count && status == VL_OK; i++)
        status = add_shard(files, vl_path_join(folder, names.items[i]), err);
    if (status == VL_OK)
        status = sort_by_name(files, err);
    const char *tensor;
    json_object_foreach (map, tensor, file)
        if (status == VL_OK && !vl_safetensors_find(files, tensor))
            status = vl_fail(err, VL_BAD_DATA, "%s: tensor %s: it is not in %s", path, tensor,
                             json_string_value(file));
    free(folder);
    vl_strings_free(&names);
    json_decref(map);
    return status;
}

vl_status vl_safetensors_open(const char *path, vl_safetensors **out, vl_error *err)
{
    vl_safetensors *files = vl_allocate(1, sizeof *files);
    bool indexed = vl_ends_with(path, ".json");
    vl_status status =
        indexed ? add_indexed_shards(files, path, err) : add_shard(files, vl_copy_text(path), err);
    if (status == VL_OK && !indexed)
        status = sort_by_name(files, err);
    if (status != VL_OK) {
        vl_safetensors_close(files);
        files = NULL;
    }
    *out = files;
    return status;
}

void vl_safetensors_close(vl_safetensors *files)
{
    if (!files)
        return;
    for (size_t i = 0; i < files->shards.count; i++) {
        shard *file = &files->shards.items[i];
        if (file->fd >= 0)
            close(file->fd);
        json_decref(file->header);
        free(file->path);
    }
    free(files->shards.items);
    free(files->tensors.items);
    free(files);
}

const char *vl_safetensors_changed(const vl_safetensors *files)
{
    for (size_t i = 0; i < files->shards.count; i++) {
        const shard *file = &files->shards.items[i];
        struct stat now;
        if (fstat(file->fd, &now) != 0 || now.st_size != file->opened.st_size ||
            now.st_mtim.tv_sec != file->opened.st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != file->opened.st_mtim.tv_nsec)
            return file->path;
    }
    return NULL;
}

size_t vl_safetensors_count(const vl_safetensors *files)
{
    return files->tensors.count;
}

const vl_stored_tensor *vl_safetensors_at(const vl_safetensors *files, size_t index)
{
    VL_ASSERT(index < files->tensors.count);
    return &files->tensors.items[index];
}

const vl_stored_tensor *vl_safetensors_find(const vl_safetensors *files, const char *name)
{
    vl_stored_tensor key = {.name = name};
    if (!files->tensors.items)
        return NULL;
    return bsearch(&key, files->tensors.items, files->tensors.count, sizeof key, by_name);
}

const char *vl_safetensors_metadata(const vl_safetensors *files, const char *key)
{
    const json_t *metadata = json_object_get(files->shards.items[0].header, "__metadata__");
    return json_string_value(json_object_get(metadata, key));
}

vl_status vl_stored_read(const vl_stored_tensor *tensor, int64_t first, int64_t count, void *values,
                         vl_dtype dtype, vl_error *err)
{
    VL_ASSERT(first >= 0 && count >= 0 && first + count <= vl_stored_elements(tensor));
    int64_t size = (int64_t)vl_dtype_size(tensor->dtype), offset = tensor->offset + first * size;
    if (dtype == tensor->dtype)
        return vl_read_at(tensor->fd, tensor->path, values, (size_t)(count * size), offset, err);
    if (dtype > VL_F16 || tensor->dtype > VL_F16)
        return vl_fail(err, VL_BAD_DATA, "%s: tensor %s: its type is %s, but %s is needed", tensor->path,
                       tensor->name, vl_dtype_name(tensor->dtype), vl_dtype_name(dtype));
    char stored[CONVERSION_BYTES];
    for (int64_t done = 0; done < count; done += CONVERSION_BYTES / size) {
        size_t part = (size_t)VL_MIN(count - done, CONVERSION_BYTES / size);
        VL_TRY(vl_read_at(tensor->fd, tensor->path, stored, part * (size_t)size, offset + done * size, err));
        vl_convert((char *)values + (size_t)done * vl_dtype_size(dtype), dtype, stored, tensor->dtype, part);
    }
    return VL_OK;
}
