/* Writes checkpoints and the final model. All ranks make every call together, and get the same status.
 *
 * A checkpoint grows in a folder with a passing name. Each rank writes its shard there, beside the training
 * if it has a snapshot. Once all are synced, rank 0 adds the model in Hugging Face's form and the record with
 * the checksums, and gives the folder its name. */
#pragma once

#include "train/checkpoint/base.h"
#include "train/checkpoint/record.h"
#include "train/checkpoint/uploads.h"

#include <stdatomic.h>

typedef struct vl_saver vl_saver;

/* What these point to must outlive the saver. */
typedef struct {
    const char *output_dir;
    vl_ranks *ranks;
    const vl_store *store;
    vl_base_weights *base;
    /* Once this is set, a resumable checkpoint goes without its model if that would take long. */
    const atomic_bool *stop;
    int64_t limit;       /* --save_total_limit */
    vl_uploads *uploads; /* applies that limit, if it is not NULL */
} vl_saver_setup;

/* The saver copies the export, and sets its sources. */
vl_saver *vl_saver_create(const vl_saver_setup *setup, const vl_export *export);
void vl_saver_destroy(vl_saver *saver); /* abandons a checkpoint that is under way; NULL is fine */

int64_t vl_saver_state_bytes(const vl_saver *saver); /* of this rank, in a checkpoint or a snapshot */
void vl_saver_start_pinning(vl_saver *saver);        /* for one rank alone too */

typedef struct {
    int64_t step, best_step;
    json_t *record;                 /* the saver takes it over; only rank 0 needs one */
    bool model, masters, optimizer; /* what the checkpoint holds */
    double asked_at;                /* vl_seconds() when training stopped for it */
} vl_save_request;

/* Waits for the last checkpoint first. Returns once the store may change again. */
vl_status vl_saver_begin(vl_saver *saver, vl_save_request request, vl_error *err);
vl_status vl_saver_advance(vl_saver *saver, vl_error *err); /* once in each step; does not wait */
vl_status vl_saver_finish(vl_saver *saver, vl_error *err);

/* Writes the final model from the store. `checkpoint` may name one that has the same masters. Rank 0 gets
 * what was `written`, for the run's record. */
vl_status vl_saver_export(vl_saver *saver, const char *checkpoint, const char *folder,
                          vl_record_contents *written, vl_error *err);
