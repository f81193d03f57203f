#include "train/inference/scoring.h"

#include "shared/base/log.h"
#include "shared/files/json.h"
#include "train/inference/answers.h"
#include "train/page/example.h"
#include "train/scores/score.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* The worst answers of an evaluation by the first of --metrics, with small copies of their pictures, for the
 * report. A list of them is a JSON array, worst first. */

enum { MOST_EXAMPLES = 32 };

static double number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

/* Where an answer belongs in the list; among equals, the earlier record goes first. */
static size_t place_for(const json_t *worst, double error, double ordinal)
{
    size_t place = json_array_size(worst);
    for (; place > 0; place--) {
        const json_t *other = json_array_get(worst, place - 1);
        if (number(other, "error") != error ? number(other, "error") > error
                                            : number(other, "index") < ordinal)
            break;
    }
    return place;
}

static void insert(json_t *worst, size_t place, json_t *example)
{
    json_array_insert_new(worst, place, example);
    json_array_remove(worst, MOST_EXAMPLES);
}

static json_t *example_of(const vl_session *session, const vl_answered *answered, const vl_grade *grades,
                          double error)
{
    const vl_strings *names = &session->settings->training.metrics;
    json_t *scores = json_object();
    for (size_t i = 0; i < names->count; i++)
        json_object_set_new(scores, names->items[i], vl_json_number(vl_grade_value(grades[i])));
    json_t *example = vl_example_of(session->config.family, &answered->entry->sample, answered->annotation);
    json_object_update_new(example,
                           json_pack("{s:I, s:f, s:O, s:O, s:b, s:o}", "index",
                                     (json_int_t)answered->entry->ordinal, "error", error, "references",
                                     answered->references, "answer", json_array_get(answered->texts, 0),
                                     "cut", !answered->answers[0].ended, "scores", scores));
    return example;
}

/* Adds the answer if it is among the worst so far. `grades` follow --metrics. */
static void examples_offer(json_t *worst, const vl_session *session, const vl_answered *answered,
                           const vl_grade *grades)
{
    double value = vl_grade_value(grades[0]);
    /* An answer without a score goes after the best. */
    double error = isnan(value)                                                            ? -1
                   : vl_score_find(session->settings->training.metrics.items[0])->is_error ? value
                                                                                           : 1 - value;
    size_t place = place_for(worst, error, (double)answered->entry->ordinal);
    if (place < MOST_EXAMPLES)
        insert(worst, place, example_of(session, answered, grades, error));
}

/* A new list of the worst of all ranks' lists. All ranks call it together. */
static json_t *examples_gather(const json_t *worst, vl_ranks *ranks)
{
    char *mine = json_dumps(worst, 0);
    vl_buffer lists = {0};
    vl_ranks_concatenate(ranks, &lists, mine, strlen(mine) + 1);
    json_t *all = json_array();
    for (const char *text = lists.data; text < lists.data + lists.size; text += strlen(text) + 1) {
        json_t *list = json_loads(text, JSON_ALLOW_NUL, NULL);
        for (size_t i = 0; i < json_array_size(list); i++) {
            json_t *example = json_array_get(list, i);
            insert(all, place_for(all, number(example, "error"), number(example, "index")),
                   json_incref(example));
        }
        json_decref(list);
    }
    vl_buffer_free(&lists);
    free(mine);
    return all;
}

/* What all ranks learn of one answer. */
typedef struct {
    int64_t ordinal, was_cut;
    uint64_t answer_hash, reference_hash;
    vl_grade grades[VL_SCORES]; /* in the order of --metrics */
} row;

typedef struct {
    const vl_session *session;
    const vl_strings *names;
    vl_buffer rows;
    json_t *worst;
    vl_progress *progress; /* on rank 0 */
} scorer;

static uint64_t hash_of(const json_t *text)
{
    return XXH3_64bits(json_string_value(text), json_string_length(text));
}

static vl_status take(void *context, const vl_answered *answered, vl_error *err)
{
    (void)err;
    scorer *self = context;
    vl_progress_add(self->progress, 1);
    if (!answered->answers)
        return VL_OK;
    const json_t *text = json_array_get(answered->texts, 0);
    row result = {answered->entry->ordinal, !answered->answers[0].ended, hash_of(text),
                  hash_of(json_array_get(answered->references, 0))};
    for (size_t i = 0; i < self->names->count; i++)
        result.grades[i] = vl_score_answer(vl_score_find(self->names->items[i]), text, answered->references);
    vl_buffer_append(&self->rows, &result, sizeof result);
    examples_offer(self->worst, self->session, answered, result.grades);
    return VL_OK;
}

