#include "train/rewards/rewards.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "shared/text/json_text.h"
#include "train/objectives/feedback.h"
#include "train/report/means.h"
#include "train/scores/score.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static vl_status naming(const char *flag, vl_status status, vl_error *err)
{
    return status == VL_OK || status == VL_STOPPED ? status : vl_error_locate(err, "%s", flag);
}

static vl_status refuse_function(const char *name, vl_error *err)
{
    vl_error_set(err, VL_USAGE, "--reward_funcs: '%s' is no score; name a function as FILE.py:NAME", name);
    vl_strings scores = {0};
    for (size_t i = 0; i < VL_SCORES; i++)
        vl_strings_add(&scores, vl_scores[i]->name);
    char *list = vl_strings_join(&scores, ", ");
    vl_error_advise(err, "the scores are %s", list);
    free(list);
    vl_strings_free(&scores);
    return VL_USAGE;
}

/* A function goes by its last word, unless an earlier one has that. */
static vl_status name_rewards(vl_rewards *rewards, vl_error *err)
{
    const vl_strings *functions = &rewards->options->reward_funcs;
    for (size_t i = 0; i < functions->count; i++) {
        const char *whole = functions->items[i], *name = whole + strlen(whole);
        while (name > whole && !strchr(":.", name[-1]))
            name--;
        if ((name == whole && !vl_score_find(name)) || vl_ends_with(whole, ".py"))
            return refuse_function(whole, err);
        vl_strings_add(&rewards->names, vl_strings_find(&rewards->names, name) < 0 ? name : whole);
    }
    if (rewards->options->reward_command)
        vl_strings_add(&rewards->names, "command");
    return VL_OK;
}

/* The child prints one line when it has imported the functions. */
static vl_status start_python(vl_rewards *rewards, const atomic_bool *stop, vl_error *err)
{
    const vl_reward_options *options = rewards->options;
    char *script = vl_path_beside_program("vltune-reward");
    char **words = vl_allocate(options->reward_funcs.count + 3, sizeof *words);
    size_t count = 0;
    words[count++] = options->reward_python;
    words[count++] = script;
    for (size_t i = 0; i < options->reward_funcs.count; i++)
        if (!vl_score_find(options->reward_funcs.items[i]))
            words[count++] = options->reward_funcs.items[i];
    vl_status status =
        count > 2 ? vl_judge_start(words, options->reward_timeout, stop, &rewards->python, err) : VL_OK;
    json_t *replies = json_array();
    if (status != VL_OK)
        vl_error_advise(err, "--reward_python names the interpreter");
    else if (rewards->python)
        status = vl_judge_ask(rewards->python, &(vl_buffer){0}, 1, replies, err);
    json_decref(replies);
    free(words);
    free(script);
    return status;
}

vl_status vl_rewards_open(const vl_reward_options *options, const atomic_bool *stop, vl_rewards *rewards,
                          vl_error *err)
{
    rewards->options = options;
    if (!vl_has_rewards(options))
        return vl_fail(err, VL_USAGE, "this task needs a reward; give --reward_funcs or --reward_command");
    VL_TRY(name_rewards(rewards, err));
    rewards->weights = vl_allocate(rewards->names.count, sizeof *rewards->weights);
    VL_TRY(vl_weights_read(&options->reward_weights, "--reward_weights", rewards->names.count,
                           rewards->weights, err));
    VL_TRY(naming("--reward_funcs", start_python(rewards, stop, err), err));
    if (!options->reward_command)
        return VL_OK;
    char *words[] = {"/bin/sh", "-c", options->reward_command, NULL};
    return naming("--reward_command",
                  vl_judge_start(words, options->reward_timeout, stop, &rewards->command, err), err);
}

void vl_rewards_close(vl_rewards *rewards)
{
    vl_judge_end(rewards->python);
    vl_judge_end(rewards->command);
    vl_strings_free(&rewards->names);
    free(rewards->weights);
}

static const char *place_of(const json_t *answer)
{
    return json_string_value(json_object_get(answer, "place"));
}

