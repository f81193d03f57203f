/* Which files of a folder hold weights, and how a new set of model files takes their place. */
#pragma once

#include "shared/model/documents.h"
#include "shared/model/safetensors.h"

/* Opens STEM.safetensors, or the shards of STEM.safetensors.index.json. Without either, a pickle of the same
 * weights is an error that points to the converter; `out` is NULL if there is none and they are optional. */
vl_status vl_weight_files_open(const char *folder, const char *stem, bool required, vl_safetensors **out,
                               vl_error *err);

/* What a folder holds of a model or an adapter that was just written: its tensors' checksum, and its files'
 * sizes. */
json_t *vl_model_files_describe(const char *folder, uint64_t checksum);
/* Fails with VL_BAD_DATA if any of that is missing or cut off, or the tensors differ. An edit of a file
 * beside them passes. Without a description, it only finds whether there is a model whose files open. */
vl_status vl_model_files_verify(const char *folder, json_t *description, vl_error *err);

typedef vl_status vl_folder_filler(const void *context, const char *folder, vl_error *err);

/* Has `fill` write into a folder of its own, then moves the files to `folder`, in place of an earlier
 * model's. The file that makes them a model goes last, so that no reader finds a part of one. */
vl_status vl_model_files_publish(const char *folder, vl_folder_filler *fill, const void *context,
                                 vl_error *err);
