/* The feed's thread: it deals the windows' slots to the hosts, takes their replies, and asks again elsewhere
 * for what a host has lost. All that it shares with the trainer's thread is under `lock`. */
#pragma once

#include "shared/feed/child.h"
#include "shared/feed/host.h"
#include "shared/feed/window.h"

#include <pthread.h>

typedef struct {
    const vl_service_options *options;
    void *context;
    vl_keys keys;
    bool has_keys, has_child;
    vl_child child;
    int restarts;
    pthread_t thread;
    int wake; /* an eventfd; -1 until the thread runs */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    vl_host *hosts;
    size_t host_count;
    VL_LIST(vl_window *) windows; /* the newest is last */
    uint64_t tickets;

    /* The first host to answer decides what the data is. These never change once `decided_by` is set. */
    const vl_host *decided_by;
    double decided_at;
    vl_summary summary;
    uint64_t data_id, media_id;

    vl_error failure; /* for good */
    bool closing;
} vl_puller;

/* Close it after a failure too. */
vl_status vl_puller_open(vl_puller *puller, const vl_settings *settings, const vl_feed_setup *setup,
                         vl_error *err);
void vl_puller_close(vl_puller *puller);

/* With the lock held. */
void vl_puller_wake(vl_puller *puller);
bool vl_puller_serves(const vl_puller *puller, const vl_host *host);  /* answers, with the right data */
bool vl_puller_refuses(const vl_puller *puller, const vl_host *host); /* for what its `fault` says */
