/* Messages on standard error, and the clock they use. Safe from any thread. Control
 * characters other than newline and tab are printed as escapes, so users' text cannot drive a terminal. */
#pragma once

#include "shared/base/memory.h"

double vl_seconds(void); /* monotonic */
void vl_sleep_ms(int64_t ms);

void vl_log(const char *format, ...) VL_PRINTF(1);
void vl_warn(const char *format, ...) VL_PRINTF(1);
void vl_log_error(const vl_error *err);

/* On a terminal, a line that the next one replaces; in a log, a plain line. */
void vl_log_transient(const char *format, ...) VL_PRINTF(1);
bool vl_log_is_terminal(void);

/* Appends `text` with its control characters escaped as the log does. */
void vl_append_printable(vl_buffer *out, const char *text, size_t size);

/* Returned by value, for use inside a call: vl_log("%s left", vl_duration(seconds).text). */
typedef struct {
    char text[32];
} vl_phrase;

vl_phrase vl_duration(double seconds); /* "1h 05m" */
vl_phrase vl_size(double bytes);       /* "16.3 GiB" */

static inline const char *vl_plural(int64_t count)
{
    return count == 1 ? "" : "s";
}

/* The progress of long work, on standard error. Work that ends within a moment shows none. Safe from any
 * thread. */
typedef struct vl_progress vl_progress;

/* A total of 0 means unknown; a NULL unit, bytes. */
vl_progress *vl_progress_start(const char *what, const char *unit, int64_t total);
/* Both do nothing with NULL. */
void vl_progress_add(vl_progress *progress, int64_t done);
void vl_progress_finish(vl_progress *progress); /* frees it */
