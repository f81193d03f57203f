#include "train/inference/examples.h"

#include "shared/files/json.h"
#include "train/page/example.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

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

void vl_examples_offer(json_t *worst, const vl_session *session, const vl_answered *answered,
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

json_t *vl_examples_gather(const json_t *worst, vl_ranks *ranks)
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
