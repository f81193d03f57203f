/* A rollout: this rank's prompts of one batch, and the answers that the model gave them. */
#pragma once

#include "train/session/session.h"

typedef struct {
    int32_t count;            /* of tokens, the end token included */
    bool ended;               /* by that token, and not by the limit */
    bool masked;              /* nothing is learned from its tokens */
    bool seen;                /* a pass has filled `sampled` */
    double reward, advantage; /* the reward is NaN if none applies */
    int32_t *tokens;
    float *sampled; /* each token's log-probability under the weights that drew it */
} vl_rolled_answer;

typedef struct {
    const vl_pack_entry *entry;
    vl_rolled_answer *answers; /* `copies` of them */
} vl_rolled_prompt;

/* Owns all that it points to. Start from {0}, and fill `packs` and `copies`. */
typedef struct {
    vl_pack_list packs;
    int32_t copies;
    vl_rolled_prompt *items; /* in the epoch's order */
    size_t count, capacity;
    double mean_tokens; /* over the answers of all ranks, of which a masked one has none */
} vl_rollout;

/* Answers every prompt, on this rank alone. A signal gives VL_STOPPED. */
vl_status vl_rollout_generate(vl_rollout *rollout, vl_session *session, uint64_t key, double *prompt_seconds,
                              vl_error *err);
void vl_rollout_free(vl_rollout *rollout); /* and zeroes it */

/* The answers of all ranks, for a checkpoint. All call it together. */
json_t *vl_rollout_keep(const vl_rollout *rollout, vl_ranks *ranks);
/* In place of generating: gives each prompt the answers that were kept for it, if any were. False, with
 * nothing done, if `kept` is not of a rollout with so many copies of at most `most_tokens`. */
bool vl_rollout_restore(vl_rollout *rollout, const json_t *kept, int32_t most_tokens);

/* Packs of groups, which borrow the rollout's media. */
typedef struct {
    vl_pack_list packs;
    VL_LIST(vl_rolled_answer *) answers; /* in the packs' order */
    vl_pack_limits used;                 /* in the last pack */
} vl_group_packs;

/* Adds a prompt with its answers: as one group, unless even an empty pack has no room for them all. */
void vl_group_packs_add(vl_group_packs *groups, const vl_session *session, const vl_rolled_prompt *prompt,
                        int32_t copies);
void vl_group_packs_free(vl_group_packs *groups);
