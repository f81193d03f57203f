#include "train/methods/advantages.h"

#include "shared/base/log.h"
#include "shared/files/json.h"
#include "shared/text/json_text.h"
#include "train/page/example.h"
#include "train/report/means.h"
#include "train/session/texts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* What all ranks learn of an answer. A column for each reward follows. */
enum { LENGTH, ENDED_LENGTH, LEARNED_LENGTH, IS_FLAT, REWARD, OWN_COLUMNS };

typedef struct {
    double count, mean, deviation, least, most;
} spread;

/* Of every `stride`th value that is not NaN. Equal values have exactly their own mean, and so no advantage.
 */
static spread spread_of(const double *values, size_t count, size_t stride)
{
    spread found = {0, NAN, NAN, NAN, NAN};
    double sum = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        double value = values[i * stride];
        if (isnan(value))
            continue;
        found.count++;
        sum += value;
        found.least = fmin(found.least, value);
        found.most = fmax(found.most, value);
    }
    found.mean = found.least == found.most ? found.least : sum / found.count;
    for (size_t i = 0; i < count; i++)
        squares += isnan(values[i * stride]) ? 0 : pow(values[i * stride] - found.mean, 2);
    found.deviation = found.count > 1 ? sqrt(squares / (found.count - 1)) : 0;
    return found;
}

/* Asking */

/* What rewards get of a prompt and the run. docs/preferences.md lists the keys. */
static json_t *describe_prompt(const vl_session *session, const vl_sample *sample, const vl_method_step *step)
{
    json_t *annotation = vl_sample_annotation(sample);
    json_t *line =
        json_pack("{s:o, s:I, s:o, s:I, s:I, s:f, s:b}", "place", vl_json_text(sample->place), "record",
                  (json_int_t)sample->record, "references", vl_references_of(session, sample, annotation),
                  "step", (json_int_t)step->step, "max_steps", (json_int_t)step->total_steps, "epoch",
                  step->epochs, "training", step->training);
    json_object_del(annotation, "sizes");
    json_object_update_missing(line, annotation);
    json_decref(annotation);
    return line;
}

static json_t *text_of(const vl_session *session, const vl_rolled_answer *answer)
{
    return vl_decode_text(session, answer->tokens, (size_t)(answer->count - answer->ended));
}

static json_t *describe_answer(const vl_session *session, json_t *prompt, const vl_rolled_answer *answer)
{
    json_t *ids = json_array();
    for (int32_t i = 0; i < answer->count; i++)
        json_array_append_new(ids, json_integer(answer->tokens[i]));
    vl_buffer plain = {0};
    vl_tokenizer_decode_text(session->tokenizer, answer->tokens, (size_t)answer->count, false, &plain);
    json_t *line = json_pack("{s:s%, s:o, s:o, s:s}", "completion", plain.data, plain.size, "text",
                             text_of(session, answer), "completion_ids", ids, "finish",
                             answer->ended ? "stop" : "length");
    json_object_update(line, prompt);
    vl_buffer_free(&plain);
    return line;
}

static vl_status ask(const vl_rollout *rollout, const vl_session *session, vl_rewards *rewards,
                     const vl_method_step *step, double *given, json_t *logged, vl_error *err)
{
    json_t *lines = json_array();
    for (size_t i = 0; i < rollout->count; i++) {
        json_t *prompt = describe_prompt(session, &rollout->items[i].entry->sample, step);
        for (int32_t copy = 0; copy < rollout->copies; copy++)
            json_array_append_new(lines, describe_answer(session, prompt, &rollout->items[i].answers[copy]));
        json_decref(prompt);
    }
    vl_status status = rollout->count ? vl_rewards_give(rewards, lines, given, logged, err) : VL_OK;
    json_decref(lines);
    return status;
}

/* The log */

static void set_value(json_t *values, const char *start, const char *name, const char *end, double value)
{
    char *key = vl_format("%s%s%s", start, name, end);
    json_object_set_new(values, key, vl_json_number(value));
    free(key);
}

static void add_values(const vl_rewards *rewards, const double *rows, size_t count, json_t *values)
{
    size_t width = OWN_COLUMNS + rewards->names.count;
    spread total = spread_of(rows + REWARD, count, width);
    set_value(values, "reward", "", "", total.mean);
    set_value(values, "reward_std", "", "", total.deviation);
    set_value(values, "frac_reward_zero_std", "", "", spread_of(rows + IS_FLAT, count, width).mean);
    for (size_t i = 0; i < rewards->names.count; i++) {
        spread one = spread_of(rows + OWN_COLUMNS + i, count, width);
        set_value(values, "rewards/", rewards->names.items[i], "/mean", one.mean);
        set_value(values, "rewards/", rewards->names.items[i], "/std", one.count > 0 ? one.deviation : NAN);
    }
    for (int column = LENGTH; column <= ENDED_LENGTH; column++) {
        spread lengths = spread_of(rows + column, count, width);
        const char *kind = column == LENGTH ? "" : "terminated_";
        set_value(values, "completions/mean_", kind, "length", fmax(lengths.mean, 0));
        set_value(values, "completions/min_", kind, "length", fmax(lengths.least, 0));
        set_value(values, "completions/max_", kind, "length", fmax(lengths.most, 0));
        if (column == ENDED_LENGTH)
            set_value(values, "completions/clipped_ratio", "", "", 1 - lengths.count / (double)count);
    }
}

void vl_rollout_name_values(const vl_rewards *rewards, json_t *values)
{
    double *row = vl_allocate(OWN_COLUMNS + rewards->names.count, sizeof *row);
    add_values(rewards, row, 0, values);
    free(row);
}

