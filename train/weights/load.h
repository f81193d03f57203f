/* The values that a model's pieces start from: its files, an adapter's, or else random numbers. They are read
 * by range, so that a rank reads only its shard, and they do not depend on how the ranges are cut. */
#pragma once

#include "shared/model/config.h"
#include "shared/model/safetensors.h"
#include "train/state/parameters.h"

typedef struct vl_loader vl_loader;

typedef struct {
    const char *folder;  /* the model's; NULL gives every piece the values of an untrained model */
    const char *adapter; /* a folder in peft's format, whose tensors go before the model's; or NULL */
    const vl_model_config *config;
    uint64_t seed; /* for pieces that no file holds */
} vl_load_request;

/* Finds every piece of `parameters` in the files, under its older or newer name, and checks its shape. A
 * piece that none holds is an error if its initial is VL_FROM_FILE, as is a tensor that no piece takes. Reads
 * no values, but for the mean rows of added tokens and to compare a tied head's copy. `parameters` must
 * outlive the loader. */
vl_status vl_loader_open(const vl_load_request *request, const vl_parameters *parameters, vl_loader **out,
                         vl_error *err);
void vl_loader_close(vl_loader *loader); /* NULL is fine */

int64_t vl_piece_elements(const vl_piece *piece);

/* Fills host memory with `count` of the piece's elements from `first` on, counted in row-major order without
 * padding, as VL_F32, VL_BF16 or VL_F16. Safe from any thread: several threads that each read a few MiB at a
 * time are fastest. */
vl_status vl_loader_read(const vl_loader *loader, const vl_piece *piece, int64_t first, int64_t count,
                         void *values, vl_dtype dtype, vl_error *err);

const char *vl_loader_changed_file(const vl_loader *loader); /* as vl_safetensors_changed() */

/* Where a piece comes from, for those who write the model out again. */
typedef struct vl_origin {
    const vl_parameter *parameter;
    const vl_piece *piece;
    char *name;                       /* in memory, without peft's prefix */
    const vl_stored_tensor *in_model; /* NULL if the model's files lack it */
    const vl_stored_tensor *stored;   /* what is read: the adapter's, else the model's, else NULL */
    float *mean_row;                  /* of a table with added tokens */
    /* The factors of the adapter on this weight's own module, or NULL. */
    const struct vl_origin *lora_a, *lora_b;
    /* If the model's files hold experts in another layout than memory's: the tensors, of which `in_model` is
     * the first. One tensor is transposed, and several are not; see experts.h. */
    const vl_stored_tensor **parts;
    int64_t part_count;
} vl_origin;

/* Whether what is read lies in those parts. */
static inline bool vl_is_rearranged(const vl_origin *origin)
{
    return origin->parts && origin->stored == origin->in_model;
}

const vl_load_request *vl_loader_request(const vl_loader *loader);
const vl_origin *vl_loader_origins(const vl_loader *loader, size_t *count); /* in the order of declaration */
const vl_origin *vl_loader_find(const vl_loader *loader, const char *name); /* or NULL */
const vl_origin *vl_loader_find_in(const vl_loader *loader, const char *module, const char *tensor);
/* The model's tensors that training does not use, and only copies to its output. */
const vl_stored_tensor *const *vl_loader_unused(const vl_loader *loader, size_t *count);
