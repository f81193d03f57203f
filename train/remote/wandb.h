/* --report_to wandb: the vltune-wandb script follows metrics.jsonl with the official client. Training does
 * not depend on it: whatever goes wrong there is a warning. */
#pragma once

#include "shared/options/groups/training.h"

typedef struct vl_wandb vl_wandb;

vl_wandb *vl_wandb_start(const vl_training_options *options); /* NULL unless it was asked for and started */
void vl_wandb_finish(vl_wandb *wandb); /* gives it a minute to send the rest; NULL is fine */
