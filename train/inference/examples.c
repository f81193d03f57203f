#include "train/inference/examples.h"

#include "shared/files/json.h"
#include "shared/model/family.h"
#include "shared/text/json_text.h"
#include "train/page/thumbnail.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_EXAMPLES = 32, MOST_PICTURES = 4 };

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

/* The text of the prompt's last turn. */
static json_t *question_of(const json_t *annotation)
{
    const json_t *prompt = json_object_get(annotation, "prompt");
    const json_t *parts = json_object_get(json_array_get(prompt, json_array_size(prompt) - 1), "content");
    vl_buffer text = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const char *part = json_string_value(json_object_get(json_array_get(parts, i), "text"));
        if (part)
            vl_buffer_printf(&text, "%s%s", text.size ? " " : "", part);
    }
    json_t *question = vl_json_text(text.data ? text.data : "");
    vl_buffer_free(&text);
    return question;
}

/* `width` and `height` give its shape, and `frame` the coordinates of its lower right corner as the model
 * writes them. A picture in tiles ends with itself as a whole. */
static json_t *picture_of(const vl_family *family, const vl_medium *medium, json_t *sizes)
{
    int width = medium->width, height = medium->height, seen_width = width, seen_height = height;
    json_unpack(sizes, "[iiii]", &width, &height, &seen_width, &seen_height);
    const vl_coordinates *known = family->coordinates;
    json_t *frame = !known         ? json_pack("[ii]", width, height)
                    : known->scale ? json_pack("[ii]", known->scale, known->scale)
                                   : json_pack("[ii]", seen_width, seen_height);
    char *source = vl_thumbnail(medium, medium->is_video ? medium->frames / 2 : medium->frames - 1);
    json_t *picture =
        json_pack("{s:i, s:i, s:o, s:s}", "width", width, "height", height, "frame", frame, "source", source);
    free(source);
    return picture;
}

static json_t *example_of(const vl_session *session, const vl_answered *answered, const vl_grade *grades,
                          double error)
{
    const vl_sample *sample = &answered->entry->sample;
    const vl_strings *names = &session->settings->training.metrics;
    json_t *scores = json_object(), *pictures = json_array(),
           *sizes = json_object_get(answered->annotation, "sizes");
    for (size_t i = 0; i < names->count; i++)
        json_object_set_new(scores, names->items[i], vl_json_number(vl_grade_value(grades[i])));
    for (int32_t i = 0; i < VL_MIN(sample->media_count, MOST_PICTURES); i++)
        json_array_append_new(pictures, picture_of(session->config.family, &sample->media[i],
                                                   json_array_get(sizes, (size_t)i)));
    return json_pack("{s:I, s:f, s:o, s:O*, s:o, s:O, s:O, s:b, s:o, s:o}", "index",
                     (json_int_t)answered->entry->ordinal, "error", error, "place",
                     vl_json_text(sample->place), "id", json_object_get(answered->annotation, "id"),
                     "question", question_of(answered->annotation), "references", answered->references,
                     "answer", json_array_get(answered->texts, 0), "cut", !answered->answers[0].ended,
                     "scores", scores, "pictures", pictures);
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