static vl_status read_value(json_t *value, json_t *reply, const json_t *answer, double *out, vl_error *err)
{
    *out = json_is_null(value) ? NAN : json_is_true(value) ? 1 : json_number_value(value);
    if (json_is_null(value) || json_is_boolean(value) || (json_is_number(value) && fabs(*out) <= FLT_MAX))
        return VL_OK;
    vl_buffer text = {0};
    vl_json_append(&text, reply);
    vl_error_set(err, VL_FAILED,
                 "it gave %.200s for an answer to %s; a reward is a number within float32's range, or null "
                 "where none applies",
                 text.data, place_of(answer));
    vl_buffer_free(&text);
    return VL_FAILED;
}

static vl_status ask(vl_judge *judge, json_t *answers, json_t *replies, json_t *means, vl_error *err)
{
    if (!judge)
        return VL_OK;
    vl_buffer lines = {0};
    size_t count = json_array_size(answers);
    for (size_t i = 0; i < count; i++) {
        json_object_set_new(json_array_get(answers, i), "remaining",
                            json_integer((json_int_t)(count - 1 - i)));
        char *line = json_dumps(json_array_get(answers, i), JSON_COMPACT | JSON_ENSURE_ASCII);
        vl_buffer_printf(&lines, "%s\n", line);
        free(line);
    }
    vl_status status = vl_judge_ask(judge, &lines, count, replies, err);
    for (size_t i = 0; i < json_array_size(replies); i++)
        vl_means_add(means, json_object_get(json_array_get(replies, i), "metrics"), 1);
    vl_buffer_free(&lines);
    return status;
}

/* An error rate counts down from 1, so that more is better for every score. */
static double score_of(vl_rewards *rewards, const vl_score *score, const json_t *answer)
{
    double value = vl_grade_value(
        vl_score_answer(score, json_object_get(answer, "text"), json_object_get(answer, "references")));
    if (isnan(value) && !rewards->has_lacked_reference) {
        rewards->has_lacked_reference = true;
        vl_warn("%s: the reward %s finds no \"answer\"%s%s, and is left out for such records; "
                "--columns '{\"solution\": \"answer\"}' would rename a field",
                place_of(answer), score->name, score->needs ? " with " : "",
                score->needs ? score->needs : "");
    }
    return score->is_error ? 1 - value : value;
}

static vl_status fill_row(vl_rewards *rewards, const json_t *answer, json_t *from_python,
                          json_t *from_command, double *row, vl_error *err)
{
    const vl_strings *functions = &rewards->options->reward_funcs;
    if (!rewards->python && !rewards->command && !json_array_size(json_object_get(answer, "references")))
        return vl_fail(
            err, VL_FAILED,
            "%s: the record has no answer for --reward_funcs to compare with; --columns '{\"solution\": "
            "\"answer\"}' would rename a field",
            place_of(answer));
    for (size_t i = 0, called = 0; i < functions->count; i++) {
        const vl_score *score = vl_score_find(functions->items[i]);
        if (score)
            row[i] = score_of(rewards, score, answer);
        else
            VL_TRY(naming(functions->items[i],
                          read_value(json_array_get(json_object_get(from_python, "rewards"), called++),
                                     from_python, answer, &row[i], err),
                          err));
    }
    if (!from_command)
        return VL_OK;
    json_t *value = json_is_object(from_command) ? json_object_get(from_command, "reward") : from_command;
    return naming("--reward_command", read_value(value, from_command, answer, &row[functions->count], err),
                  err);
}

vl_status vl_rewards_give(vl_rewards *rewards, json_t *answers, double *values, json_t *logged, vl_error *err)
{
    json_t *from_python = json_array(), *from_command = json_array(), *means = json_object();
    vl_status status = naming("--reward_funcs", ask(rewards->python, answers, from_python, means, err), err);
    if (status == VL_OK)
        status = naming("--reward_command", ask(rewards->command, answers, from_command, means, err), err);
    for (size_t i = 0; status == VL_OK && i < json_array_size(answers); i++)
        status = fill_row(rewards, json_array_get(answers, i), json_array_get(from_python, i),
                          json_array_get(from_command, i), values + i * rewards->names.count, err);
    vl_means_report(means, "", logged);
    json_decref(means);
    json_decref(from_command);
    json_decref(from_python);
    return status;
}
