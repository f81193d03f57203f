/* The losses of a preference pair, from its answers' log-probabilities. */
#pragma once

#include "shared/options/groups/tuning.h"

#include <jansson.h>

/* The prompt has labels only with --orpo_on_prompt. */
enum { VL_CHOSEN_ANSWER, VL_REJECTED_ANSWER, VL_SHARED_PROMPT, VL_PAIR_PARTS };
enum { VL_PAIR_LOSSES = 6 };

typedef struct {
    double log_probs[VL_PAIR_PARTS], reference[VL_PAIR_PARTS]; /* summed over the labels */
    double labels[VL_PAIR_PARTS];
} vl_pair_scores;

typedef struct {
    double weights[VL_PAIR_LOSSES]; /* in the order of --loss_type's choices */
    /* Of all those losses: the weights of the chosen answers' cross-entropy, alone and with the prompts. */
    double cross_entropy, whole_cross_entropy;
    double beta, gamma;
    bool needs_reference;
} vl_pair_loss;

/* For the log. They add up over pairs and ranks, as an array of doubles. */
typedef struct {
    double pairs, rewards[2], wins, log_probs[2];
    double labels, cross_entropy, log_odds, log_odds_ratio;
} vl_pair_sums;

vl_status vl_pair_loss_read(const vl_tuning_options *tuning, vl_pair_loss *loss, vl_error *err);

/* Returns the pair's loss, and gives the weight of each part's cross-entropy in its gradient. The loss's own
 * cross-entropies are each one mean over the step's labels, of which a pair's parts have `mean_labels`. */
double vl_pair_weigh(const vl_pair_loss *loss, const vl_pair_scores *pair,
                     const double mean_labels[VL_PAIR_PARTS], double weights[VL_PAIR_PARTS]);

double vl_pair_reward(const vl_pair_loss *loss, const vl_pair_scores *pair, int answer);
void vl_pair_tally(const vl_pair_loss *loss, const vl_pair_scores *pair, vl_pair_sums *sums);
void vl_pair_add_values(const vl_pair_loss *loss, const vl_pair_sums *sums, json_t *values);
