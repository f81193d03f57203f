/* Remote storage, through the rclone program, run without a shell. A remote is s3://bucket/path, with AWS's
 * usual environment variables and files, or NAME:path from rclone's own configuration, or a local folder. */
#pragma once

#include "shared/base/memory.h"

bool vl_is_s3_address(const char *path);
char *vl_remote_join(const char *remote, const char *name);

/* Adds the files under `remote` that match rclone's `pattern`, relative to it and sorted. An absent folder
 * has none. */
vl_status vl_remote_list(const char *remote, const char *pattern, vl_strings *names, vl_error *err);

/* Copies a folder's content, either way, leaving out what is there already and deleting nothing. `rules` are
 * rclone's filter rules, such as "- /runs/", and end with NULL. */
vl_status vl_remote_copy(const char *from, const char *to, const char *const *rules, vl_error *err);
vl_status vl_remote_copy_file(const char *from, const char *to, vl_error *err);
