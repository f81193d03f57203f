/* A training run. train.c takes it from start to end; resume.c finds where it stands, step.c makes a step,
 * and edge.c does what falls between two steps. All ranks make each call that returns a status. */
#pragma once

#include "train/checkpoint/folder.h"
#include "train/checkpoint/saver.h"
#include "train/checkpoint/shards.h"
#include "train/loop/schedule.h"
#include "train/methods/method.h"
#include "train/remote/wandb.h"
#include "train/report/log/journal.h"
#include "train/report/meter.h"
#include "train/state/optimizer.h"

typedef struct {
    vl_session session;
    const vl_training_options *options;
    vl_run_record record;
    vl_method *method;
    int64_t batch; /* the samples of a step, or of the method's several, on all ranks */
    vl_schedule schedule;

    vl_folder_lock *lock; /* on rank 0, as are the next three */
    vl_uploads *uploads;
    vl_wandb *wandb;
    vl_journal *journal;
    vl_optimizer *optimizer;
    vl_base_weights *base;
    vl_saver *saver;
    vl_export export;
    vl_packs *packs;
    vl_step_results results;
    json_t *values; /* the method's, of the last step */
    vl_meter meter;
    vl_buffer profile;

    char *resumed_from;
    vl_shards *resumed_state; /* until it is restored */
    int64_t first_step;       /* the steps that were done when this process began */
    int64_t saved_step;       /* the latest that needs no checkpoint to be resumed */
    int64_t scheduled_step;   /* the latest for which the schedule needs none */
    bool must_not_save;       /* the weights are suspect, or saving has failed */
    double started_at, saved_at, step_began_at;
    double examples_at; /* when the report last got some; 0 before that */

    /* What the last step's exchange told all ranks. */
    bool signalled, out_of_time, save_is_due;
} vl_run;

/* Sets the batch and the samples of an epoch. Without data, as in a dry run, an epoch is one step. */
void vl_run_size_epoch(vl_run *run);
int64_t vl_run_total_steps(const vl_run *run);
vl_route vl_run_route(const vl_run *run); /* of the steps that are left */

/* Sets the record: from the newest whole checkpoint, whose settings must match, or as that of a new run. If
 * --output_dir holds the finished run, the record says so. */
vl_status vl_run_find_place(vl_run *run, vl_error *err);
/* Keeps the choices of the checkpoint's plan where they still fit, and says so where not. */
vl_status vl_run_plan_memory(vl_run *run, vl_error *err);
/* Begins the method on the starting weights, and then puts the checkpoint's in their place. */
vl_status vl_run_restore(vl_run *run, vl_error *err);
/* Puts the best checkpoint's weights in the store, which must not be saved after that, and gives its folder.
 */
vl_status vl_run_restore_best(vl_run *run, char **folder, vl_error *err);

vl_status vl_run_check_features(const vl_run *run, bool on_gpu, vl_error *err);
/* Once memory is planned: checks and opens --feature_cache, or says if one would pay. */
vl_status vl_run_open_features(vl_run *run, vl_error *err);
void vl_run_report_features(const vl_run *run);

/* After a failure, the state is still that of the last step's end. */
vl_status vl_run_step(vl_run *run, vl_error *err);
/* Adds an entry to the history and the journal, and takes `values` over. */
void vl_run_log(vl_run *run, json_t *values);
int64_t vl_run_steps_in(const vl_run *run, double interval); /* one below 1 is a share of all steps */
/* Whether the step just done is one at which something with this strategy and interval happens. */
bool vl_run_is_due(const vl_run *run, vl_strategy strategy, double interval);

static inline int64_t vl_run_epoch_steps(const vl_run *run)
{
    return vl_divide_up(run->record.epoch_samples, run->batch) * run->method->updates;
}

bool vl_run_is_over(const vl_run *run);
bool vl_run_saves_best(const vl_run *run); /* each new one, whatever the schedule */
bool vl_run_wants_best(const vl_run *run); /* so --save_total_limit spares it */
/* What the record says about memory is as of the last call. */
vl_memory_usage vl_run_measure_memory(vl_run *run);
/* Evaluates and saves, if either is due and not yet done. */
vl_status vl_run_edge(vl_run *run, vl_error *err);
/* Writes only what a resume needs, and waits for it. */
vl_status vl_run_save_now(vl_run *run, vl_error *err);
