/* Group relative policy optimisation. */
#include "train/objectives/grpo.h"

#include "shared/files/json.h"
#include "shared/options/catalog.h"
#include "train/model/head.h"
#include "train/objectives/feedback.h"
#include "train/objectives/objective.h"

#include <inttypes.h>
#include <math.h>

/* They differ in the mean: over the step's tokens, within each answer first, or as if all were the longest.
 */
#define LOSS_NAMES "dapo|grpo|dr_grpo"
enum { DAPO, GRPO, DR_GRPO };

enum { EVALUATED_PROMPTS = 64 }; /* at once, for the KV cache's size */

static int loss_of(const vl_settings *settings)
{
    return vl_alternative_index(LOSS_NAMES, settings->tuning.loss_names.items[0]);
}

static double mean_log_ratio(const vl_policy_answer *answer)
{
    double sum = 0;
    for (int32_t i = 0; i < answer->tokens; i++)
        sum += (double)answer->log_probs[i] - answer->sampled[i];
    return sum / VL_MAX(answer->tokens, 1);
}

/* An estimate of the KL divergence from the reference at one token, and its derivative. */
static double divergence(const vl_reward_options *options, const vl_policy_answer *answer, int32_t i,
                         double *slope)
{
    double gap = (double)answer->reference[i] - answer->log_probs[i];
    double ratio =
        options->use_bias_correction_kl ? exp((double)answer->log_probs[i] - answer->sampled[i]) : 1;
    *slope = options->use_bias_correction_kl ? -gap * ratio : -expm1(gap);
    return (expm1(gap) - gap) * ratio;
}

double vl_policy_weigh(const vl_settings *settings, const vl_policy_answer *answer, vl_policy_tally *tally)
{
    const vl_reward_options *options = &settings->tuning.rewards;
    bool by_sequence = options->importance_sampling_level == VL_SEQUENCE_RATIOS;
    double lowest = 1 - options->epsilon, highest = 1 + options->epsilon_high,
           beta = settings->tuning.feedback.beta;
    double tokens = answer->tokens, scale = loss_of(settings) == GRPO && tokens > 0 ? 1 / tokens : 1;
    double whole = mean_log_ratio(answer), loss = 0, low = 0, high = 0;
    for (int32_t i = 0; i < answer->tokens; i++) {
        double ratio = exp(by_sequence ? whole : (double)answer->log_probs[i] - answer->sampled[i]);
        bool is_low = ratio < lowest && answer->advantage < 0;
        bool is_high = ratio > highest && answer->advantage > 0;
        double slope = 0, distance = answer->reference ? divergence(options, answer, i, &slope) : 0;
        loss += beta * distance - answer->advantage * (is_low ? lowest : is_high ? highest : ratio);
        answer->weights[i] =
            (float)(scale * ((is_low || is_high ? 0 : answer->advantage * ratio) - beta * slope));
        low += is_low;
        high += is_high;
        tally->sums.divergence += distance;
        tally->sums.surprise -= answer->log_probs[i];
    }
    tally->sums.tokens += tokens;
    tally->sums.ratios += by_sequence ? 1 : tokens;
    tally->sums.clipped_low += by_sequence ? low > 0 : low;
    tally->sums.clipped_high += by_sequence ? high > 0 : high;
    tally->most.unclipped_low = fmax(tally->most.unclipped_low, 1 - low / tokens); /* which passes over NaN */
    tally->most.clipped_high = fmax(tally->most.clipped_high, high / tokens);
    return scale * loss;
}

double vl_policy_share(const vl_settings *settings, double mean_tokens)
{
    int loss = loss_of(settings);
    return loss == DR_GRPO                   ? (double)settings->command.max_new_tokens
           : loss == DAPO && mean_tokens > 0 ? mean_tokens
                                             : 1;
}

