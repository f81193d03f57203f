/* The timelines of a data set's videos, so that a file is scanned once for all its clips and epochs. */
#pragma once

#include "prep/video/video.h"

typedef struct vl_timelines vl_timelines;

vl_timelines *vl_timelines_create(void);
void vl_timelines_destroy(vl_timelines *timelines); /* NULL is fine */

/* Fills a timeline that the caller frees. `key` stands for the file on any host. Safe from any thread: the
 * first to ask scans the file, and the others wait. */
vl_status vl_timelines_get(vl_timelines *timelines, uint64_t key, vl_source source, bool allow_http,
                           vl_timeline *timeline, vl_error *err);

/* For the stored index, while no other thread uses them. Reading returns false for damaged bytes. */
void vl_timelines_write(const vl_timelines *timelines, vl_buffer *out);
bool vl_timelines_read(vl_timelines *timelines, const char *bytes, size_t size);
