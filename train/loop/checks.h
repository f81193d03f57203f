/* What can be known to go wrong before step 1. */
#pragma once

#include "train/loop/run.h"

vl_status vl_check_flags(const vl_settings *settings, vl_error *err); /* before they are settled */
vl_status vl_check_run(const vl_run *run, vl_error *err);             /* against the data and the model */
/* After the plan: refuses a disk without room for the final model and one checkpoint, and warns if it has
 * none for all that the run would keep. */
/* All ranks call it together, once memory is planned. Each node has a launch line of its own. */
vl_status vl_check_like_rank_0(const vl_run *run, vl_error *err);
vl_status vl_check_disk(const vl_run *run, vl_error *err);
