/* Direct preference optimisation and its kin. */
#include "train/objectives/dpo.h"

#include "shared/files/json.h"
#include "shared/options/catalog.h"
#include "train/model/head.h"
#include "train/objectives/feedback.h"
#include "train/objectives/objective.h"

#include <math.h>
#include <stdlib.h>

#define LOSS_NAMES "sigmoid|ipo|bco_pair|simpo|orpo|sft"
enum { SIGMOID, IPO, BCO_PAIR, SIMPO, ORPO, SFT };

/* A loss, and its derivative by each answer's log-probability. */
typedef struct {
    double loss, slopes[2];
} term;

static double log_ratio(const vl_pair_scores *pair, int answer)
{
    return pair->log_probs[answer] - pair->reference[answer];
}

static double mean_log_prob(const vl_pair_scores *pair, int answer)
{
    return pair->log_probs[answer] / pair->labels[answer];
}

/* -log sigmoid(x), where x has these slopes. */
static term logistic(double x, double chosen_slope, double rejected_slope)
{
    double slope = -1 / (1 + exp(x));
    return (term){fmax(-x, 0) + log1p(exp(-fabs(x))), {slope * chosen_slope, slope * rejected_slope}};
}

static term sigmoid(const vl_pair_loss *loss, const vl_pair_scores *pair)
{
    return logistic(loss->beta * (log_ratio(pair, 0) - log_ratio(pair, 1)), loss->beta, -loss->beta);
}

static term ipo(const vl_pair_loss *loss, const vl_pair_scores *pair)
{
    double miss =
        log_ratio(pair, 0) / pair->labels[0] - log_ratio(pair, 1) / pair->labels[1] - 0.5 / loss->beta;
    return (term){miss * miss, {2 * miss / pair->labels[0], -2 * miss / pair->labels[1]}};
}

static term bco_pair(const vl_pair_loss *loss, const vl_pair_scores *pair)
{
    term chosen = logistic(loss->beta * log_ratio(pair, 0), loss->beta, 0);
    term rejected = logistic(-loss->beta * log_ratio(pair, 1), 0, -loss->beta);
    return (term){chosen.loss + rejected.loss, {chosen.slopes[0], rejected.slopes[1]}};
}

static term simpo(const vl_pair_loss *loss, const vl_pair_scores *pair)
{
    return logistic(loss->beta * (mean_log_prob(pair, 0) - mean_log_prob(pair, 1)) - loss->gamma,
                    loss->beta / pair->labels[0], -loss->beta / pair->labels[1]);
}

/* 1 - p, for an answer's mean token. Float32 can round that to 0, whose odds would be infinite. */
static double doubt(const vl_pair_scores *pair, int answer)
{
    return fmax(-expm1(mean_log_prob(pair, answer)), 1e-12);
}

static double log_odds(const vl_pair_scores *pair)
{
    return mean_log_prob(pair, 0) - mean_log_prob(pair, 1) - log(doubt(pair, 0) / doubt(pair, 1));
}

static term orpo(const vl_pair_loss *loss, const vl_pair_scores *pair)
{
    term odds = logistic(log_odds(pair), loss->beta / (doubt(pair, 0) * pair->labels[0]),
                         -loss->beta / (doubt(pair, 1) * pair->labels[1]));
    odds.loss *= loss->beta;
    return odds;
}

static term (*const terms[])(const vl_pair_loss *, const vl_pair_scores *) = {
    [SIGMOID] = sigmoid, [IPO] = ipo, [BCO_PAIR] = bco_pair, [SIMPO] = simpo, [ORPO] = orpo};

static double weight_of_each(double weight, double labels)
{
    return weight != 0 ? weight / labels : 0;
}

double vl_pair_weigh(const vl_pair_loss *loss, const vl_pair_scores *pair,
                     const double mean_labels[VL_PAIR_PARTS], double weights[VL_PAIR_PARTS])
{
    double chosen = mean_labels[VL_CHOSEN_ANSWER], whole = chosen + mean_labels[VL_SHARED_PROMPT];
    weights[VL_SHARED_PROMPT] = weight_of_each(loss->whole_cross_entropy, whole);
    weights[VL_CHOSEN_ANSWER] = weight_of_each(loss->cross_entropy, chosen) + weights[VL_SHARED_PROMPT];
    weights[VL_REJECTED_ANSWER] = 0;
    double sum = 0;
    for (int part = 0; part < VL_PAIR_PARTS; part++)
        sum -= weights[part] * pair->log_probs[part];
    for (size_t i = 0; i < VL_COUNT(terms); i++) {
        term one = loss->weights[i] != 0 ? terms[i](loss, pair) : (term){0};
        sum += loss->weights[i] * one.loss;
        for (int answer = 0; answer < 2; answer++)
            weights[answer] -= loss->weights[i] * one.slopes[answer];
    }
    return sum;
}

/* The log, whose numbers are per token where there is no reference, as in TRL */

double vl_pair_reward(const vl_pair_loss *loss, const vl_pair_scores *pair, int answer)
{
    return loss->beta * (loss->needs_reference ? log_ratio(pair, answer) : mean_log_prob(pair, answer));
}

