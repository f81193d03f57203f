/* The file that keeps an index between runs: a series of checksummed parts. It only saves time, so no
 * trouble with it is an error: a file that cannot be read is built again, and one that cannot be written
 * costs a warning. */
#pragma once

#include "shared/base/memory.h"

#include <stdio.h>

/* Of the file's layout. */
enum { VL_INDEX_FILE_VERSION = 1 };

typedef enum {
    VL_PART_STAMPS,
    VL_PART_TIMELINES,
    VL_PART_LOCATIONS,
    VL_PART_PIXEL_BYTES,
    VL_PART_INDEX,
    VL_PART_MEDIA_HASHES /* last, where the first release does not look */
} vl_index_file_part;

typedef struct {
    char *path, *partial;
    int lock;
    vl_error folder_failure; /* why the folder could not be made, if so */
    FILE *file;              /* being read or written, or NULL */
} vl_index_file;

/* `folder` is NULL for the user's cache folder. */
void vl_index_file_open(vl_index_file *store, const char *folder, uint64_t key);
void vl_index_file_close(vl_index_file *store); /* drops what was not published, and the lock */

/* Reading: the next part replaces the buffer's content. Both return false at the end, or at any damage. */
bool vl_index_file_begin_reading(vl_index_file *store);
bool vl_index_file_read(vl_index_file *store, vl_index_file_part *part, vl_buffer *bytes);

/* Waits until no other process, on any host that shares the folder's locks, builds this index. */
void vl_index_file_lock(vl_index_file *store);
void vl_index_file_begin_writing(vl_index_file *store);
void vl_index_file_write(vl_index_file *store, vl_index_file_part part, const void *bytes, size_t size);
void vl_index_file_publish(vl_index_file *store);
