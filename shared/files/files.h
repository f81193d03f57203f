/* Files and folders. Every error names the path. Returned strings are the caller's. */
#pragma once

#include "shared/base/memory.h"

/* Fails with "PATH: cannot VERB: cause" from errno. A path that is absent or of the wrong kind gives
 * VL_BAD_DATA; every other cause gives VL_IO. */
vl_status vl_fail_errno(vl_error *err, const char *verb, const char *path);

char *vl_path_join(const char *folder, const char *name); /* an absolute `name` stands alone */
char *vl_path_expand_home(const char *path);              /* "~/a" and "~user/a", as a shell does */
char *vl_path_folder(const char *path);
const char *vl_path_name(const char *path); /* points into `path` */
char *vl_path_beside_program(const char *name);
const char *vl_environment(const char *name, const char *fallback); /* the fallback if it is unset or empty */
char *vl_user_cache_folder(const char *name); /* $XDG_CACHE_HOME/NAME, or ~/.cache/NAME */

bool vl_is_file(const char *path);
bool vl_is_folder(const char *path);
bool vl_folder_has(const char *folder, const char *file);
bool vl_is_same_path(const char *one, const char *other); /* both exist, and are one file or folder */

/* Replaces the buffer's content with the file's. A file over `max_bytes` is refused unread. */
vl_status vl_file_read(const char *path, size_t max_bytes, vl_buffer *out, vl_error *err);
/* The number after `label` at the start of a line, as in the files of /proc, or -1. */
int64_t vl_file_number(const char *path, const char *label);

/* Reads or writes all of `size` at `offset`; `path` is for the message. */
vl_status vl_read_at(int fd, const char *path, void *bytes, size_t size, int64_t offset, vl_error *err);
vl_status vl_write_at(int fd, const char *path, const void *bytes, size_t size, int64_t offset,
                      vl_error *err);

/* A hash of the size and of `window` bytes each at the start, the middle and the end. The two forms agree. */
uint64_t vl_sampled_hash(const void *bytes, size_t size, size_t window, uint64_t seed);
vl_status vl_file_sampled_hash(const char *path, size_t window, uint64_t *hash,
                               vl_error *err); /* seeded by `hash` */

/* A name beside `path` that no other thread, process or host picks. It ends in ".partial". */
char *vl_path_partial(const char *path);
/* Adds the paths of those in `folder` whose names start with `prefix`; none if it cannot be listed. */
void vl_folder_list_partial(const char *folder, const char *prefix, vl_strings *paths);
/* Renames a synced file or folder into place, and syncs the folder that holds it. */
vl_status vl_publish(const char *partial, const char *path, vl_error *err);
/* These three make the file appear whole and synced, or not at all. */
vl_status vl_file_write(const char *path, const void *bytes, size_t size, vl_error *err);
vl_status vl_file_write_in(const char *folder, const char *name, const void *bytes, size_t size,
                           vl_error *err);
vl_status vl_file_copy(const char *from, const char *to, vl_error *err);

vl_status vl_folder_make(const char *path, vl_error *err);                    /* with its parents */
vl_status vl_folder_list(const char *path, vl_strings *names, vl_error *err); /* sorted */
vl_status vl_folder_sync(const char *path, vl_error *err);
vl_status vl_free_bytes(const char *path, int64_t *bytes, vl_error *err);
vl_status vl_remove_tree(const char *path, vl_error *err); /* follows no link; absent is fine */
