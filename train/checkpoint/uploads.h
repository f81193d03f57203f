/* --upload_to: a copy of the run's folder in remote storage, made beside the training. Only rank 0 calls
 * these.
 *
 * A checkpoint's record goes last, so a remote checkpoint that has one is whole. Nothing remote is deleted.
 */
#pragma once

#include "shared/base/error.h"

#include <stdint.h>

typedef struct vl_uploads vl_uploads;

/* First downloads the newest remote checkpoint, and the best one that it names, unless the folder has one as
 * new. Fails if the remote cannot be read, so that a wrong address or key shows before step 1. `limit` is
 * --save_total_limit, which the uploads apply: a checkpoint is deleted only once it has a copy. */
vl_status vl_uploads_start(const char *folder, const char *remote, int64_t limit, vl_uploads **out,
                           vl_error *err);

/* Marks a checkpoint as not uploaded, before it is published. The mark outlasts a run that dies. */
vl_status vl_uploads_mark(const char *partial, vl_error *err);
/* Tells of a published checkpoint, and returns at once. From any thread. */
void vl_uploads_add(vl_uploads *uploads, int64_t step, int64_t best_step);

/* Waits for the checkpoints, uploads the rest of the folder, and frees `uploads`. NULL is fine. */
vl_status vl_uploads_finish(vl_uploads *uploads, vl_error *err);
