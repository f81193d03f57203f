/* StreamingVLM's template: the transcript so far, and then a turn for each chunk of the clip, which is
 * answered by the words spoken in it. A record without a transcript is a chat after that history. */
#include "prep/chat/built_in/qwen.h"
#include "prep/chat/media/forms.h"
#include "prep/records/fields.h"
#include "shared/text/tokenizers/spaces.h"

#include <stdio.h>

/* History */

/* The last "previous" of any part of a prompt. */
static json_t *find_history(const vl_conversation *conversation)
{
    json_t *history = NULL;
    for (size_t i = 0; i < conversation->turns.count; i++) {
        const vl_turn *turn = &conversation->turns.items[i];
        json_t *parts = turn->role == VL_USER ? vl_member(turn->message, "content") : NULL;
        for (size_t k = 0; k < json_array_size(parts); k++)
            if (vl_member(json_array_get(parts, k), "previous"))
                history = vl_member(json_array_get(parts, k), "previous");
    }
    return history;
}

static void write_string(vl_sequence *sequence, const json_t *text)
{
    if (json_string_length(text))
        vl_sequence_text(sequence, json_string_value(text), json_string_length(text));
}

/* The line end after the role is tokenized with the text. Returns where the token after that one will be. */
static int32_t open_turn(const vl_writing *writing, vl_sequence *sequence, const char *role)
{
    vl_sequence_token(sequence, writing->framing[VL_TURN_START]);
    vl_sequence_words(sequence, role);
    int32_t line_end = vl_sequence_break(sequence);
    vl_sequence_words(sequence, "\n");
    return line_end + 1;
}

/* The sink and the window count the turn's own markers, which always stay. */
static void write_history(const vl_writing *writing, vl_sequence *sequence, const json_t *history)
{
    int32_t sink = (int32_t)writing->options->streaming_vlm.text_sink,
            window = (int32_t)writing->options->streaming_vlm.text_sliding_window;
    int32_t start = vl_sequence_break(sequence), text_start = open_turn(writing, sequence, "previous text");
    write_string(sequence, history);
    vl_qwen_end_turn(writing, sequence);
    int32_t first = VL_MAX(start + sink, text_start);
    int32_t end = vl_sequence_break(sequence) - VL_MAX(window, VL_QWEN_TURN_END_TOKENS);
    if ((sink || window) && first < end)
        vl_sequence_remove(sequence, first, end);
}

/* Turns */

/* Time passes at the nominal rate, and is not rounded. */
static void write_frames(const vl_writing *writing, vl_sequence *sequence, int32_t source, int32_t first,
                         int32_t count)
{
    const vl_tower_config *tower = &writing->config->tower;
    double seconds = tower->temporal_patch_size / writing->options->fps;
    vl_medium shape = writing->media[source].shape;
    shape.frames = VL_MIN(count, shape.frames - first);
    shape.seconds_per_grid = shape.is_video ? (float)seconds : 0;
    vl_token_grid grid = vl_qwen_grid(writing, source, &shape);
    grid.fractional = true;
    if (tower->tokens_per_second > 0)
        grid.time_step = seconds * tower->tokens_per_second;
    vl_sequence_begin_medium(sequence, source, first, shape);
    vl_qwen_framed_grid(writing, sequence, shape.is_video, grid);
    vl_sequence_end_medium(sequence);
}

/* Trains from `prompt_tokens` on, but for the last line end. */
static void close_answer(const vl_writing *writing, vl_sequence *sequence, bool trained)
{
    vl_sequence_token(sequence, writing->framing[VL_TURN_END]);
    for (int32_t i = sequence->prompt_tokens; trained && i < vl_sequence_break(sequence); i++)
        sequence->roles.data[i] = VL_TOKEN_LABEL;
    vl_sequence_words(sequence, "\n");
}

static void write_turn(const vl_writing *writing, vl_sequence *sequence, const vl_turn *turn)
{
    if (turn->role == VL_ASSISTANT)
        sequence->prompt_tokens = open_turn(writing, sequence, "assistant");
    else
        open_turn(writing, sequence, turn->role == VL_USER ? "user" : "system");
    for (const vl_part *part = turn->parts.items; part < turn->parts.items + turn->parts.count; part++) {
        if (part->text)
            vl_sequence_text(sequence, part->text, part->size);
        else
            write_frames(writing, sequence, part->medium, 0, INT32_MAX);
    }
    close_answer(writing, sequence, turn->role == VL_ASSISTANT && !turn->untrained);
}

/* Streams */

/* Events such as [start, end, word] or [unused, time, question, answer], taken in their order. */
typedef struct {
    json_t *events;
    size_t next;
} stream;

enum { TIME = 1, WORD = 2, QUESTION = 2, ANSWER = 3 };

