/* The record of a run: how far it has come, what it logged, and all that a resume must match. It is stored as
 * trainer_state.json, with transformers' keys where they exist, in each checkpoint and in --output_dir. */
#pragma once

#include "shared/data/fingerprint.h"
#include "shared/files/json.h"
#include "train/model/plan.h"

#define VL_RECORD_FILE "trainer_state.json"
enum { VL_RECORD_VERSION = 2 };

typedef struct {
    double sum;
    int64_t steps;
} vl_loss_sum;

/* What lies beside a record. Each is NULL where that is not there, and in version 1. */
typedef struct {
    json_t *state; /* a checksum for each shard */
    json_t *model; /* as vl_model_files_describe() gives it */
} vl_record_contents;

void vl_record_contents_free(vl_record_contents *contents);

/* Owns its JSON and its fingerprints. */
typedef struct {
    int64_t step, total_steps;
    int64_t updates;                       /* the steps that changed the weights */
    int64_t media_updates;                 /* those of them with a picture or a clip */
    int64_t epoch, samples, epoch_samples; /* `samples` of this epoch have been consumed */
    int64_t nonfinite_steps;               /* in a row, up to now */
    vl_loss_sum unlogged_loss, loss;
    int64_t tokens;
    double flops, seconds;

    int64_t evaluated_step; /* -1 before the first evaluation */
    int64_t best_step;      /* 0 without one */
    double best_metric;
    int64_t stale_evaluations; /* since the last gain */

    json_t *unlogged_values; /* the method's, as train/report/means.h sums them */
    json_t *method_state;    /* see vl_method_keep(); NULL but in a checkpoint */

    json_t *history; /* the logged entries */
    json_t *skipped; /* the records that arrived with a fault: {record, place, cause} */

    vl_fingerprint settings, data;
    char *media_digest; /* the summary's, or NULL */
    /* The memory plan's choices. */
    int64_t ranks, stage, recomputation;
    int64_t pack_samples, pack_tokens, pack_labels, pack_patches;
    int64_t planned_bytes, allocated_bytes, peak_bytes;
    bool bf16_state;

    bool resumable;              /* the optimizer's state lies beside it */
    bool finished;               /* the final model lies beside it */
    vl_record_contents contents; /* of one that was read */
} vl_run_record;

void vl_record_init(vl_run_record *record);
void vl_record_free(vl_run_record *record);

double vl_record_epochs(const vl_run_record *record); /* done so far, with the fraction */
void vl_record_set_plan(vl_run_record *record, const vl_memory_plan *plan);
vl_pack_limits vl_record_limits(const vl_run_record *record);

/* Shares nothing with the record, so another thread may take it. */
json_t *vl_record_to_json(const vl_run_record *record, const vl_settings *settings);
/* Adds the contents to `json`, and a checksum of all that a resume reads from it. */
vl_status vl_record_write(json_t *json, const vl_record_contents *contents, const char *folder,
                          vl_error *err);
bool vl_record_exists(const char *folder);
/* Replaces an initialised `record`. Damage gives VL_BAD_DATA; a later version's record, VL_FAILED. */
vl_status vl_record_read(const char *folder, vl_run_record *record, vl_error *err);

/* Fails with both values of all that differs. A setting that only one side knows comes from another version
 * of vltune, and does not count. Nor does such a field of the data, unless it stands for a flag. */
vl_status vl_record_compare(const vl_run_record *stored, const vl_run_record *current, vl_error *err);
