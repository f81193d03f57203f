/* A thread in each rank that ends the process when another rank is lost. The others report to rank 0, which
 * names the lost rank to all of them; they watch rank 0 themselves. */
#pragma once

#include "train/ranks/link.h"
#include "train/ranks/ranks.h"

typedef struct vl_watch vl_watch;

typedef struct {
    bool unfinished;
    int64_t first_unreached; /* the earliest call whose collective the device has not come to; 0 if none */
} vl_device_progress;

/* Collectives that run on after their call has returned. The watch's threads call these. `check` may block,
 * and leaves `progress` as it is if it cannot tell. */
typedef struct {
    void *context;
    vl_status (*check)(void *context, vl_device_progress *progress, vl_error *err);
    void (*abort)(void *context);
} vl_watched_device;

vl_watch *vl_watch_start(const vl_launch *launch, const vl_link *links, double timeout_seconds);
void vl_watch_stop(vl_watch *watch); /* tells the others that this rank left by choice */

/* Around every call that all ranks make together. The call's number, from 1, shows who is behind. */
int64_t vl_watch_enter(vl_watch *watch);
void vl_watch_exit(vl_watch *watch);
void vl_watch_be_patient(vl_watch *watch, bool patient);

void vl_watch_device(vl_watch *watch, const vl_watched_device *device); /* copies it; NULL takes it away */

/* Waits for the end of the process. A rank's death explains most other faults, so `cause`, which says what
 * this rank saw, is reported only if no death shows within a moment. */
__attribute__((noreturn)) void vl_watch_give_up(vl_watch *watch, const char *cause);

vl_watch *vl_ranks_watch(const vl_ranks *ranks); /* NULL with one rank */