static vl_status open_stream(const json_t *part, const char *key, size_t last, const char *form, stream *out,
                             vl_error *err)
{
    *out = (stream){vl_member(part, key)};
    bool sound = !out->events || json_is_array(out->events);
    size_t count = 0;
    for (; sound && count < json_array_size(out->events); count++) {
        json_t *event = json_array_get(out->events, count);
        sound = json_is_number(json_array_get(event, TIME)) && json_is_string(json_array_get(event, WORD)) &&
                json_is_string(json_array_get(event, last));
    }
    return sound ? VL_OK
                 : vl_fail(err, VL_BAD_DATA, "item %zu of \"%s\" is not %s", VL_MAX(count, 1), key, form);
}

/* The next event, if it is due by then. */
static json_t *take_due(stream *from, double seconds)
{
    json_t *event = json_array_get(from->events, from->next);
    if (!event || json_number_value(json_array_get(event, TIME)) > seconds)
        return NULL;
    from->next++;
    return event;
}

static void write_word(vl_sequence *sequence, const json_t *word)
{
    const char *start = json_string_value(word), *end = start + json_string_length(word);
    vl_trim_spaces(&start, &end);
    vl_sequence_words(sequence, " ");
    vl_sequence_text(sequence, start, (size_t)(end - start));
}

static void write_chunk(const vl_writing *writing, vl_sequence *sequence, int32_t first, int32_t count,
                        stream *words, stream *questions)
{
    double origin = writing->conversation->media.items[0].wishes.start_seconds, fps = writing->options->fps;
    double start = origin + first / fps, end = origin + (first + count) / fps;
    json_t *question = take_due(questions, end);
    char heading[64];
    snprintf(heading, sizeof heading, "Time=%.1f-%.1fs%s", start, end, first ? " " : "");
    open_turn(writing, sequence, "user");
    vl_sequence_words(sequence, heading);
    write_string(sequence, json_array_get(question, QUESTION));
    write_frames(writing, sequence, 0, first, count);
    vl_qwen_end_turn(writing, sequence);

    sequence->prompt_tokens = open_turn(writing, sequence, "assistant");
    write_string(sequence, json_array_get(question, ANSWER));
    vl_sequence_words(sequence, "\n");
    for (json_t *word; (word = take_due(words, end));)
        write_word(sequence, json_array_get(word, WORD));
    vl_sequence_words(sequence, " ...");
    close_answer(writing, sequence, true);
}

static vl_status write_chunks(const vl_writing *writing, vl_sequence *sequence, vl_error *err)
{
    const vl_data_options *options = writing->options;
    json_t *part = json_array_get(vl_member(writing->conversation->turns.items[1].message, "content"), 0);
    stream words, questions;
    VL_TRY(open_stream(part, "text_stream", WORD, "[start, end, word]", &words, err));
    VL_TRY(open_stream(part, "qa_stream", ANSWER, "[start, time, question, answer]", &questions, err));
    for (int32_t first = 0, count; first < writing->media[0].shape.frames; first += count) {
        int64_t given =
            first ? options->streaming_vlm.streaming_fps_frames : options->streaming_vlm.initial_fps_frames;
        count = given ? (int32_t)given : VL_MAX((int32_t)options->fps, 1);
        write_chunk(writing, sequence, first, count, &words, &questions);
    }
    return VL_OK;
}

static vl_status write_record(const vl_writing *writing, vl_sequence *sequence, vl_error *err)
{
    const vl_conversation *conversation = writing->conversation;
    json_t *history = find_history(conversation);
    VL_TRY(vl_template_check_plain(writing, err));
    if (history && !json_is_string(history))
        return vl_fail(err, VL_BAD_DATA, "\"previous\" must be text");
    vl_qwen_begin_turn(writing, sequence, "system");
    vl_sequence_words(sequence, VL_QWEN_SYSTEM);
    vl_qwen_end_turn(writing, sequence);
    int64_t limit = sequence->limit;
    sequence->limit = 0; /* a history of any length may be cut to fit */
    write_history(writing, sequence, history);
    sequence->limit = limit;

    if (conversation->media.count && conversation->media.items[0].wishes.is_paced)
        return write_chunks(writing, sequence, err);
    for (size_t i = 0; i < conversation->turns.count; i++)
        write_turn(writing, sequence, &conversation->turns.items[i]);
    if (vl_answers_are_optional(writing->options) &&
        conversation->turns.items[conversation->turns.count - 1].role != VL_ASSISTANT)
        vl_qwen_open_prompt(writing, sequence);
    return VL_OK;
}

const vl_template vl_streaming_vlm_template = {
    .name = "streaming-vlm",
    .write = write_record,
    .framing = (const char *const[]){VL_QWEN_FRAMING, NULL},
    .media_form = &vl_qwen_media,
    .has_fixed_system = true,
};
