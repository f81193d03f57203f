/* A method turns the feed's samples into a step's passes: as they come, as pairs beside a reference, or as
 * prompts to answer and reward. The training loop and evaluation both go through it. All ranks make every
 * call together. */
#pragma once

#include "train/session/passes.h"

enum { VL_STEP_EXAMPLES = 8 };

/* What a training run gives its method, while the store still holds the starting weights. */
typedef struct {
    const char *folder; /* the run's */
    uint64_t identity;  /* of those weights, of what they compute, and of the data */
    const json_t *kept; /* by vl_method_keep() for the checkpoint that the run resumes, or NULL */
} vl_method_start;

typedef struct {
    vl_packs *packs;
    int64_t end; /* samples from this place in the epoch on are left out */
    bool training;
    uint64_t key;
    int64_t step, total_steps; /* of the run; the first counts those that are done */
    double epochs;
    vl_step_results *results; /* as from vl_passes_run() */
    json_t *values;           /* gets the numbers to log beside the loss, over all ranks */
    json_t *examples;         /* optional: gets some of this rank's, as train/page/example.h makes them */
} vl_method_step;

typedef struct vl_method_kind vl_method_kind;

/* A kind may keep more, in a struct that begins with this one. */
typedef struct {
    const vl_method_kind *kind;
    vl_session *session;
    /* In training, the feed's batch is micro_batch * accumulation samples for each rank, and serves `updates`
     * steps. */
    int64_t micro_batch, accumulation, updates;
    double rollout_seconds; /* of the last step, before its passes */
} vl_method;

/* Only `size` and `run` are required. */
struct vl_method_kind {
    size_t size;
    vl_status (*open)(vl_method *method, vl_error *err); /* each rank alone; the weights are not loaded yet */
    vl_status (*start)(vl_method *method, const vl_method_start *start, vl_error *err);
    vl_status (*run)(vl_method *method, const vl_method_step *step, vl_error *err);
    void (*name_values)(const vl_method *method, json_t *values); /* adds their keys; one rank may call it */
    json_t *(*keep)(vl_method *method);
    void (*close)(vl_method *method);
};

extern const vl_method_kind vl_pair_method, vl_reward_method;
/* Whether each training pass over pairs also runs with the adapters off. */
bool vl_pairs_rerun_for_reference(const vl_session *session);

/* For the session's task. Refuses what it cannot do with this model. Close it after a failure too. */
vl_status vl_method_open(vl_session *session, vl_method **out, vl_error *err);
void vl_method_close(vl_method *method); /* NULL is fine */

vl_status vl_method_begin(vl_method *method, const vl_method_start *start, vl_error *err);
/* What a checkpoint between two steps of one batch must hold, or NULL. */
json_t *vl_method_keep(vl_method *method, int64_t step);
