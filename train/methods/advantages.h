/* From a rollout's answers to their rewards and advantages, and what the log says of them. */
#pragma once

#include "train/methods/method.h"
#include "train/methods/rollout.h"
#include "train/rewards/rewards.h"

/* Sets each answer's reward and advantage, and the rollout's mean length. Adds to the step's values and
 * examples. All ranks call it together. */
vl_status vl_rollout_reward(vl_rollout *rollout, vl_session *session, vl_rewards *rewards,
                            const vl_method_step *step, vl_error *err);
void vl_rollout_name_values(const vl_rewards *rewards, json_t *values);
