/* Takes features from the device to their files, beside the compute. */
#pragma once

#include "train/model/features/files.h"
#include "train/model/towers/tower.h"

typedef struct vl_feature_writer vl_feature_writer;

/* A medium, and the run of a batch's media tokens that it has. */
typedef struct {
    vl_feature_key key;
    int64_t first, count;
} vl_feature_run;

/* `most_bytes` is what all features of one batch can take. The files must outlive the writer. */
vl_status vl_feature_writer_start(const vl_kernels *k, vl_feature_files *files, int64_t most_bytes,
                                  vl_feature_writer **out, vl_error *err);
void vl_feature_writer_stop(vl_feature_writer *writer); /* after what is queued; NULL is fine */

/* Queues a copy of the dense features, of which token i has row `rows[i]`. A file gets its tokens in order,
 * each with all its sets. It never waits: while the disk is behind, batches are passed over. */
void vl_feature_writer_add(vl_feature_writer *writer, const vl_features *features, const int32_t *rows,
                           const vl_feature_run *runs, size_t count);
void vl_feature_writer_wait(vl_feature_writer *writer);
