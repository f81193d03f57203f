/* Runs the passes of one step, for training or for evaluation, and keeps what became of each sample. */
#pragma once

#include "train/session/session.h"

typedef struct {
    vl_pack_entry entry; /* its sample keeps only the record, the place, the fault and the target */
    vl_outcome *outcome; /* NULL for a sample with a fault */
    double weighed_loss; /* a weigher's, which leaves the entry no loss_weight and sets its loss_share */
} vl_sample_result;

static inline double vl_result_loss(const vl_sample_result *result)
{
    return result->entry.loss_weight * result->outcome->loss + result->weighed_loss;
}

/* What an entry adds to a step's sum of losses, and to the sum that divides it. */
typedef struct {
    double loss, share;
} vl_weighed;

typedef struct {
    vl_pass pass; /* without its own `weigh` */
    /* Optional: sets the labels' weights of each entry in turn, under the terms of vl_pass. */
    vl_weighed (*weigh)(void *context, const vl_pack_entry *entry, const vl_labels *labels);
    void *context;
} vl_pass_setup;

/* Of this rank. Start from {0}; it serves for step after step. */
typedef struct {
    VL_LIST(vl_sample_result) samples;
    VL_LIST(vl_outcome *) outcomes; /* an array for each pass */
    double tokens, media, flops, waited_seconds;
    /* A rank whose feed or model refuses a later pack runs empty ones, so that the others can finish. */
    vl_status status;
    vl_error err;
} vl_step_results;

/* Queues every pass. The outcomes are there after vl_model_collect(). Samples from the place `end` in the
 * epoch on are left out. If any rank gets no first pack, all fail and nothing is queued. */
vl_status vl_passes_run(vl_session *session, vl_packs *packs, vl_pass_setup how, int64_t end,
                        vl_step_results *results, vl_error *err);

/* The same in two halves, for a loss that must see the whole step first. The first takes the step's packs,
 * and moves their faulty samples to the results. The second adds the results of any packs, which stay the
 * caller's; ranks may have different numbers of them. */
vl_status vl_passes_take(vl_session *session, vl_packs *packs, int64_t end, vl_step_results *results,
                         vl_pack_list *taken, vl_error *err);
vl_status vl_passes_run_list(vl_session *session, const vl_pack_list *packs, vl_pass_setup how,
                             vl_step_results *results, vl_error *err);

void vl_step_results_clear(vl_step_results *results);
void vl_step_results_free(vl_step_results *results);

/* Adds the faults of all ranks' samples to `skipped`, each record once, or fails if the data's policy does
 * not allow that. All ranks call it together. */
vl_status vl_passes_admit_faults(vl_session *session, const vl_step_results *results, json_t *skipped,
                                 vl_error *err);
