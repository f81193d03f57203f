/* A run's rewards: built-in scores, Python functions in one child, and a command. Each rank has its own. */
#pragma once

#include "shared/options/groups/feedback.h"
#include "train/rewards/judge.h"

/* Owns all but the options. Start from {0}. */
typedef struct {
    const vl_reward_options *options;
    vl_strings names; /* for the log: those of --reward_funcs, and then the command's */
    double *weights;
    vl_judge *python, *command;
    bool has_lacked_reference; /* which is said once */
} vl_rewards;

/* Fails if a function cannot be imported. Close the rewards after a failure too. */
vl_status vl_rewards_open(const vl_reward_options *options, const atomic_bool *stop, vl_rewards *rewards,
                          vl_error *err);
void vl_rewards_close(vl_rewards *rewards);

/* `answers` is an array of the objects that a command reads. `values` gets a row for each, with a column for
 * each name: finite, or NaN where the reward does not apply. `logged` gets the means of the numbers that the
 * rewards want in the log. */
vl_status vl_rewards_give(vl_rewards *rewards, json_t *answers, double *values, json_t *logged,
                          vl_error *err);
