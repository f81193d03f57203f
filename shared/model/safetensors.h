/* The safetensors format: one file, or shards with an index. */
#pragma once

#include "shared/base/dtype.h"
#include "shared/base/memory.h"
#include "shared/files/json.h"

enum { VL_STORED_MAX_AXES = 8 };

typedef struct {
    const char *name;
    vl_dtype dtype;
    int axes;
    int64_t shape[VL_STORED_MAX_AXES];
    /* Set by the reader. */
    const char *path;
    int fd;
    int64_t offset;
} vl_stored_tensor;

int64_t vl_stored_elements(const vl_stored_tensor *tensor);
int64_t vl_stored_bytes(const vl_stored_tensor *tensor);
void vl_append_shape(vl_buffer *out, int axes, const int64_t *shape); /* "[1536, 8960]" */

/* Reading. Opening checks every header against its file's size, so a file that is cut off fails here. What
 * these return lives until the close, and all but open and close are safe from any thread. */
typedef struct vl_safetensors vl_safetensors;

/* `path` is a file of tensors, or an index of shards if it ends in ".json". */
vl_status vl_safetensors_open(const char *path, vl_safetensors **out, vl_error *err);
void vl_safetensors_close(vl_safetensors *files); /* NULL is fine */
/* The path of a file that was written to since it was opened, or NULL. One that was removed or renamed is
 * still read as it was, and does not count. */
const char *vl_safetensors_changed(const vl_safetensors *files);

/* The files that an index names, sorted. `weight_map` may be NULL; the caller frees both, after a failure
 * too. */
vl_status vl_safetensors_shards(const char *index_path, json_t **weight_map, vl_strings *names,
                                vl_error *err);

size_t vl_safetensors_count(const vl_safetensors *files);
const vl_stored_tensor *vl_safetensors_at(const vl_safetensors *files, size_t index); /* sorted by name */
const vl_stored_tensor *vl_safetensors_find(const vl_safetensors *files, const char *name); /* or NULL */
const char *vl_safetensors_metadata(const vl_safetensors *files, const char *key);          /* or NULL */

/* Reads `count` elements from `first` on, as `dtype`: the tensor's own, or one that vl_convert() makes. */
vl_status vl_stored_read(const vl_stored_tensor *tensor, int64_t first, int64_t count, void *values,
                         vl_dtype dtype, vl_error *err);

/* Writing. Values may come in any order and from any thread; nothing is held in memory. The file appears
 * whole and synced, or not at all. */
typedef struct vl_safetensors_writer vl_safetensors_writer;

/* Reads only the names, types and shapes of `tensors`, and keeps no pointer. `metadata` is NULL, or keys and
 * values in turn up to a NULL. */
vl_status vl_safetensors_create(const char *path, const vl_stored_tensor *tensors, size_t count,
                                const char *const *metadata, vl_safetensors_writer **out, vl_error *err);
/* Writes `count` elements, of the tensor's own type, from `first` on. Each is written exactly once. */
vl_status vl_safetensors_write(vl_safetensors_writer *writer, size_t tensor, int64_t first, int64_t count,
                               const void *values, vl_error *err);
/* Both free the writer. */
vl_status vl_safetensors_finish(vl_safetensors_writer *writer, vl_error *err);
void vl_safetensors_abandon(vl_safetensors_writer *writer); /* NULL is fine */

/* All three steps, for tensors that are in memory: `values` has a pointer for each. */
vl_status vl_safetensors_save(const char *path, const vl_stored_tensor *tensors, const void *const *values,
                              size_t count, const char *const *metadata, vl_error *err);
