/* A safetensors file. The input is its header, a NUL, and its data, so that the header's length is right. */
#include "shared/model/safetensors.h"

#include "shared/files/files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Whatever opens can be read to its end. */
static void read_all(const char *path)
{
    vl_safetensors *file;
    vl_error err;
    if (vl_safetensors_open(path, &file, &err) != VL_OK)
        return;
    vl_safetensors_metadata(file, "format");
    for (size_t i = 0; i < vl_safetensors_count(file); i++) {
        const vl_stored_tensor *tensor = vl_safetensors_at(file, i);
        VL_ASSERT(vl_safetensors_find(file, tensor->name) == tensor);
        int64_t elements = vl_stored_elements(tensor);
        void *values = vl_allocate((size_t)elements, sizeof(int64_t));
        vl_dtype dtype = tensor->dtype <= VL_F16 ? VL_F32 : tensor->dtype;
        VL_ASSERT(vl_stored_read(tensor, 0, elements, values, dtype, &err) == VL_OK);
        free(values);
    }
    vl_safetensors_close(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int fd = memfd_create("tensors", 0);
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    vl_error err;
    VL_ASSERT(vl_write_at(fd, path, data, size, 0, &err) == VL_OK);
    read_all(path);

    uint64_t length = strnlen((const char *)data, size);
    size_t rest = VL_MIN(length + 1, size);
    VL_ASSERT(vl_write_at(fd, path, &length, sizeof length, 0, &err) == VL_OK);
    VL_ASSERT(vl_write_at(fd, path, data, length, sizeof length, &err) == VL_OK);
    VL_ASSERT(vl_write_at(fd, path, data + rest, size - rest, (int64_t)(sizeof length + length), &err) ==
              VL_OK);
    read_all(path);
    close(fd);
    return 0;
}
