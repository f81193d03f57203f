/* The progress of long work, on standard error. Work that ends within a moment shows none. Safe from any
 * thread. */
#pragma once

#include <stdint.h>

typedef struct vl_progress vl_progress;

/* A total of 0 means unknown; a NULL unit, bytes. */
vl_progress *vl_progress_start(const char *what, const char *unit, int64_t total);
/* Both do nothing with NULL. */
void vl_progress_add(vl_progress *progress, int64_t done);
void vl_progress_finish(vl_progress *progress); /* frees it */