/* The mean over the ranks of each number that their rewards logged. */
static void add_logged(vl_ranks *ranks, const json_t *logged, json_t *values)
{
    char *mine = json_dumps(logged, 0);
    vl_buffer all = {0};
    vl_ranks_concatenate(ranks, &all, mine, strlen(mine) + 1);
    json_t *means = json_object();
    for (size_t at = 0; at < all.size; at += strlen(all.data + at) + 1) {
        json_t *theirs = json_loads(all.data + at, 0, NULL);
        vl_means_add(means, theirs, 1);
        json_decref(theirs);
    }
    vl_means_report(means, "", values);
    json_decref(means);
    vl_buffer_free(&all);
    free(mine);
}

static void add_example(const vl_session *session, const vl_rolled_prompt *prompt, int32_t copies,
                        json_t *examples)
{
    const vl_rolled_answer *best = prompt->answers, *worst = &prompt->answers[copies - 1];
    for (const vl_rolled_answer *answer = prompt->answers; answer < prompt->answers + copies; answer++) {
        best = answer->advantage > best->advantage ? answer : best;
        worst = answer->advantage < worst->advantage ? answer : worst;
    }
    json_t *annotation = vl_sample_annotation(&prompt->entry->sample);
    json_t *example = vl_example_of(session->config.family, &prompt->entry->sample, annotation);
    vl_example_add_answer(example, best->ended ? "Best" : "Best, cut short", text_of(session, best),
                          best->reward);
    vl_example_add_answer(example, worst->ended ? "Worst" : "Worst, cut short", text_of(session, worst),
                          worst->reward);
    json_array_append_new(examples, example);
    json_decref(annotation);
}

/* Advantages */

static void fill_row(double *row, vl_rolled_answer *answer, const vl_rewards *rewards, const double *given)
{
    answer->reward = NAN;
    for (size_t i = 0; i < rewards->names.count; i++)
        if (!isnan(row[OWN_COLUMNS + i] = given[i]))
            answer->reward = (isnan(answer->reward) ? 0 : answer->reward) + rewards->weights[i] * given[i];
    row[LENGTH] = answer->count;
    row[ENDED_LENGTH] = answer->ended ? (double)answer->count : NAN;
    row[LEARNED_LENGTH] = answer->masked ? 0 : answer->count;
    row[REWARD] = answer->reward;
}

static void weigh_answers(vl_rollout *rollout, vl_session *session, const vl_rewards *rewards,
                          const double *given, json_t *values)
{
    size_t columns = rewards->names.count, width = OWN_COLUMNS + columns, copies = (size_t)rollout->copies;
    vl_reward_scale scale = session->settings->tuning.rewards.scale_rewards;
    double *mine = vl_allocate(rollout->count * copies * width + 1, sizeof *mine);
    spread *groups = vl_allocate(rollout->count + 1, sizeof *groups);
    for (size_t i = 0; i < rollout->count; i++) {
        double *rows = mine + i * copies * width;
        for (size_t copy = 0; copy < copies; copy++)
            fill_row(rows + copy * width, &rollout->items[i].answers[copy], rewards,
                     given + (i * copies + copy) * columns);
        groups[i] = spread_of(rows + REWARD, copies, width);
        for (size_t copy = 0; copy < copies; copy++)
            rows[copy * width + IS_FLAT] = groups[i].deviation <= 1e-8;
        if (groups[i].count == 0)
            vl_warn("%s: no reward applies to any of its answers", rollout->items[i].entry->sample.place);
    }

    vl_buffer all = {0};
    vl_ranks_concatenate(session->ranks, &all, mine, rollout->count * copies * width * sizeof *mine);
    size_t count = all.size / (width * sizeof *mine);
    const double *rows = count ? (const double *)all.data : NULL;
    double deviation = 0;
    if (rows) {
        add_values(rewards, rows, count, values);
        rollout->mean_tokens = spread_of(rows + LEARNED_LENGTH, count, width).mean;
        deviation = spread_of(rows + REWARD, count, width).deviation;
    }
    for (size_t i = 0; i < rollout->count; i++) {
        double divisor =
            scale == VL_UNSCALED ? 1 : (scale == VL_SCALE_BY_BATCH ? deviation : groups[i].deviation) + 1e-4;
        for (vl_rolled_answer *answer = rollout->items[i].answers;
             answer < rollout->items[i].answers + copies; answer++)
            answer->advantage = isnan(answer->reward) ? 0 : (answer->reward - groups[i].mean) / divisor;
    }
    vl_buffer_free(&all);
    free(groups);
    free(mine);
}

vl_status vl_rollout_reward(vl_rollout *rollout, vl_session *session, vl_rewards *rewards,
                            const vl_method_step *step, vl_error *err)
{
    double *given =
        vl_allocate(rollout->count * (size_t)rollout->copies * rewards->names.count + 1, sizeof *given);
    json_t *logged = json_object();
    vl_status status =
        vl_session_agree(session, ask(rollout, session, rewards, step, given, logged, err), err);
    if (status == VL_OK) {
        weigh_answers(rollout, session, rewards, given, step->values);
        add_logged(session->ranks, logged, step->values);
        for (size_t i = 0; step->examples && i < VL_MIN(rollout->count, VL_STEP_EXAMPLES); i++)
            add_example(session, &rollout->items[i], rollout->copies, step->examples);
    }
    json_decref(logged);
    free(given);
    return status;
}