void vl_policy_add_values(const vl_settings *settings, const vl_policy_tally *tally, json_t *values)
{
    double ratios = fmax(tally->sums.ratios, 1), tokens = tally->sums.tokens;
    double low = tally->sums.clipped_low / ratios, high = tally->sums.clipped_high / ratios;
    if (settings->tuning.feedback.beta > 0)
        json_object_set_new(values, "kl", vl_json_number(tally->sums.divergence / fmax(tokens, 1)));
    json_object_set_new(values, "entropy", vl_json_number(tally->sums.surprise / tokens));
    json_object_set_new(values, "clip_ratio/low_mean", vl_json_number(low));
    json_object_set_new(values, "clip_ratio/low_min",
                        vl_json_number(tokens > 0 ? 1 - tally->most.unclipped_low : 0));
    json_object_set_new(values, "clip_ratio/high_mean", vl_json_number(high));
    json_object_set_new(values, "clip_ratio/high_max", vl_json_number(tally->most.clipped_high));
    json_object_set_new(values, "clip_ratio/region_mean", vl_json_number(low + high));
}

/* The options */

vl_status vl_rollout_shape_read(const vl_settings *settings, int ranks, vl_rollout_shape *shape,
                                vl_error *err)
{
    const vl_reward_options *options = &settings->tuning.rewards;
    int64_t micro_batch = settings->training.per_device_train_batch_size, copies = options->num_generations;
    int64_t in_step = micro_batch * settings->training.gradient_accumulation_steps * ranks;
    int64_t answers = options->generation_batch_size  ? options->generation_batch_size
                      : options->steps_per_generation ? options->steps_per_generation * micro_batch * ranks
                                                      : in_step;
    *shape = (vl_rollout_shape){VL_MAX(answers / (copies * ranks), 1), VL_MAX(answers / in_step, 1)};
    if (options->steps_per_generation && answers != options->steps_per_generation * micro_batch * ranks)
        return vl_contradiction("--steps_per_generation", "--generation_batch_size", err);
    if (answers % in_step)
        return vl_fail(err, VL_USAGE,
                       "--steps_per_generation or --generation_batch_size asks for %" PRId64
                       " answers at once, which is no multiple of a step's %" PRId64,
                       answers, in_step);
    if (in_step % copies || answers % (copies * ranks))
        return vl_fail(err, VL_USAGE,
                       "the batch counts answers, and a prompt's stay on one rank; so make "
                       "--per_device_train_batch_size "
                       "times --gradient_accumulation_steps, which is %" PRId64
                       ", a multiple of --num_generations %" PRId64,
                       in_step / ranks, copies);
    return VL_OK;
}

static vl_status settle(vl_settings *settings, vl_error *err)
{
    vl_reward_options *options = &settings->tuning.rewards;
    if (!VL_GIVEN(settings, command.top_k))
        settings->command.top_k = 0;
    if (!VL_GIVEN(settings, tuning.rewards.epsilon_high))
        options->epsilon_high = options->epsilon;
    if (!options->num_generations_eval)
        options->num_generations_eval = options->num_generations;
    if (options->scale_rewards >= VL_SCALE_TRUE)
        options->scale_rewards = options->scale_rewards == VL_SCALE_TRUE ? VL_SCALE_BY_GROUP : VL_UNSCALED;
    return vl_feedback_settle(settings, (vl_feedback_options){0}, err);
}

/* A group that is too long for one pack is cut into several, so the least is a prompt with one answer. */
static void plan_groups(const vl_settings *settings, const vl_summary *summary, vl_plan_request *request)
{
    vl_rollout_shape shape;
    vl_rollout_shape_read(settings, request->ranks, &shape, &(vl_error){0}); /* refused where it trains */
    int32_t tokens = request->new_tokens = (int32_t)settings->command.max_new_tokens;
    request->answers = request->copies = (int32_t)settings->tuning.rewards.num_generations;
    bool evaluates = summary && (summary->splits[VL_EVAL_SPLIT].samples || !request->optimizer);
    request->prompts = VL_MAX(shape.prompts, evaluates ? VL_MIN(request->prompts, EVALUATED_PROMPTS) : 0);
    request->largest.labels = request->typical.labels = tokens;
    request->largest.tokens += tokens;
    request->typical.tokens += tokens;
    request->mean_tokens += tokens;
}

const vl_objective vl_grpo_objective = {
    .name = "grpo",
    .head = &vl_language_head,
    .losses = LOSS_NAMES,
    .adopt = vl_adopt_language_model,
    .options = {&vl_feedback_group, &vl_reward_group},
    .settle = settle,
    .plan_groups = plan_groups,
};
