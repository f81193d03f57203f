/* What can be known to go wrong before step 1. */
#pragma once

#include "train/loop/run.h"

vl_status vl_check_flags(const vl_settings *settings, vl_error *err); /* before they are settled */
vl_status vl_check_run(const vl_run *run, vl_error *err);             /* against the data and the model */
vl_status vl_check_batch(const vl_run *run, vl_error *err); /* the part of that which finds no step to make */
/* All ranks call it together, once memory is planned. Each node has a launch line of its own. */
vl_status vl_check_like_rank_0(const vl_run *run, vl_error *err);

typedef struct {
    double final, checkpoint; /* the bytes of the final model, and of one checkpoint */
    double checkpoints;       /* the most at once; without a limit, --save_every_minutes adds to them */
} vl_disk_needs;

/* Both need the plan. The check refuses a disk without room for the final model and one checkpoint, and warns
 * if it has none for all that the run would keep. */
vl_disk_needs vl_run_disk_needs(const vl_run *run, double model_bytes);
vl_status vl_check_disk(const vl_run *run, vl_error *err);
