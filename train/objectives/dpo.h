/* The losses of a preference pair, from its answers' log-probabilities. */
#pragma once

#include "shared/options/groups/tuning.h"

#include <jansson.h>

enum { VL_CHOSEN_ANSWER, VL_REJECTED_ANSWER };
enum { VL_PAIR_LOSSES = 6 };

/* Each array has the chosen answer's, and then the rejected one's. */
typedef struct {
    double log_probs[2], reference[2]; /* summed over the labels */
    double labels[2];
} vl_pair_scores;

typedef struct {
    double weights[VL_PAIR_LOSSES]; /* in the order of --loss_type's choices */
    double cross_entropy;           /* the weight of the chosen answers', from all those losses */
    double beta, gamma;
    bool needs_reference;
} vl_pair_loss;

/* For the log. They add up over pairs and ranks, as an array of doubles. */
typedef struct {
    double pairs, rewards[2], wins, log_probs[2];
    double chosen_labels, cross_entropy, log_odds, log_odds_ratio;
} vl_pair_sums;

vl_status vl_pair_loss_read(const vl_tuning_options *tuning, vl_pair_loss *loss, vl_error *err);

/* Returns the pair's loss, and gives the weight of each answer's cross-entropy in its gradient. The loss's
 * own cross-entropy is one mean over the step's chosen labels, of which a pair has `mean_chosen_labels`. */
double vl_pair_weigh(const vl_pair_loss *loss, const vl_pair_scores *pair, double mean_chosen_labels,
                     double weights[2]);

double vl_pair_reward(const vl_pair_loss *loss, const vl_pair_scores *pair, int answer);
void vl_pair_tally(const vl_pair_loss *loss, const vl_pair_scores *pair, vl_pair_sums *sums);
void vl_pair_add_values(const vl_pair_loss *loss, const vl_pair_sums *sums, json_t *values);
