/* The `vltune-prep serve` child. It holds one end of a socket pair: it ends when this process's end closes,
 * and writes its error there in place of printing it. */
#pragma once

#include "shared/feed/setup.h"
#include "shared/options/settings.h"

#include <sys/types.h>

typedef struct {
    char address[64];
    bool ours;      /* else another rank of this node runs it */
    pid_t pid;      /* 0 unless it runs */
    int socket;     /* readable once it ends */
    cpu_set_t cpus; /* of all the ranks that it feeds; empty for the caller's own */
    vl_strings arguments;
    vl_buffer long_flags; /* each with its NUL */
} vl_child;

/* All ranks together. Settles the address and who starts the child, but starts nothing.
 */
void vl_child_plan(const vl_settings *settings, const vl_feed_setup *setup, vl_child *child);
vl_status vl_child_start(vl_child *child, vl_error *err);
/* Once its socket is readable: fills `err` with why it ended. True if a signal killed it. */
bool vl_child_reap(vl_child *child, vl_error *err);
void vl_child_close(vl_child *child);
