/* The feed: packs from prep hosts, pulled ahead by a thread of its own under a byte budget. Without --prep it
 * starts a `vltune-prep serve` child, which ignores signals to the process group and ends with this process,
 * however that ends. One thread at a time calls these functions.
 *
 * A wait fails with VL_STOPPED about 2 s after `stop` is set, and with VL_IO when no host has served for
 * --prep_timeout. After either, the caller should save and exit. */
#pragma once

#include "shared/data/summary.h"
#include "shared/feed/setup.h"
#include "shared/model/config.h"

typedef struct vl_feed vl_feed;
typedef struct vl_packs vl_packs;

/* Starts the child or the connections, and returns at once, so that weights can load meanwhile. All ranks
 * call it together, and those of a node share one child. `settings` must outlive the feed. */
vl_status vl_feed_open(const vl_settings *settings, const vl_feed_setup *setup, vl_feed **out, vl_error *err);

/* All ranks together. Waits until a host has its index. A child's failure to start becomes `err`, and the
 * child does not print it. Data flags that were given beside --prep must match the host's. The feed owns the
 * summary. */
vl_status vl_feed_summary(vl_feed *feed, const vl_summary **out, vl_error *err);

/* The packs of one rank, in order: every pass of a step, then the next step. */
typedef struct {
    vl_address first;      /* pass 0 of the first step; the class weights are copied */
    int64_t epoch_samples; /* a step that would start here or later starts the next epoch instead */
    int64_t steps;
    const vl_model_config *config; /* that ids and media must fit; it must outlive the route, or be NULL */
    int64_t stride; /* the samples from one step's start to the next one's; 0 leaves none out */
} vl_route;

/* Begins to pull, after the summary has come. Several routes may be open, such as an evaluation in the middle
 * of training; the newest is served first, and the others keep what they have pulled. */
vl_packs *vl_feed_start(vl_feed *feed, const vl_route *route);

/* The route's next pack, which the caller frees; `address` may be NULL. The pack has been checked: it is
 * within the limits, and its ids, roles, targets and media agree with the summary and the model. A
 * record that failed when decoded is a sample with a `fault`, for the caller to skip or refuse. */
vl_status vl_packs_next(vl_packs *packs, vl_pack *pack, vl_address *address, vl_error *err);
void vl_packs_close(vl_packs *packs); /* at any point of the route, and before the feed; NULL is fine */

double vl_feed_waited_seconds(const vl_feed *feed); /* in vl_packs_next, so far */
void vl_feed_close(vl_feed *feed);                  /* NULL is fine */