static int by_ordinal(const void *left, const void *right)
{
    const row *a = left, *b = right;
    return (a->ordinal > b->ordinal) - (a->ordinal < b->ordinal);
}

static int by_answer(const void *left, const void *right)
{
    const row *a = left, *b = right;
    return (a->answer_hash > b->answer_hash) - (a->answer_hash < b->answer_hash);
}

/* Sums in the data's order, so that the rounding does not depend on who answered what. */
static void add_scores(const scorer *self, row *rows, size_t count, json_t *metrics, json_t *scores)
{
    qsort(rows, count, sizeof *rows, by_ordinal);
    for (size_t i = 0; i < self->names->count; i++) {
        const vl_score *score = vl_score_find(self->names->items[i]);
        vl_grade sum = {0};
        for (size_t k = 0; k < count; k++)
            vl_grade_add(&sum, rows[k].grades[i]);
        char *key = vl_format("eval_%s", score->name);
        json_object_set_new(metrics, key, vl_json_number(vl_grade_value(sum)));
        json_object_set(scores, score->name, json_object_get(metrics, key));
        free(key);
        if (self->session->rank == 0 && sum.answers < (int64_t)count)
            vl_warn("%s leaves out %" PRId64 " of %zu records, which have no reference%s%s", score->name,
                    (int64_t)count - sum.answers, count, score->needs ? " with " : "",
                    score->needs ? score->needs : "");
    }
}

/* Two faults that a low loss can hide: answers that never end, and one answer to every question. */
static json_t *count_answers(const scorer *self, row *rows, size_t count)
{
    qsort(rows, count, sizeof *rows, by_answer);
    json_int_t distinct = 0, cut = 0;
    bool references_differ = false;
    for (size_t i = 0; i < count; i++) {
        distinct += i == 0 || rows[i].answer_hash != rows[i - 1].answer_hash;
        cut += rows[i].was_cut;
        references_differ |= rows[i].reference_hash != rows[0].reference_hash;
    }
    if (self->session->rank == 0 && distinct == 1 && references_differ)
        vl_warn("the model gave all %zu records the same answer", count);
    if (self->session->rank == 0 && cut)
        vl_log("note: --max_new_tokens cut %lld of %zu answers short", cut, count);
    return json_pack("{s:I, s:I, s:I}", "answers", (json_int_t)count, "distinct", distinct, "cut", cut);
}

static json_t *sum_up(scorer *self, json_t *metrics)
{
    vl_buffer all = {0};
    vl_buffer_append(&all, "", 0); /* qsort() takes no NULL */
    vl_ranks_concatenate(self->session->ranks, &all, self->rows.data, self->rows.size);
    row *rows = (row *)all.data;
    json_t *scores = json_object();
    add_scores(self, rows, all.size / sizeof *rows, metrics, scores);
    json_t *review = count_answers(self, rows, all.size / sizeof *rows);
    json_object_set_new(review, "scores", scores);
    json_object_set_new(review, "examples", examples_gather(self->worst, self->session->ranks));
    vl_buffer_free(&all);
    return review;
}

vl_status vl_score_split(vl_session *session, vl_split split, json_t *metrics, json_t **review, vl_error *err)
{
    vl_route route = vl_session_route(session, split);
    scorer self = {session, &session->settings->training.metrics, .worst = json_array()};
    if (session->rank == 0)
        self.progress = vl_progress_start(session->size > 1 ? "Answering on rank 0" : "Answering", "records",
                                          vl_divide_up(route.epoch_samples, session->size));
    vl_status status = vl_answer_route(session, &route, &(vl_answer_sink){&self, 1, take}, err);
    vl_progress_finish(self.progress);
    vl_ranks_be_patient(session->ranks, true); /* another rank's answers may be much longer */
    status = vl_session_agree(session, status, err);
    if (status == VL_OK)
        *review = sum_up(&self, metrics);
    vl_buffer_free(&self.rows);
    json_decref(self.worst);
    return status;
}
