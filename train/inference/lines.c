#include "train/inference/lines.h"

#include "shared/files/json.h"
#include "shared/text/json_text.h"
#include "train/scores/score.h"

#include <ctype.h>
#include <math.h>

static bool writes_records(const vl_session *session)
{
    return session->settings->command.output_format == VL_AS_RECORDS;
}

static void copy_member(json_t *to, const char *key, const json_t *from)
{
    if (json_object_get(from, key))
        json_object_set(to, key, json_object_get(from, key));
}

static json_t *start_line(const vl_session *session, const vl_answered *answered, int32_t copy)
{
    const vl_sample *sample = &answered->entry->sample;
    json_t *line =
        json_pack("{s:I, s:o}", "record", (json_int_t)sample->record, "place", vl_json_text(sample->place));
    copy_member(line, "id", answered->annotation);
    if (session->settings->command.num_return_sequences > 1)
        json_object_set_new(line, "sequence", json_integer(copy));
    if (!writes_records(session))
        return line;
    json_object_set_new(line, "index", json_integer(answered->entry->ordinal));
    json_object_set_new(line, "messages", json_copy(json_object_get(answered->annotation, "prompt")));
    copy_member(line, "images", answered->annotation);
    copy_member(line, "videos", answered->annotation);
    copy_member(line, "tools", answered->annotation);
    return line;
}

/* A template whose prompt ends in "Assistant:" writes the space after it itself. */
static json_t *answer_message(const vl_session *session, const vl_sample *sample, const json_t *text)
{
    json_t *last = vl_decode_text(session, sample->ids + VL_MAX(sample->prompt_tokens - 1, 0), 1);
    size_t size = json_string_length(last);
    size_t space = size && !isspace((unsigned char)json_string_value(last)[size - 1]) &&
                   json_string_value(text)[0] == ' ';
    json_decref(last);
    return json_pack("{s:s, s:[{s:s, s:s%}]}", "role", "assistant", "content", "type", "text", "text",
                     json_string_value(text) + space, json_string_length(text) - space);
}

static void add_log_probs(json_t *line, const vl_answer *answer)
{
    json_t *ids = json_array(), *log_probs = json_array();
    for (int32_t i = 0; i < answer->count; i++) {
        json_array_append_new(ids, json_integer(answer->tokens[i]));
        json_array_append_new(log_probs, vl_json_number(answer->log_probs[i]));
    }
    json_object_set_new(line, "token_ids", ids);
    json_object_set_new(line, "logprobs", log_probs);
}

static json_t *scores_of(const vl_strings *names, const json_t *text, const json_t *references)
{
    json_t *scores = json_object();
    for (size_t i = 0; i < names->count; i++) {
        vl_grade grade = vl_score_answer(vl_score_find(names->items[i]), text, references);
        json_object_set_new(scores, names->items[i], vl_json_number(vl_grade_value(grade)));
    }
    return scores;
}

static void add_answer(json_t *line, const vl_session *session, const vl_answered *answered, int32_t copy)
{
    const vl_settings *settings = session->settings;
    const vl_answer *answer = &answered->answers[copy];
    json_t *text = json_array_get(answered->texts, (size_t)copy), *references = answered->references;
    if (writes_records(session)) {
        json_array_append_new(json_object_get(line, "messages"),
                              answer_message(session, &answered->entry->sample, text));
    } else {
        json_object_set(line, "prediction", text);
        if (json_array_size(references))
            json_object_set(line, "reference", json_array_get(references, 0));
        if (json_array_size(references) > 1)
            json_object_set(line, "references", references);
    }
    json_object_set_new(line, "tokens", json_integer(answer->count - answer->ended));
    json_object_set_new(line, "finish", json_string(answer->ended ? "stop" : "length"));
    if (settings->training.metrics.count)
        json_object_set_new(line, "scores", scores_of(&settings->training.metrics, text, references));
    if (settings->command.logprobs)
        add_log_probs(line, answer);
}

json_t *vl_lines_of_answers(const vl_session *session, const vl_answered *answered)
{
    const char *fault = answered->entry->sample.fault;
    json_t *lines = json_array();
    if (fault && writes_records(session))
        return lines;
    for (int32_t copy = 0; copy < session->settings->command.num_return_sequences; copy++) {
        json_t *line = start_line(session, answered, copy);
        if (fault)
            json_object_set_new(line, "error", vl_json_text(fault));
        else
            add_answer(line, session, answered, copy);
        json_array_append_new(lines, line);
    }
    return lines;
}

json_t *vl_lines_of_value(const vl_session *session, const vl_answered *answered, double prediction)
{
    double target = answered->entry->sample.target;
    json_t *line = start_line(session, answered, 0);
    json_object_set_new(line, writes_records(session) ? "label" : "prediction",
                        session->objective->show(session->summary, prediction));
    if (!writes_records(session) && !isnan(target))
        json_object_set_new(line, "reference", session->objective->show(session->summary, target));
    return json_pack("[o]", line);
}
