#include "shared/files/files.h"
#include "shared/model/safetensors.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    int64_t offset, elements, element_bytes;
} slot;

struct vl_safetensors_writer {
    char *path, *partial;
    int fd;
    int64_t data_start, data_bytes;
    slot *slots;
    size_t count;
    _Atomic int64_t written_bytes;
};

static json_t *describe(const vl_stored_tensor *tensor, int64_t offset)
{
    json_int_t end = offset + vl_stored_bytes(tensor);
    json_t *shape = json_array();
    for (int axis = 0; axis < tensor->axes; axis++)
        json_array_append_new(shape, json_integer(tensor->shape[axis]));
    return json_pack("{s:s, s:o, s:[II]}", "dtype", vl_dtype_name(tensor->dtype), "shape", shape,
                     "data_offsets", (json_int_t)offset, end);
}

/* Wider types go first, which aligns every tensor for readers that map the file. */
static void lay_out(vl_safetensors_writer *writer, const vl_stored_tensor *tensors, json_t *header)
{
    for (size_t size = 8; size > 0; size /= 2)
        for (size_t i = 0; i < writer->count; i++) {
            if (vl_dtype_size(tensors[i].dtype) != size)
                continue;
            writer->slots[i] = (slot){writer->data_bytes, vl_stored_elements(&tensors[i]), (int64_t)size};
            VL_ASSERT(!json_object_get(header, tensors[i].name));
            VL_ASSERT(
                json_object_set_new(header, tensors[i].name, describe(&tensors[i], writer->data_bytes)) == 0);
            writer->data_bytes += vl_stored_bytes(&tensors[i]);
        }
}

static vl_status write_header(vl_safetensors_writer *writer, const json_t *header, vl_error *err)
{
    char *text = json_dumps(header, JSON_COMPACT);
    VL_ASSERT(text);
    uint64_t length = (uint64_t)vl_round_up((int64_t)strlen(text), 8);
    vl_buffer bytes = {0};
    vl_buffer_append(&bytes, &length, sizeof length);
    vl_buffer_printf(&bytes, "%-*s", (int)length, text);
    writer->data_start = (int64_t)bytes.size;
    vl_status status = vl_write_at(writer->fd, writer->path, bytes.data, bytes.size, 0, err);
    vl_buffer_free(&bytes);
    free(text);
    return status;
}

vl_status vl_safetensors_create(const char *path, const vl_stored_tensor *tensors, size_t count,
                                const char *const *metadata, vl_safetensors_writer **out, vl_error *err)
{
    vl_safetensors_writer *writer = vl_allocate(1, sizeof *writer);
    writer->path = vl_copy_text(path);
    writer->partial = vl_path_partial(path);
    writer->slots = vl_allocate(count, sizeof(slot));
    writer->count = count;

    json_t *header = metadata ? json_pack("{s:{}}", "__metadata__") : json_object();
    for (; metadata && metadata[0]; metadata += 2)
        json_object_set_new(json_object_get(header, "__metadata__"), metadata[0], json_string(metadata[1]));
    lay_out(writer, tensors, header);
    writer->fd = open(writer->partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    vl_status status =
        writer->fd < 0 ? vl_fail_errno(err, "create", path) : write_header(writer, header, err);
    json_decref(header);
    if (status != VL_OK) {
        vl_safetensors_abandon(writer);
        writer = NULL;
    }
    *out = writer;
    return status;
}

vl_status vl_safetensors_write(vl_safetensors_writer *writer, size_t tensor, int64_t first, int64_t count,
                               const void *values, vl_error *err)
{
    VL_ASSERT(tensor < writer->count);
    const slot *place = &writer->slots[tensor];
    VL_ASSERT(first >= 0 && count >= 0 && first + count <= place->elements);
    int64_t offset = writer->data_start + place->offset + first * place->element_bytes;
    int64_t bytes = count * place->element_bytes;
    VL_TRY(vl_write_at(writer->fd, writer->path, values, (size_t)bytes, offset, err));
    /* The disk starts now, beside the work that makes the next values, and not at the final sync. */
    if (bytes >= VL_MIB)
        sync_file_range(writer->fd, offset, bytes, SYNC_FILE_RANGE_WRITE);
    writer->written_bytes += bytes;
    return VL_OK;
}

vl_status vl_safetensors_finish(vl_safetensors_writer *writer, vl_error *err)
{
    VL_ASSERT(writer->written_bytes == writer->data_bytes);
    vl_status status = fsync(writer->fd) == 0 ? vl_publish(writer->partial, writer->path, err)
                                              : vl_fail_errno(err, "write", writer->path);
    vl_safetensors_abandon(writer);
    return status;
}

void vl_safetensors_abandon(vl_safetensors_writer *writer)
{
    if (!writer)
        return;
    if (writer->fd >= 0)
        close(writer->fd);
    unlink(writer->partial);
    free(writer->slots);
    free(writer->partial);
    free(writer->path);
    free(writer);
}

vl_status vl_safetensors_save(const char *path, const vl_stored_tensor *tensors, const void *const *values,
                              size_t count, const char *const *metadata, vl_error *err)
{
    vl_safetensors_writer *writer;
    VL_TRY(vl_safetensors_create(path, tensors, count, metadata, &writer, err));
    for (size_t i = 0; i < count; i++)
        if (vl_safetensors_write(writer, i, 0, vl_stored_elements(&tensors[i]), values[i], err) != VL_OK) {
            vl_safetensors_abandon(writer);
            return err->status;
        }
    return vl_safetensors_finish(writer, err);
}
