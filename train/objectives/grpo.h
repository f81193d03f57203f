/* The loss of a generated answer, from its advantage over the others to the same prompt. */
#pragma once

#include "shared/options/settings.h"

/* How the batch options divide into rollouts and steps. */
typedef struct {
    int64_t prompts; /* of a rollout, for each rank */
    int64_t parts;   /* the steps that go through a rollout once */
} vl_rollout_shape;

vl_status vl_rollout_shape_read(const vl_settings *settings, int ranks, vl_rollout_shape *shape,
                                vl_error *err);

/* Each array has a value for each token. */
typedef struct {
    int32_t tokens; /* 0 for an answer that is masked */
    double advantage;
    const float *log_probs, *sampled; /* now, and under the weights that drew the answer */
    const float *reference;           /* NULL without a reference term */
    float *weights;                   /* gets those of the tokens' cross-entropies in the gradient */
} vl_policy_answer;

/* For the log. Start from {0}. */
typedef struct {
    struct {
        double tokens, surprise, divergence, ratios, clipped_low, clipped_high;
    } sums;
    struct {
        double unclipped_low, clipped_high; /* shares of one answer */
    } most;
} vl_policy_tally;

/* A step's loss is the sum of the first over the sum of the second. `mean_tokens` is over the rollout's
 * answers, in which a masked one has none. */
double vl_policy_weigh(const vl_settings *settings, const vl_policy_answer *answer, vl_policy_tally *tally);
double vl_policy_share(const vl_settings *settings, double mean_tokens);

void vl_policy_add_values(const vl_settings *settings, const vl_policy_tally *tally, json_t *values);
