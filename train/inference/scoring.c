#include "train/inference/scoring.h"

#include "shared/base/log.h"
#include "shared/files/json.h"
#include "train/inference/examples.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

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
    vl_examples_offer(self->worst, self->session, answered, result.grades);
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
    json_object_set_new(review, "examples", vl_examples_gather(self->worst, self->session->ranks));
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
