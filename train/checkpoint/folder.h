/* The run's folder: its lock, and the checkpoints in it. Only rank 0 changes it. */
#pragma once

#include "shared/base/memory.h"

typedef struct vl_folder_lock vl_folder_lock;

/* Makes the folder if need be, refuses it if another run has it, and removes what a killed run left half
 * written. The lock ends with the process. */
vl_status vl_folder_lock_take(const char *folder, vl_folder_lock **out, vl_error *err);
/* Also removes the folder, if the lock made it and it is still empty. NULL is fine. */
void vl_folder_lock_release(vl_folder_lock *lock);

typedef VL_LIST(int64_t) vl_step_list;

char *vl_checkpoint_path(const char *folder, int64_t step);
vl_status vl_checkpoint_list(const char *folder, vl_step_list *steps, vl_error *err); /* newest first */

/* The last checkpoint in the newest folder beside `folder` that is named RUN_NAME_YYYYmmdd_HHMMSS and has
 * one. The path is the caller's, and NULL if there is none. */
vl_status vl_checkpoint_of_namesake(const char *folder, const char *run_name, char **path, vl_error *err);

/* Renames a synced folder into place. What has that name already is kept under another. */
vl_status vl_checkpoint_publish(const char *partial, const char *folder, int64_t step, vl_error *err);

/* Every checkpoint has a copy of this file of the run's folder, so that it can stand for the whole run. */
#define VL_WANDB_ID_FILE "wandb_run_id"
/* Copies it from one to the other, if only `from` has it. */
vl_status vl_checkpoint_carry_run_id(const char *from, const char *to, vl_error *err);

/* Deletes the oldest until `limit` are left, but neither `newest` nor `best`. */
vl_status vl_checkpoint_prune(const char *folder, int64_t limit, int64_t newest, int64_t best, vl_error *err);