void vl_pair_tally(const vl_pair_loss *loss, const vl_pair_scores *pair, vl_pair_sums *sums)
{
    sums->pairs++;
    for (int answer = 0; answer < 2; answer++) {
        sums->rewards[answer] += vl_pair_reward(loss, pair, answer);
        sums->log_probs[answer] +=
            loss->needs_reference ? pair->log_probs[answer] : mean_log_prob(pair, answer);
    }
    double margin = vl_pair_reward(loss, pair, 0) - vl_pair_reward(loss, pair, 1);
    sums->wins += isnan(margin) ? NAN : margin > 0;
    sums->labels += pair->labels[VL_CHOSEN_ANSWER] + pair->labels[VL_SHARED_PROMPT];
    sums->cross_entropy -= pair->log_probs[VL_CHOSEN_ANSWER] + pair->log_probs[VL_SHARED_PROMPT];
    sums->log_odds += log_odds(pair);
    sums->log_odds_ratio -= logistic(log_odds(pair), 0, 0).loss;
}

void vl_pair_add_values(const vl_pair_loss *loss, const vl_pair_sums *sums, json_t *values)
{
    const struct {
        const char *key;
        double sum;
        bool is_left_out;
    } means[] = {
        {"rewards/chosen", sums->rewards[0]},
        {"rewards/rejected", sums->rewards[1]},
        {"rewards/accuracies", sums->wins},
        {"rewards/margins", sums->rewards[0] - sums->rewards[1]},
        {"logps/chosen", sums->log_probs[0]},
        {"logps/rejected", sums->log_probs[1]},
        {"log_odds_chosen", sums->log_odds, loss->weights[ORPO] == 0},
        {"log_odds_ratio", sums->log_odds_ratio, loss->weights[ORPO] == 0},
    };
    for (size_t i = 0; i < VL_COUNT(means); i++)
        if (!means[i].is_left_out)
            json_object_set_new(values, means[i].key, vl_json_number(means[i].sum / sums->pairs));
    json_object_set_new(values, "nll_loss", vl_json_number(sums->cross_entropy / sums->labels));
}

/* The options */

vl_status vl_pair_loss_read(const vl_tuning_options *tuning, vl_pair_loss *loss, vl_error *err)
{
    const vl_preference_options *options = &tuning->preferences;
    const vl_strings *names = &tuning->loss_names;
    *loss = (vl_pair_loss){.beta = tuning->feedback.beta, .gamma = options->simpo_gamma};
    double *given = vl_allocate(names->count, sizeof *given), *weights = loss->weights;
    vl_status status = vl_weights_read(&options->loss_weights, "--loss_weights", names->count, given, err);
    for (size_t i = 0; i < names->count; i++)
        weights[vl_alternative_index(LOSS_NAMES, names->items[i])] += given[i];
    free(given);
    loss->whole_cross_entropy = options->orpo_on_prompt ? weights[ORPO] : 0;
    loss->cross_entropy =
        weights[SFT] + (options->orpo_on_prompt ? 0 : weights[ORPO]) + options->cpo_alpha * weights[SIMPO];
    loss->needs_reference = weights[SIGMOID] != 0 || weights[IPO] != 0 || weights[BCO_PAIR] != 0 ||
                            (weights[SIMPO] == 0 && weights[ORPO] == 0);
    return status;
}

static vl_status settle(vl_settings *settings, vl_error *err)
{
    vl_pair_loss loss;
    VL_TRY(vl_feedback_settle(settings, (vl_feedback_options){.beta = 0.1, .disable_dropout = true}, err));
    VL_TRY(vl_pair_loss_read(&settings->tuning, &loss, err));
    if (loss.beta == 0)
        return vl_fail(err, VL_USAGE, "--beta 0 would learn nothing from a pair");
    if (loss.weights[SIMPO] == 0 &&
        (VL_GIVEN(settings, tuning.preferences.simpo_gamma) || settings->tuning.preferences.cpo_alpha > 0))
        return vl_fail(err, VL_USAGE, "--simpo_gamma and --cpo_alpha need --loss_type simpo");
    if (loss.weights[ORPO] == 0 && settings->tuning.preferences.orpo_on_prompt)
        return vl_fail(err, VL_USAGE, "--orpo_on_prompt needs --loss_type orpo");
    return VL_OK;
}

/* The feed does not count the prompts' labels, so with those a pack needs room for one at each token. */
static void plan_groups(const vl_settings *settings, const vl_summary *summary, vl_plan_request *request)
{
    (void)summary;
    request->answers = 2;
    if (settings->tuning.preferences.orpo_on_prompt)
        request->largest.labels = request->largest.tokens;
}

const vl_objective vl_dpo_objective = {
    .name = "dpo",
    .head = &vl_language_head,
    .losses = LOSS_NAMES,
    .sums_losses = true,
    .adopt = vl_adopt_language_model,
    .options = {&vl_feedback_group, &vl_preference_group},
    .settle = settle,
    .plan_groups = plan_groups,
};
